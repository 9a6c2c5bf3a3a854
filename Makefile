PYTHON ?= python3
BIN := .venv/bin
IN_PARALLEL := OMP_NUM_THREADS=1 PYTEST_ADDOPTS="--numprocesses 2 --dist loadfile --no-loadscope-reorder"

.PHONY: test check pytest test-slow test-oldest demo

# Side by side, since mypy leaves a core idle. If either fails, so does this.
test: .venv/.dev
	$(MAKE) --no-print-directory --jobs 2 check pytest

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

pytest: .venv/.dev
	$(IN_PARALLEL) $(BIN)/pytest

# The distributed tests start two processes of their own.
test-slow: .venv/.dev test-oldest
	$(IN_PARALLEL) $(BIN)/pytest -m slow --ignore tests/trainer/test_distributed.py
	$(BIN)/pytest -m slow tests/trainer/test_distributed.py

test-oldest: .venv-oldest/.installed
	$(IN_PARALLEL) .venv-oldest/bin/pytest --ignore tests/test_docs.py

demo: .venv/.package
	$(BIN)/cb-transformers demo

# The lowest version that pyproject.toml allows of each requirement. On Linux that torch brings gigabytes of CUDA.
.venv-oldest/.installed: pyproject.toml
	test -x .venv-oldest/bin/pip || $(PYTHON) -m venv .venv-oldest
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv-oldest/oldest.txt
	.venv-oldest/bin/pip install --quiet --no-compile --constraint .venv-oldest/oldest.txt --editable '.[dev]'
	touch $@

# torch goes in first and pinned, so that no other requirement chooses its build.
.venv/.package: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.package
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
