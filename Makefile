PYTHON ?= python3
# The version to develop on, and the one that `make test-torch` tests.
BASE_TORCH = 2.13.0
TORCH ?= 2.16.0
TESTS ?= tests/programs/test_replay.py tests/programs/test_staleness.py tests/programs/test_hunt.py \
	tests/unit/replay/test_properties.py tests/system/test_warm_start.py

BIN = .venv/bin
OTHER = .venv-torch-$(TORCH)

.PHONY: demo test hunt lint benchmark benchmark-all test-torch

demo: .venv/has-demo
	$(BIN)/python benchmarks/demo.py

test: .venv/has-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8

hunt: .venv/has-dev
	PYTHONPATH=tests $(BIN)/python -m hunt $(if $(SEED),--seed $(SEED)) $(if $(COUNT),--count $(COUNT))

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-dev
	$(BIN)/python benchmarks/startup.py $(WORKLOADS)

benchmark-all: benchmark
	for name in profiles lookup leases large_bundle fx_updater report sweep; do $(BIN)/python benchmarks/$$name.py || exit; done

test-torch: $(OTHER)/has-tests
	$(OTHER)/bin/python -m pytest -n auto --maxprocesses 8 $(TESTS)

# pip chooses torch, as it would for a user; uv installs the rest, several times faster.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv torch==$(BASE_TORCH)

.venv/has-%: pyproject.toml | $(BIN)/uv
	@echo "Installing preheat[$*] into .venv; this takes a minute or two, once."
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python torch==$(BASE_TORCH) --editable '.[$*]'
	@touch $@

$(OTHER)/has-tests: .venv/has-dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(OTHER)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(OTHER)/bin/python \
		torch==$(TORCH) numpy pytest pytest-xdist --editable '.[all]'
	@touch $@
