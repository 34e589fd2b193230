.PHONY: bench-router
bench-router: dev peers envoy
	$(BIN)/python -m benchmarks.router $(ARGS)

BENCHES += bench-router
