PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs benchmark

demo: .venv/installed-demo
	$(BIN)/timeflow demo --overwrite

# Two processes with one thread each are quicker than one with two.
test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This also runs the tutorials.
docs: .venv/installed-docs
	$(BIN)/sphinx-build --fail-on-warning --quiet docs docs/_build

benchmark: .venv/installed-test
	$(BIN)/python benchmarks/everything.py

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".$(if $(filter demo,$*),,[$*])"
	touch $@
