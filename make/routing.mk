# TRACES names a folder with the traces that docs/routing.md lists.
BENCHES += bench-decision

.PHONY: bench-routing bench-decision check-simulator
bench-routing: dev
	$(BIN)/python -m benchmarks.routing --ablate $(if $(TRACES),--traces $(TRACES)) $(ARGS)

bench-decision: dev
	$(BIN)/python -m benchmarks.decision $(ARGS)

check-simulator: dev
	$(BIN)/python -m benchmarks.simulator_check $(ARGS)
	$(if $(TRACES),$(BIN)/python -m benchmarks.simulator_check --trace $(TRACES)/claude_code_b.jsonl.gz \
		--requests 150 --pods 6 --cache-tokens 1024000 --block-size 64 --speed 2 --policy fastest)

BENCHES += bench-large-fleet bench-adapters

.PHONY: bench-large-fleet bench-adapters
bench-large-fleet: dev
	$(BIN)/python -m benchmarks.large_fleet $(ARGS)

bench-adapters: dev
	$(BIN)/python -m benchmarks.adapters $(ARGS)
