PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(abspath .tools/bin):$(PATH)

-include make/*.mk
