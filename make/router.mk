.PHONY: bench-router bench-reloads
bench-router: dev peers envoy
	$(BIN)/python -m benchmarks.router $(ARGS)

bench-reloads: dev
	$(BIN)/python -m benchmarks.reloads

BENCHES += bench-router bench-reloads

.PHONY: bench-tenants
bench-tenants: dev
	$(BIN)/python -m benchmarks.tenants $(ARGS)

BENCHES += bench-tenants

.PHONY: bench-processes
bench-processes: dev
	$(BIN)/python -m benchmarks.processes $(ARGS)

BENCHES += bench-processes
