# Each target installs what it needs: see scripts/setup.

PYTHON := PYTHONPATH=tests .tools/venv/bin/python
PYTEST := $(PYTHON) -m pytest -q -n 3
RELEASE := WALDELTA_BIN=$(CURDIR)/target/release/waldelta
KILLS ?= 500
SEEDS_TO_SOAK ?= 1..200
QUERY_SEEDS_TO_SOAK ?= 1..500
FUZZ_SECONDS ?= 60

.PHONY: demo test test-all unit e2e test-versions test-readers test-deploy test-install dist lint soak soak-schemas soak-queries soak-kills soak-pipes bench fuzz setup build release

demo: build
	$(PYTHON) -m tools.demo

# CI's share, without the long tail of the end-to-end tests.
test: PYTEST += --quick
test: unit e2e

test-all: unit e2e

unit: setup
	$(PYTHON) -m tools.with_postgres cargo test --locked --workspace

# ARGS go to pytest, as in: make e2e ARGS='-k toast'
e2e: build
	scripts/setup locales pooler extensions stores pg18
	$(PYTEST) $(ARGS)

# The system's Postgres, then the oldest and the newest that waldelta supports.
test-versions: test-all
	scripts/setup pg14 pg18
	PG_BIN=$(CURDIR)/.tools/pg14/bin $(PYTEST) $(ARGS)
	PG_BIN=$(CURDIR)/.tools/pg18/bin $(PYTEST) $(ARGS)

# Trino and Spark read the tables. SEED picks the random filters.
test-readers: build
	scripts/setup readers
	$(PYTHON) -m pytest -q tests/readers $(ARGS)

# The packages, the units, the chart, the alert rules and the dashboard.
test-deploy: build
	scripts/setup deploy
	$(PYTHON) -m pytest -q tests/deploy --ignore tests/deploy/test_install.py $(ARGS)

# `cargo install --git` of the last commit. It cleans the workspace's own crates out of target/.
test-install: setup
	$(PYTHON) -m pytest -q tests/deploy/test_install.py

# A tarball and a .deb in target/dist. WALDELTA_BIN packs another binary than the release build.
dist: $(if $(WALDELTA_BIN),,release)
	scripts/setup dist
	scripts/dist

lint: setup
	scripts/setup lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --package waldelta --no-default-features -- -D warnings
	.tools/venv/bin/ruff check
	.tools/venv/bin/ruff format --check
	.tools/venv/bin/mypy
	shellcheck .ci/run scripts/* docs/examples/clicks/send deploy/debian/postinst deploy/debian/prerm

soak: soak-schemas soak-queries soak-kills soak-pipes

soak-schemas: release
	$(RELEASE) SEEDS=$(SEEDS_TO_SOAK) $(PYTEST) tests/schema_changes/test_generator.py

soak-queries: release
	$(RELEASE) SEEDS=$(QUERY_SEEDS_TO_SOAK) $(PYTEST) tests/dynamic_tables/test_random_queries.py
	$(RELEASE) SEEDS=1..20 $(PYTEST) tests/dynamic_tables/test_functions.py -k random_regular

soak-kills: release
	scripts/setup stores
	$(RELEASE) $(PYTHON) -m tools.soak --kills $(KILLS) --store local --shortcuts
	$(RELEASE) $(PYTHON) -m tools.soak --kills $(KILLS) --store minio

soak-pipes: release
	scripts/setup minio
	$(RELEASE) $(PYTHON) -m tools.pipe_soak --kills $(KILLS)

# ARGS choose the scale and the scenarios, as in: make bench ARGS='--rows 1000000 catch-up'
bench: release
	scripts/setup pg18 minio network
	PG_BIN=$${PG_BIN:-$(CURDIR)/.tools/pg18/bin} $(PYTHON) -m bench $(ARGS)

fuzz:
	scripts/fuzz $(FUZZ_SECONDS)

setup:
	scripts/setup base

build: setup
	cargo build --locked

release: setup
	cargo build --locked --release
