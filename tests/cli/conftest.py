from unittest.mock import patch

import numpy as np
import pytest
from fcs_files import spillover_keyword, write_fcs

import timeflow as tf
from timeflow.cli import main
from timeflow.report._page import _png

MARKERS = ["CD34", "CD38", "CD15", "CD16", "<b>CD4</b>", "CD33"]
FORMULA, TAG = "=1+1", "<img src=x>"


@pytest.fixture(scope="session")
def marrow():
    return tf.datasets.simulated_marrow(1_200, len(MARKERS), n_lineages=1)


@pytest.fixture(scope="session")
def tubes(marrow, tmp_path_factory):
    """Two raw FCS files of the simulated marrow, with spillover and awkward names."""
    folder = tmp_path_factory.mktemp("tubes")
    dyes = [f"B{500 + 20 * n}-A" for n in range(len(MARKERS))]
    matrix = np.eye(len(dyes)) + 0.1 * np.eye(len(dyes), k=1)
    events = np.column_stack([np.full(marrow.n_obs, 50_000), 150 * np.sinh(6 * marrow.X) @ matrix])
    panel = {"FSC-A": ""} | dict(zip(dyes, MARKERS, strict=True))
    for name, part in zip(["a", FORMULA], np.split(events, 2)[::-1], strict=True):
        write_fcs(folder / f"{name}.fcs", part, panel, {"$SPILLOVER": spillover_keyword(dyes, matrix)})
    (folder / "sheet.csv").write_text(f"file,donor,hour\n{FORMULA},{TAG},0\na,@me,24\n")
    return folder


@pytest.fixture(scope="session")
def results(tubes, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "new" / "results"
    arguments = [tubes, "--root", "CD34 high, CD38 low", "--sample-sheet", tubes / "sheet.csv"]
    with patch("timeflow.report._page._png", _png):
        assert main(["run", *map(str, arguments), "--stage-key", "donor", "--out", str(out)]) == 0
    return out


@pytest.fixture
def timeflow(capsys):
    """Run the command, and give its status, output and messages."""

    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run
