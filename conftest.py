"""Setup for the examples in docstrings, which run as tests."""

import matplotlib.pyplot as plt
import pytest

import timeflow


@pytest.fixture(autouse=True)
def _example_names(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace")["tf"] = timeflow
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    yield
    plt.close("all")
