PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4
LOWEST ?= build/lowest
TESTS ?= --numprocesses auto --maxprocesses 4 -m "not slow"

.PHONY: demo test test-gpu test-all test-lowest lint benchmarks benchmarks-gpu

demo: .venv/installed
	$(BIN)/secateurs demo

test: .venv/installed-test
	$(PYTEST) -m "not slow"

test-all: .venv/installed-test
	$(PYTEST)

# The tests with the lowest version of each dependency that pyproject.toml allows, in the environment
# LOWEST. TESTS holds pytest's arguments, as in: make test-lowest TESTS="tests/test_cli.py -k help"
test-lowest: $(LOWEST)/installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest $(TESTS)

test-gpu: .venv/installed-test
	$(BIN)/pytest tests/test_gpu.py tests/test_pytorch.py

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/installed-benchmarks
	$(BIN)/python -m benchmarks

benchmarks-gpu: .venv/installed-benchmarks
	$(BIN)/python -m benchmarks gpu --only .

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(LOWEST)/bin/uv:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv

# Only what users install is pinned. The test tools take the newest versions that fit those pins.
$(LOWEST)/installed: pyproject.toml | $(LOWEST)/bin/uv
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --no-deps \
		--extra all pyproject.toml > $(LOWEST)/pins.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/pins.txt \
		--editable ".[test]"
	touch $@
