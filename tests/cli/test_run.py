import os
import shutil
import signal
from pathlib import Path

import flowio
import numpy as np
import pandas as pd
import pytest

import timeflow as tf

PSEUDOTIME = "timeflow_pseudotime"
WRITTEN = [
    "cells.csv",
    "fcs",
    "fcs/=1+1.fcs",
    "fcs/a.fcs",
    "lineage_counts.csv",
    "recipe.toml",
    "report.html",
    "result.h5ad",
]


def listing(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*"))
    return sorted(path.as_posix() for path in paths if ".timeflow" not in path.parts)


@pytest.fixture
def quick(monkeypatch, results):
    """Replace the slow parts of a run, for the tests of its files."""
    done = tf.read(results / "result.h5ad")

    def order(analysis, step):
        analysis.adata.obs, analysis.adata.obsm = done.obs, dict(done.obsm)
        analysis.adata.uns |= done.uns

    monkeypatch.setattr("timeflow.recipe.Analysis.order", order)
    monkeypatch.setattr("timeflow.report.ordering_sections", lambda *arguments, **options: [])


def test_raw_files_are_ordered(results, marrow):
    assert listing(results) == WRITTEN
    assert listing(results.parent.parent)[:2] == ["new", "new/results"]
    adata = tf.read(results / "result.h5ad")
    assert list(adata.uns["timeflow_pp"]["order"]) == ["compensate", "clean", "transform", "scale"]
    assert np.corrcoef(adata.obs[PSEUDOTIME], marrow.obs["true_time"])[0, 1] > 0.9
    cells = pd.read_csv(results / "cells.csv")
    np.testing.assert_allclose(cells[PSEUDOTIME], adata.obs[PSEUDOTIME])
    np.testing.assert_allclose(cells.filter(like="fate ").sum(axis=1), 1, atol=1e-5)
    assert "FSC-A" not in cells


def test_an_automatic_root_is_explained(timeflow, tubes, tmp_path):
    arguments = ["--sample-sheet", tubes / "sheet.csv", "--root", "auto", "--out", tmp_path]
    status, _, messages = timeflow("run", tubes, *arguments)
    assert status == 0, messages
    assert "The root and its runners-up, by" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_fcs_files_keep_their_values_and_gain_the_pseudotime(results, tubes):
    obs = tf.read(results / "result.h5ad").obs
    for sample, cells in obs.groupby("sample", observed=True):
        source, copy = (flowio.FlowData(folder / f"{sample}.fcs") for folder in (tubes, results / "fcs"))
        n = len(source.pnn_labels)
        assert copy.pnn_labels[: n + 1] == [*source.pnn_labels, PSEUDOTIME]
        assert copy.text["spillover"] == source.text["spillover"]
        assert np.array_equal(copy.as_array()[:, :n], source.as_array())
        np.testing.assert_allclose(copy.as_array()[:, n], cells[PSEUDOTIME], atol=1e-6)


def test_a_result_can_be_run_again_without_being_preprocessed_twice(timeflow, results, tmp_path):
    stages = ["--stage-key", "hour", "--stages", "0,24", "--markers", "CD34", "B520-A,CD15"]
    status, _, messages = timeflow(
        "run", results / "result.h5ad", "--root", "a:3", *stages, "--out", tmp_path
    )
    assert status == 0, messages
    again = tf.read(tmp_path / "result.h5ad")
    assert np.array_equal(again.X, tf.read(results / "result.h5ad").X)
    assert again.obs.loc["a:3", PSEUDOTIME] == 0
    assert "Concordance" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("quick")
def test_only_earlier_results_are_overwritten_and_only_if_asked(timeflow, tubes, results, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    shutil.copytree(results, tmp_path, dirs_exist_ok=True)
    command = ["run", tubes, "--root", "CD34 high", "--out", tmp_path]
    status, _, messages = timeflow(*command)
    assert status == 1
    assert (tmp_path / "cells.csv").read_bytes() == (results / "cells.csv").read_bytes()
    assert "--overwrite" in messages
    assert "Reading ..." not in messages
    assert timeflow(*command, "--overwrite")[0] == 0
    assert listing(tmp_path) == sorted([*WRITTEN, "notes.txt"])


def test_an_input_is_never_overwritten(timeflow, tubes, tmp_path):
    shutil.copytree(tubes, tmp_path / "fcs")
    status, _, messages = timeflow("run", tmp_path / "fcs", "--root", "a:0", "--out", tmp_path, "--overwrite")
    assert status == 1
    assert "would replace the input" in messages


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing(timeflow, tubes, tmp_path, monkeypatch, request, stop):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    monkeypatch.setattr(
        "timeflow.cytometry.files.fcs_writer.extend_fcs", lambda *_, **__: signal.raise_signal(stop)
    )
    assert timeflow("run", tubes, "--root", "CD34 high", "--out", tmp_path / "a" / "b")[0] == 130
    assert listing(tmp_path) == []


@pytest.mark.usefixtures("quick")
def test_earlier_results_come_back_if_one_is_locked(timeflow, tubes, results, tmp_path, monkeypatch):
    shutil.copytree(results, tmp_path, dirs_exist_ok=True)
    earlier = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def replace(source, target):
        if source == tmp_path / "cells.csv":
            raise PermissionError("cells.csv is open in another program")
        os.rename(source, target)  # noqa: PTH104

    monkeypatch.setattr(Path, "replace", replace)
    status, _, messages = timeflow("run", tubes, "--root", "CD34 high", "--out", tmp_path, "--overwrite")
    assert (status, "open in another program" in messages) == (1, True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == earlier


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--root", "CD99 high"], "There is no marker 'CD99'. Choose from ['CD34'"),
        (["--root", "stem cells"], "The root 'stem cells' is not understood"),
        (["--root", "gate=HSC"], "has no gates"),
        (["--root", "kind=HSC"], "'kind' is not in obs"),
        (["--root", "sample=HSC"], "'HSC'"),
        (["--root", "a:0", "--markers", "CD99"], "=1+1.fcs: There is no marker 'CD99'"),
        (["--root", "a:0", "--stage-key", "gate"], "no column 'gate'"),
        (["--root", "a:0", "--stage-key", "sample", "--stages", "a", "b"], "no stages ['b']"),
        (["--root", "a:0", "--cofactor", "0"], "above zero"),
        (["--root", "a:0", "--scale", "transformed", "--cofactor", "5"], "pass --scale linear."),
        (["--root", "a:0", "--spillover", "missing.csv"], "missing.csv"),
    ],
)
def test_a_mistake_gives_one_message(timeflow, tubes, tmp_path, arguments, message):
    status, _, messages = timeflow(
        "run", *tubes.glob("=*"), tubes / "a.fcs", *arguments, "--out", tmp_path, "--quiet"
    )
    assert status == 1
    assert messages.startswith("timeflow: error: ")
    assert messages.count("\n") == 1
    assert message in messages
    assert listing(tmp_path) == []


def test_other_markers_get_trends_and_files_of_an_earlier_run_are_pointed_out(timeflow, tubes, tmp_path):
    (tmp_path / "fcs").mkdir()
    (tmp_path / "fcs/old.fcs").touch()
    options = ["--root", "CD34 high", "--markers", "CD34", "CD15", "--out", tmp_path]
    status, _, messages = timeflow("run", tubes / "a.fcs", *options)
    assert status == 0
    assert "on another scale: old" in messages
    result = tf.read(tmp_path / "result.h5ad")
    assert list(result.uns["timeflow"]["features"]) == ["CD34", "CD15"]
    assert "CD16" in set(result.uns["timeflow_trends"]["ranking"]["marker"])


def test_results_are_written_in_python_as_the_command_writes_them(results, tubes, tmp_path):
    adata, files = tf.read(results / "result.h5ad"), sorted(tubes.glob("*.fcs"))
    tf.io.write_fcs(adata, files, tmp_path)
    assert (tmp_path / "a.fcs").read_bytes() == (results / "fcs/a.fcs").read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tf.io.write_fcs(adata, files, tmp_path)
    with pytest.raises(FileExistsError, match="would replace the input"):
        tf.io.write_fcs(adata, files, tubes, overwrite=True)

    tf.io.write_h5ad(tf.read(files), tmp_path / "raw.h5ad")
    again = tf.read(tmp_path / "raw.h5ad")
    assert again.uns["timeflow_files"]["files"]["path"].tolist() == [file.name for file in files]
    tf.io.add_sample_sheet(again, tubes / "sheet.csv")
    assert set(again.obs.query("sample == 'a'")["hour"]) == {24}


def test_milestones_name_a_lineage(tubes, tmp_path, timeflow):
    options = ["--root", "CD34 high, CD38 low", "--milestones", "Neutrophil: CD15 high, CD16 low > CD16 high"]
    assert timeflow("run", tubes, *options, "--out", tmp_path / "out")[0] == 0
    result = tf.read(tmp_path / "out" / "result.h5ad")
    assert list(tf.get.lineages(result)["lineage"]) == ["Neutrophil"]
    assert result.obsm["timeflow_milestones"].shape[1] == 2
