# Each target installs what it needs into .venv first. Pass options on with ARGS="...".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MANAGE := $(BIN)/python example_project/manage.py

.PHONY: demo shop compare test faults bench lint

demo: $(VENV)/.example
	$(MANAGE) flash_sale $(ARGS)

shop: $(VENV)/.example
	$(MANAGE) open_shop $(ARGS)

compare: $(VENV)/.example
	$(BIN)/python -m benchmarks.ladder $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 4 --dist loadfile $(ARGS)

faults: $(VENV)/.test
	$(BIN)/python -m tests.faults $(ARGS)

bench: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The stamp .venv/.NAME says that the extra NAME is installed.
$(VENV)/.%: setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
