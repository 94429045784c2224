# Builds the manual and the API reference on Read the Docs, as `make docs` does.
version: 2

build:
  os: ubuntu-24.04
  tools:
    python: "3.11"
  commands:
    - python -m venv .venv
    # PyPI's torch for Linux brings gigabytes of CUDA libraries.
    - .venv/bin/pip install --no-deps --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
    - TIMEFLOW_CACHE="$PWD/../public-data" make docs
    - mkdir -p "$READTHEDOCS_OUTPUT" && cp -r docs/_build/html "$READTHEDOCS_OUTPUT/html"
