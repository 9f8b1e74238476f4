PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/with-demo
	$(BIN)/napc compile specs/contrast_norm.yaml -o build/contrast_norm
	$(BIN)/python examples/demo.py build/contrast_norm build/demo.png

test: $(VENV)/with-test
	$(BIN)/pytest -n auto

# mypy reads the types of the optional packages too.
lint: $(VENV)/with-test $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# An empty file records that an extra is installed.
$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "napc needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
