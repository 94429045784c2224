PYTHON ?= python3
TESTS ?= not slow
BIN := .venv/bin
# The folder of real data also holds the files that tf.datasets would download.
ifneq ($(wildcard $(TIMEFLOW_DATA)/originals),)
export TIMEFLOW_CACHE ?= $(TIMEFLOW_DATA)/originals
endif

.PHONY: demo setup test lint docs benchmark evidence

demo: .venv/installed-demo
	$(BIN)/timeflow demo --overwrite

# The tests' installation serves the demo too.
setup: .venv/installed-test
	touch .venv/installed-demo

# Two processes with one thread each are quicker than one with two.
test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "$(TESTS)"

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This also runs the tutorials.
docs: .venv/installed-docs
	rm -rf docs/_build docs/generated
	PATH="$(abspath $(BIN)):$$PATH" sphinx-build -M html docs docs/_build --fail-on-warning --quiet

benchmark: .venv/installed-test
	$(BIN)/python benchmarks/everything.py $(ARGS)

evidence: .venv/installed-test
	$(BIN)/python benchmarks/evidence.py $(ARGS)

EXTRAS_test := [test,gates]
EXTRAS_docs := [docs]

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".$(EXTRAS_$*)"
	touch $@
