# TRACES names a folder with Mooncake's conversation_trace.jsonl and synthetic_trace.jsonl.
BENCHES += bench-decision

.PHONY: bench-routing bench-decision check-simulator
bench-routing: dev
	$(BIN)/python -m benchmarks.routing $(if $(TRACES),--traces $(TRACES)) $(ARGS)

bench-decision: dev
	$(BIN)/python -m benchmarks.decision $(ARGS)

check-simulator: dev
	$(BIN)/python -m benchmarks.simulator_check $(ARGS)
