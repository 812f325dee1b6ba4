# Each target sets up what it needs. Choose another Python with: make test PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers

.PHONY: demo test lint benchmark peers

demo: .venv/.installed
	$(BIN)/jaxcalib demo

test: .venv/.developing
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: peers
	$(BIN)/python -m benchmarks.criteria

peers: .venv/.developing $(PEERS)/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(PEERS)/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@
