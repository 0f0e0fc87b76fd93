PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint benchmarks

demo: .venv/installed
	$(BIN)/secateurs demo

test: .venv/installed-test
	$(BIN)/pytest -m "not slow"

test-all: .venv/installed-test
	$(BIN)/pytest

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/installed-benchmarks
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
