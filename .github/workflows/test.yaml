name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # PyPI's torch for Linux brings gigabytes of CUDA libraries.
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  pinned:
    name: Python 3.11, pinned, with lint and docs
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      TIMEFLOW_CACHE: ${{ github.workspace }}/../public-data
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --constraint constraints.txt --index-url "$TORCH_INDEX" torch
      - run: .ci/run
      - run: make test TESTS=slow
      - run: make docs

  lowest:
    name: Python 3.11, the lowest versions that the package declares
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: |
          pip install uv
          # The tests' own tools have no lower bounds, and pynndescent has an upper one among them.
          uv pip compile pyproject.toml --resolution lowest-direct --extra gates --extra explore --extra dask \
            --no-emit-package pynndescent --output-file lowest.txt
          uv pip install --system --constraint lowest.txt --editable ".[test,gates]"
      - run: pytest --numprocesses auto --dist loadfile
        env:
          OMP_NUM_THREADS: 1

  newest:
    name: Python 3.13 on ${{ matrix.os }}, newest pandas, anndata, scanpy and CellRank, without FlowKit
    strategy:
      fail-fast: false
      matrix:
        # macOS runs on Arm, so it also tests the vector kernels there.
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
          cache: pip
          cache-dependency-path: pyproject.toml
      - run: |
          pip install --no-deps --index-url "$TORCH_INDEX" torch
          # With this floor, a package that holds pandas back fails the job.
          pip install --editable ".[test]" "pandas>=3"
      - run: pytest --numprocesses auto --dist loadfile
        env:
          OMP_NUM_THREADS: 1
