# Fault tests that are too long for `make test`.
SEEDS ?= 10000

.PHONY: chaos test-seeds
chaos: system-programs dev
	$(BIN)/python -m tests.faults.chaos $(ARGS)
	$(BIN)/python -m tests.faults.chaos_split $(ARGS)

test-seeds: dev
	SEEDS=$(SEEDS) $(BIN)/pytest tests/faults/test_simulation.py tests/faults/test_adoption.py --capture=no
