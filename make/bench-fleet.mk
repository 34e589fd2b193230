BENCHES += bench-fleet

.PHONY: bench-fleet
bench-fleet: dev
	$(BIN)/python -m benchmarks.fleet $(ARGS)
