PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-slow demo

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

test-slow: .venv/.dev
	$(BIN)/pytest -m slow

demo: .venv/.package
	$(BIN)/cb-transformers demo

# torch goes in first and pinned, so that no other requirement chooses its build.
.venv/.package: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.package
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
