# Real SGLang on the CPU, in a venv of its own. Its GPU packages are left out, and tests/sglang/stand_ins replaces them.
SGLANG := .venv-sglang
SGLANG_VERSION := 1.0.1
SGLANG_PIP := $(SGLANG)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --no-warn-conflicts

.PHONY: sglang test-sglang
sglang: $(SGLANG)/.ready

$(SGLANG)/.ready: tests/sglang/requirements.txt
	$(PYTHON) -m venv --clear $(SGLANG)
	$(SGLANG_PIP) torch==2.13.0
	$(SGLANG_PIP) --no-deps sglang==$(SGLANG_VERSION) xgrammar==0.2.9 compressed-tensors==0.18.0
	$(SGLANG_PIP) -r tests/sglang/requirements.txt
	touch $@

test-sglang: dev sglang
	$(BIN)/pytest -s tests/sglang/real_sglang.py $(ARGS)
