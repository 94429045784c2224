"""What holds for the whole public API."""

import doctest
import importlib
import inspect
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import timeflow as tf
from timeflow.cli._main import COMMANDS

ROOT = Path(__file__).parents[1]
FUNCTIONS = {
    f"{module}.{name}": getattr(getattr(tf, module), name)
    for module in ("io", "pp", "tl", "get", "pl", "metrics", "datasets")
    for name in getattr(tf, module).__all__
}
CONVENTIONS = {"copy": False, "rng": 0, "device": "cpu", "ax": None, "show": None, "overwrite": False}
EDIT_IN_THEIR_OWN_WAY = {"pp.replay", "tl.delorean_to_arviz", "tl.project_files", "tl.rename_lineages"}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


@pytest.mark.parametrize("use", ["timeflow", "timeflow.read, timeflow.datasets.simulated_marrow"])
def test_heavy_packages_wait_until_they_are_needed(use):
    program = f"import sys, timeflow; {use}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "timeflow" in loaded
    assert not {"torch", "numba", "scanpy", "matplotlib"} & set(loaded)


def test_the_version_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert tf.__version__ == project["version"]


@each_function
def test_signatures_follow_the_conventions(name):
    signature = inspect.signature(FUNCTIONS[name])
    parameters = signature.parameters
    assert signature.return_annotation is not signature.empty
    for parameter in parameters.values():
        assert parameter.annotation is not parameter.empty
        assert parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    assert sum(p.kind != p.KEYWORD_ONLY for p in parameters.values()) <= 3
    for shared in CONVENTIONS.keys() & parameters.keys():
        assert parameters[shared].kind == inspect.Parameter.KEYWORD_ONLY
        assert parameters[shared].default == CONVENTIONS[shared]
    if name.startswith("pl."):
        assert list(parameters)[-2:] == ["ax", "show"]
    elif name.startswith(("pp.", "tl.")) and name not in EDIT_IN_THEIR_OWN_WAY:
        first, *_, last = parameters
        assert (first, last) == ("adata", "copy")


@each_function
def test_each_parameter_is_described(name):
    section = re.search(r"Parameters\n-+\n(.*?)\n\w+\n---", inspect.getdoc(FUNCTIONS[name]), re.DOTALL)
    headings = re.findall(r"^\w.*", section[1] if section else "", re.MULTILINE)
    described = {word for heading in headings for word in heading.split(", ")}
    assert described == set(inspect.signature(FUNCTIONS[name]).parameters)


@each_function
def test_each_function_has_an_example_that_calls_it(name):
    examples = doctest.DocTestParser().get_examples(FUNCTIONS[name].__doc__)
    assert any(f".{FUNCTIONS[name].__name__}(" in example.source for example in examples)


@each_function
def test_each_function_is_in_the_api_reference(name):
    listed = (ROOT / "docs" / "api.md").read_text(encoding="utf-8").split()
    assert ("read" if name == "io.read" else name) in listed


def test_each_function_and_command_has_a_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    cases = importlib.import_module("everything_cases").CASES
    assert {*FUNCTIONS, *(f"timeflow {command}" for command in COMMANDS)} <= {*cases, "timeflow explore"}
    assert (ROOT / "benchmarks" / "explorer.py").is_file()  # It waits for its user, so it has its own.


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda path: path.stem)
def test_tutorials_are_stored_without_outputs(path):
    assert not any(cell.get("outputs") for cell in json.loads(path.read_bytes())["cells"])
