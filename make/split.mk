# TRACES names a folder with the traces that docs/routing.md lists.
BENCHES += bench-split-cpu

.PHONY: bench-split bench-split-cpu
bench-split: dev
	$(BIN)/python -m benchmarks.split $(if $(TRACES),--traces $(TRACES)) $(ARGS)

bench-split-cpu: dev
	$(BIN)/python -m benchmarks.split_cpu $(ARGS)
