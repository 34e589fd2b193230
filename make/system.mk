# Programs that the tests run, as PROGRAM:DEBIAN_PACKAGE.
SYSTEM_PROGRAMS := g++:g++ cmake:cmake git:git openssl:openssl redis-server:redis-server chromium:chromium
MISSING_PACKAGES = $(shell for p in $(SYSTEM_PROGRAMS); do command -v $${p%:*} > /dev/null || echo $${p##*:}; done)
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: system-programs
system-programs:
	@missing='$(MISSING_PACKAGES)'; [ -z "$$missing" ] && exit; \
	command -v apt-get > /dev/null || { echo "The tests need these on PATH: $$missing" >&2; exit 1; }; \
	echo "Installing with apt-get: $$missing"; \
	$(AS_ROOT) apt-get update -qq && \
	$(AS_ROOT) env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $$missing > /dev/null
