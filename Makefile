PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_VENV ?= .venv-cuda
PYTEST := $(BIN)/python -m pytest --numprocesses auto --dist loadfile

.PHONY: demo test test-slow test-install test-lsdb test-cuda lint site bench bench-cuda cuda-environment \
	accuracy reference

demo: $(VENV)/has-plot
	$(BIN)/jaxfit demo

test: $(VENV)/has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow

# Builds a wheel, and uses it with no extras in a new environment outside the checkout.
test-install: $(VENV)/has-test
	$(BIN)/python -m pytest tests/install

test-lsdb:
	$(MAKE) --no-print-directory VENV=.venv-lsdb .venv-lsdb/has-test-lsdb
	.venv-lsdb/bin/python -m pytest tests/lsdb

# These two compile for NVIDIA's cards, and need none. Their environment takes about 6 GB.
test-cuda: cuda-environment
	$(CUDA_VENV)/bin/python -m pytest --numprocesses auto tests/cuda

bench-cuda: cuda-environment
	$(CUDA_VENV)/bin/python -m benchmarks.gpu_costs

cuda-environment:
	$(MAKE) --no-print-directory VENV=$(CUDA_VENV) $(CUDA_VENV)/has-test-cuda

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

site: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

accuracy: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.accuracy

reference: $(VENV)/has-test
	$(BIN)/python -m docs.reference

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with the extra that the target is named after.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
