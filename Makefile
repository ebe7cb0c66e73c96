PYTHON ?= python3
# The version to develop on, and the one that `make test-torch` tests.
BASE_TORCH = 2.13.0
TORCH ?= 2.16.0
# Another Python for that torch: a path, or a version that uv can find or fetch.
TORCH_PYTHON ?=
# What `make test-torch` runs: the tests that meet torch's insides, and a seeded share of the tables of programs.
TESTS ?= tests/programs tests/system/test_warm_start.py tests/system/test_fx.py tests/system/test_report.py \
	tests/system/test_subclasses.py tests/system/test_freezing.py tests/system/test_regions.py \
	tests/unit/compat tests/unit/fx tests/unit/record tests/unit/replay tests/unit/runtime \
	--deselect tests/programs/test_hunt.py::test_hunt_finds_stale_hits_in_an_unsound_release

BIN = .venv/bin
OTHER = .venv-torch-$(TORCH)$(if $(TORCH_PYTHON),-$(notdir $(TORCH_PYTHON)))
# Tests take from a millisecond to minutes, so a worker that runs out of them takes some of another's.
PYTEST = -m pytest -n auto --maxprocesses 8 --dist worksteal
# Its argument is the share of the tables' programs that runs unless SAMPLE is given.
sampled = --sample=$(or $(SAMPLE),$(1)) $(if $(SEED),--sample-seed=$(SEED))

.PHONY: demo test test-fast hunt lint benchmark benchmark-all benchmark-gpu install-torch test-torch test-torch-all test-gpu

demo: .venv/has-demo
	$(BIN)/python benchmarks/demo.py

test: .venv/has-dev .venv/has-torchao
	$(BIN)/python $(PYTEST) --durations=30 $(call sampled,1)

test-fast: .venv/has-dev
	$(BIN)/python $(PYTEST) tests/unit

hunt: .venv/has-dev
	PYTHONPATH=tests $(BIN)/python -m hunt $(if $(SEED),--seed $(SEED)) $(if $(COUNT),--count $(COUNT))

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-dev .venv/has-torchao
	$(BIN)/python benchmarks/startup.py $(WORKLOADS)

benchmark-all: benchmark .venv/has-sweep
	for name in profiles serving recording guards lookup leases large_bundle fx_updater report sweep; do $(BIN)/python benchmarks/$$name.py || exit; done

benchmark-gpu: $(if $(GPU_PYTHON),,$(OTHER)/has-demo)
	$(or $(GPU_PYTHON),$(OTHER)/bin/python) benchmarks/gpu.py $(WORKLOADS)

install-torch: $(OTHER)/has-all

test-torch: $(OTHER)/has-all
	$(OTHER)/bin/python $(PYTEST) --durations=30 $(call sampled,0.25) $(TESTS)

test-torch-all: $(OTHER)/has-dev
	$(OTHER)/bin/python $(PYTEST) --durations=30 --ignore tests/gpu

# On a real GPU if there is one, and else on the stand-in. The tests share one compile, so they run in one process.
test-gpu: $(if $(GPU_PYTHON),,$(OTHER)/has-all)
	$(or $(GPU_PYTHON),$(OTHER)/bin/python) -m pytest --durations=10 tests/gpu $(if $(ONLY),-k '$(ONLY)')

# pip chooses torch, as it would for a user; uv installs the rest, several times faster.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv torch==$(BASE_TORCH)

# Apart from the rest, or transformers would import it in every test and benchmark.
.venv/has-torchao: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --target .venv/apart --no-deps torchao==0.18.0
	@touch $@

.venv/has-sweep: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --target .venv/sweep --no-deps \
		diffusers==0.43.0 peft==0.22.0 pillow importlib-metadata zipp
	@touch $@

.venv/has-%: pyproject.toml | $(BIN)/uv
	@echo "Installing preheat[$*] into .venv; this takes a minute or two, once."
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python torch==$(BASE_TORCH) --editable '.[$*]'
	@touch $@

$(OTHER)/has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(or $(TORCH_PYTHON),$(BIN)/python) $(OTHER)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(OTHER)/bin/python \
		torch==$(TORCH) numpy pip pytest pytest-xdist --editable '.[$*]'
	@touch $@
