BENCHES += bench-worker

.PHONY: bench-worker
bench-worker: dev oracle vllm
	$(BIN)/python -m benchmarks.worker $(ARGS)
