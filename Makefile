PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
BUILT_FROM := pyproject.toml $(wildcard indexer/native/*)
export PATH := $(abspath $(BIN)):$(abspath .tools/bin):$(PATH)
# Python's container images often set this. Each process of the tests would then compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := demo
.NOTPARALLEL:
.PHONY: demo install dev lint format test docs clean

include make/*.mk

demo: install
	$(BIN)/warmpod demo $(ARGS)

install: $(VENV)/.installed

dev: $(VENV)/.dev

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

test: system-programs dev $(TEST_NEEDS)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

docs: install
	$(BIN)/python -m tests.cli.configuration_page
	$(BIN)/python -m tests.charts.defaults

clean:
	rm -rf $(VENV) .venv-* .tools build dist

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("warmpod needs Python 3.11+: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILT_FROM) | $(BIN)/python
	$(PIP) --editable .
	@touch $@

# Logits are compared with tolerances, so the tests pin torch.
$(VENV)/.dev: $(BUILT_FROM) | $(BIN)/python
	$(PIP) --no-compile torch==2.13.0
	$(PIP) --no-compile --editable '.[dev,torch,plot,otel]'
	@touch $@ $(VENV)/.installed
