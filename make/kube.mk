# Real programs for the tests of the chart, of discovery and of the release files. All land in .tools/bin.
KUBE_ENV := .tools/kube
KUBE_PACKAGES := kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4 etcd=3 actionlint=1 docker-compose
KUBE_PROGRAMS := kube-apiserver kube-controller-manager kubectl helm etcd actionlint docker-compose
PROMTOOL_DEB := $(abspath .tools/promtool)
# Package lists of its own let apt download without root.
PROMTOOL_APT := -qq -o Dir::State::Lists=$(PROMTOOL_DEB)/lists -o Dir::Cache=$(PROMTOOL_DEB)/cache

.PHONY: kube-tools
kube-tools: $(KUBE_ENV)/.ready .tools/bin/promtool

$(KUBE_ENV)/.ready: make/kube.mk
	@command -v micromamba > /dev/null || { \
		echo "The Kubernetes tests need micromamba, to fetch Helm, kube-apiserver and etcd from conda-forge." >&2; \
		echo "Install it (https://mamba.readthedocs.io), then run make again." >&2; exit 1; }
	rm -rf $(KUBE_ENV)
	micromamba create --yes --quiet --no-deps --override-channels -c conda-forge -p $(abspath $(KUBE_ENV)) $(KUBE_PACKAGES)
	mkdir -p .tools/bin
	for program in $(KUBE_PROGRAMS); do ln -sf ../kube/bin/$$program .tools/bin/; done
	touch $@

# conda-forge's Prometheus has no promtool. Debian 12 ships it in prometheus, later releases in a package of its own.
.tools/bin/promtool:
	@mkdir -p $(@D) && rm -rf $@ $(PROMTOOL_DEB)
	@if found=$$(command -v promtool); then ln -s "$$found" $@; \
	elif command -v apt-get > /dev/null; then \
		mkdir -p $(PROMTOOL_DEB)/lists/partial $(PROMTOOL_DEB)/cache && cd $(PROMTOOL_DEB) \
		&& apt-get $(PROMTOOL_APT) update \
		&& { apt-get $(PROMTOOL_APT) download promtool 2> /dev/null || apt-get $(PROMTOOL_APT) download prometheus; } \
		&& dpkg-deb --extract *.deb . && mv usr/bin/promtool $(abspath $@) && rm -rf $(PROMTOOL_DEB); \
	else echo "The alert rules' tests need promtool, a part of Prometheus, on PATH." >&2; exit 1; fi

# Without micromamba, `make test` skips the tests that need its programs, and lists them.
MICROMAMBA ?= $(shell command -v micromamba)
TEST_NEEDS += $(if $(MICROMAMBA),kube-tools,.tools/bin/promtool)

.PHONY: test-worker-image
test-worker-image: dev
	pytest tests/charts/worker_image.py

BENCHES += bench-sizing

.PHONY: bench-sizing
bench-sizing: dev kube-tools
	$(BIN)/python -m benchmarks.sizing $(ARGS)
