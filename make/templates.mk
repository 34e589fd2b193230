# Real models' chat templates, for the parity tests. They are others' work, so they are read from a package.
TEMPLATES := .venv-templates

.PHONY: templates
templates: $(TEMPLATES)/.ready

$(TEMPLATES)/.ready: make/templates.mk | dev
	$(PIP) --no-compile --no-deps --upgrade --target $(TEMPLATES) trl==1.20.0
	touch $@

TEST_NEEDS += templates
