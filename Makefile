PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# Debian keeps dockerd and debootstrap here, off a user's path.
export PATH := $(PATH):/usr/sbin:/sbin
export PIP_DISABLE_PIP_VERSION_CHECK := 1

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT = $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120
APT_INSTALL = $(APT) install -y --no-install-recommends --no-remove

# program:package. A package is installed only when its program is missing.
TEST_PROGRAMS := bwrap:bubblewrap dockerd:docker.io docker-registry:docker-registry debootstrap:debootstrap \
	kcat:kcat java:default-jre-headless mvn:maven cc:gcc openssl:openssl ps:procps \
	iptables:iptables nft:nftables slirp4netns:slirp4netns skopeo:skopeo newuidmap:uidmap buildah:buildah \
	ip:iproute2 curl:curl jq:jq npm:npm chromium:chromium promtool:prometheus
MISSING = $(shell printf '%s\n' $(TEST_PROGRAMS) | while IFS=: read -r program package; do \
	PATH="$(PATH)" command -v $$program >/dev/null || echo $$package; done)

# With a model, `megaflow run` chooses the bash agent by itself.
DEMO_AGENT = $(shell $(BIN)/python -c 'import os, pathlib, tomllib; \
	file = pathlib.Path("megaflow.toml"); \
	settings = tomllib.loads(file.read_text("utf-8-sig")) if file.exists() else {}; \
	print("" if os.environ.get("MEGAFLOW_MODEL") or settings.get("model") else "--agent oracle")' 2>/dev/null)

.PHONY: demo check test test-models lint docs bench soak simulate chaos learning schemas pins bubblewrap test-programs

demo: $(INSTALLED) bubblewrap
	$(BIN)/megaflow run examples --sandbox local $(DEMO_AGENT)

check: lint bubblewrap
	$(BIN)/pytest --quick --quiet --numprocesses 3 --dist worksteal

# Most tests wait on servers and time-outs, so several files run at once.
test: $(INSTALLED) test-programs
	$(BIN)/pytest --numprocesses 3 --dist loadfile

test-models: $(INSTALLED) test-programs
	$(BIN)/pytest -m real_model

lint: $(INSTALLED) docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, with its generated reference, in build/site. A broken link fails it.
docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

bench: $(INSTALLED) test-programs
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.first_action
	$(BIN)/python -m benchmarks.first_call
	$(BIN)/python -m benchmarks.sandboxes
	$(BIN)/python -m benchmarks.images
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.scale.growth
	$(BIN)/python -m benchmarks.submit
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.overlap
	$(BIN)/python -m benchmarks.monitor

soak: $(INSTALLED) test-programs
	$(BIN)/python -m benchmarks.scale.soak

chaos: $(INSTALLED) test-programs
	$(BIN)/python -m benchmarks.chaos

learning: $(INSTALLED) bubblewrap
	$(BIN)/python -m benchmarks.learning

simulate: $(INSTALLED)
	$(BIN)/python -m tests.simulation 10000

schemas: $(INSTALLED)
	$(BIN)/python -m docs.hooks.asyncapi docs

# Takes the newest versions that pyproject.toml allows.
pins:
	$(PYTHON) -m venv --clear build/pins
	build/pins/bin/pip install --quiet --editable '.[dev]'
	{ echo '# Written by `make pins`.'; build/pins/bin/pip freeze --exclude-editable; } > build/constraints.txt
	mv build/constraints.txt constraints.txt

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "MegaFlow needs Python 3.11 or newer: name one, as in make PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(APT) update; $(APT_INSTALL) $(notdir $(PYTHON))-venv; }
	$(PYTHON) -m venv .venv

bubblewrap:
	@command -v bwrap >/dev/null \
		|| { command -v apt-get && command -v $(or $(SUDO),true) && { $(APT) update; $(APT_INSTALL) bubblewrap; }; } >/dev/null \
		|| { echo "The demo needs Linux and bubblewrap: install the bubblewrap package, then run make demo again" >&2; exit 1; }

# Never asks for a password and never fails: a test whose program is missing says so.
# Debian starts a service along with docker-registry and prometheus, and the tests want only the programs.
test-programs:
	@missing="$(MISSING)"; [ -n "$$missing" ] || exit 0; \
	if ! { command -v apt-get && $(if $(SUDO),sudo -n) true; } >/dev/null 2>&1; then \
		echo "Some tests will be skipped. To run them, install: $$missing" >&2; exit 0; \
	fi; \
	$(APT) update; \
	for package in $$missing; do \
		echo "Installing $$package"; \
		$(APT_INSTALL) $$package >/dev/null || echo "Could not install $$package" >&2; \
		case $$package in docker-registry|prometheus) $(SUDO) systemctl disable --now $$package >/dev/null 2>&1 || true;; esac; \
	done
