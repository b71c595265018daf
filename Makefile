# Each target builds what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install -q -c constraints.txt -e
# Tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-real lint docs bench

demo: $(VENV)/.cpu
	$(BIN)/pertoken run src/pertoken/examples/quickstart.yaml -o results/demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(TESTS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not real" $(TESTS)

test-real: $(VENV)/.dev
	$(BIN)/pytest --real -m real $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python docs/reference/generate.py

bench: $(VENV)/.cpu
	$(BIN)/python benchmarks/clients.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pertoken needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.cpu: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[cpu]'
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[cpu,dev]'
	@touch $@ $(VENV)/.cpu
