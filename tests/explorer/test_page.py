"""The explorer in Chromium, and what its server tells strangers."""

import http.client
import importlib
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pandas as pd
import pytest
from browser import Tab, chromium

import timeflow as tf
from timeflow.cli import main

NAME = "<img src=x onerror=alert(1)> $$B$$"
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "MDEyMzQ1Njc4OWFiY2RlZg==",
}


@pytest.fixture(scope="module")
def served(tubes, tmp_path_factory):
    """The address that the command prints, and the folder in which it runs."""
    folder = tmp_path_factory.mktemp("explorer")
    command = [sys.executable, "-m", "timeflow", "explore", tubes, "--no-browser"]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        try:
            yield process.stdout.readline().decode().strip(), folder
        finally:
            process.send_signal(signal.SIGTERM)


def ask(url, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as answer:
        status, body = answer.status, answer.read()
    connection.close()
    return status, body


def test_strangers_get_nothing(served):
    url, _ = served
    address, query = urlsplit(url).netloc, urlsplit(url).query
    assert address.startswith("127.0.0.1:")
    refused = [
        *(
            (path, {})
            for path in ("/", "/?token=", "/?token=wrong", "/?token=%FF", "/metadata", "/autoload.js")
        ),
        *((f"{path}?{query}", {}) for path in ("/static/js/bokeh.js", "/autoload.js", "/../recipe.toml")),
        (f"/?{query}", {"Host": "elsewhere.example"}),
        (f"/?{query}", {"Origin": "http://elsewhere.example"}),
        (f"/?{query}", {"Origin": "http://127.0.0.1:1"}),
        ("/ws", UPGRADE | {"Origin": f"http://{address}"}),
        (f"/ws?{query}", UPGRADE | {"Origin": "null"}),
    ]
    for path, headers in refused:
        status, body = ask(url, path, **headers)
        assert (path, status, len(body) < 100) == (path, 403, True)
    assert ask(url, f"/?{query}")[0] == 200


@pytest.mark.skipif(
    not (shutil.which("chromium") or shutil.which("chromium-browser")), reason="needs Chromium"
)
def test_from_ungated_files_to_a_saved_result(served, tubes, tmp_path):
    url, folder = served
    with chromium() as page:
        tab, dialogs = Tab(page, url), []
        page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
        tab.wait("status", "Draw around the earliest cells")
        n_kept = len(tab.dots("channels")["x"])
        tab.tick("junk")
        tab.wait("legend", "debris")
        assert len(tab.dots("channels")["x"]) == 1_600 > n_kept
        tab.tick("junk")
        tab.wait("legend", "crowded")

        tab.drag("channels", (0.7, 0.01), (0.99, 0.3))
        tab.wait("selection", "CD38 <", "value")
        n_selected = int(tab.value("count", "text").split()[0])
        assert len(tab.dots("channels", 1)["x"]) == len(tab.dots("map", 1)["x"]) == n_selected
        tab.press("Root")
        tab.see("Root: CD34 >")
        unguided = tab.dots("tree")["x"]

        tab.press("Polygon")
        tab.choose("x", "CD71")
        tab.wait("status", "Click each corner")
        tab.until(lambda: tab.axis("channels") == "CD71")
        tab.click_corners("channels", (0.75, 0.02), (0.98, 0.02), (0.98, 0.98), (0.75, 0.98))
        tab.wait("selection", "polygon(CD71 on arcsinh", "value")
        tab.type("name", NAME)
        tab.press("Milestone")
        tab.see(f"{NAME}, milestone 1")
        guided = tab.dots("tree")["x"]
        assert guided != unguided
        assert NAME in tab.dots("tree", 4)["text"]

        tab.type("selection", "CD34 > 1e9")
        tab.wait("count", "holds no cells")
        tab.press("Root")
        tab.wait("status", "holds no cells")
        assert tab.dots("tree")["x"] == guided

        tab.press("Undo")
        tab.until(lambda: tab.dots("tree")["x"] == unguided)
        page.reload()
        assert dialogs == ["beforeunload"]
        tab.see("Root: CD34 >")
        assert (tab.value("x"), tab.dots("tree")["x"]) == ("CD71", unguided)
        tab.press("Redo")
        tab.see(f"{NAME}, milestone 1")

        assert not list(folder.iterdir())
        tab.press("Save")
        tab.wait("status", "Saved")
        page.reload()
        tab.see("Root: CD34 >")
        assert (dialogs, tab.errors, page.locator("img").count()) == (["beforeunload"], [], 0)
        assert set(tab.requests) == {url}

    (saved,) = folder.iterdir()
    assert sorted(pd.read_csv(saved / "cells.csv")["timeflow_pseudotime"]) == pytest.approx(sorted(guided))
    assert main(["run", str(tubes), "--recipe", str(saved), "--out", str(tmp_path / "again")]) == 0
    for name in ("cells.csv", "lineage_counts.csv", "recipe.toml", "fcs/a.fcs"):
        assert (tmp_path / "again" / name).read_bytes() == (saved / name).read_bytes()


def test_a_missing_bokeh_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "bokeh.application", None)
    monkeypatch.delitem(vars(importlib.import_module("timeflow.explorer")), "Explorer", raising=False)
    monkeypatch.delitem(sys.modules, "timeflow.explorer._server", raising=False)
    with pytest.raises(ImportError, match=r'pip install ".\[explore\]"'):
        tf.explore(tf.datasets.simulated_marrow(100))
