.PHONY: bench-scaling bench-rollout
bench-scaling: dev
	$(BIN)/python -m benchmarks.scaling $(if $(TRACES),--traces $(TRACES)) $(ARGS)

bench-rollout: dev
	$(BIN)/python -m benchmarks.scaling_live
