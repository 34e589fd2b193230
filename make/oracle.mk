# transformers and peft judge our rendering and our logits. They need tokenizers 0.x, so they get a venv of their own.
# It sees the main venv's packages behind its own, which saves a second copy of torch.
ORACLE := .venv-oracle
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: oracle
oracle: $(ORACLE)/.ready

$(ORACLE)/.ready: make/oracle.mk | dev
	$(BIN)/python -c 'import torch'
	$(BIN)/python -m venv --clear --without-pip $(ORACLE)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(ORACLE)/bin/python $(SITE_PACKAGES))/main-venv.pth"
	$(ORACLE)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts 'transformers==5.27.*' 'peft==0.22.*'
	touch $@

TEST_NEEDS += oracle
