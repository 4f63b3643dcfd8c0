PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench accuracy

demo: $(VENV)/has-plot
	$(BIN)/jaxfit demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest --numprocesses auto --dist loadfile

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

accuracy: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.accuracy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with the extra that the target is named after.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
