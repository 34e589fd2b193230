# Benchmarks. Peers are tools for comparison, never dependencies, so they get a venv of their own.
# TRACE names a Mooncake trace for the index to ingest; without one, it gets seeded conversations.
PEERS := .venv-peers
BENCHES += bench-index bench-scale bench-stalls

.PHONY: bench peers bench-index bench-scale bench-stalls
bench:
	$(MAKE) $(BENCHES)

peers: $(PEERS)/.ready

$(PEERS)/.ready:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet ai-dynamo-runtime==1.6.1 smg==1.13.0 vllm-router==0.1.17
	touch $@

bench-index: dev peers
	$(BIN)/python -m benchmarks.index $(if $(TRACE),--trace $(TRACE)) $(ARGS)

bench-scale: dev
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-stalls: dev
	$(BIN)/python -m benchmarks.stalls
	$(BIN)/python -m benchmarks.body_stalls
