# llama.cpp's real server, from conda-forge. The venv holds what writes a tiny model in its format.
LLAMA_CPP := .venv-llama-cpp
LLAMA_CPP_BUILD := 9222

.PHONY: llama-cpp test-llama-cpp
llama-cpp: $(LLAMA_CPP)/.ready

$(LLAMA_CPP)/.ready:
	@command -v micromamba > /dev/null || { \
		echo "llama.cpp comes from conda-forge. Install micromamba (https://mamba.readthedocs.io) first." >&2; exit 1; }
	$(PYTHON) -m venv --clear $(LLAMA_CPP)
	$(LLAMA_CPP)/bin/python -m pip install --quiet --disable-pip-version-check gguf
	micromamba create --yes --quiet --override-channels -c conda-forge -p $(abspath $(LLAMA_CPP))/server \
		'llama.cpp=$(LLAMA_CPP_BUILD)=cpu_*'
	touch $@

test-llama-cpp: dev llama-cpp
	$(BIN)/pytest -s tests/llama_cpp/real_llama_cpp.py $(ARGS)
