import numpy as np
import pandas as pd
import pytest
from cohorts import TIME, healthy, patient, write_raw

import timeflow as tf
from timeflow.cli import main

ILL = "<b>ill</b>"


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Raw files of three healthy donors and three with a block, a reference, and their projection."""
    folder = tmp_path_factory.mktemp("study")
    (folder / "fcs").mkdir()
    files = [write_raw(folder / "fcs" / f"P{i}.fcs", patient(i + 1, 900, blocked=i >= 3)) for i in range(6)]
    pd.DataFrame({"file": [f.name for f in files], "group": ["well"] * 3 + [ILL] * 3}).to_csv(
        folder / "sheet.csv", index=False
    )
    markers = [*patient(1, 10).var_names, "FSC-A"]
    assert (
        run(
            "reference",
            *files[:3],
            "--root",
            "CD34 high, CD38 low",
            "--markers",
            *markers,
            "--out",
            folder / "healthy",
        )
        == 0
    )
    (folder / "fcs" / "torn.fcs").write_bytes(files[0].read_bytes()[:2_000])
    assert (
        run(
            "project",
            folder / "fcs",
            "--reference",
            folder / "healthy/reference.tfref",
            "--out",
            folder / "projected",
        )
        == 1
    )
    return folder


def test_a_bad_file_is_reported_and_a_second_run_resumes(study):
    out = study / "projected"
    assert pd.read_csv(out / "projection.csv")["status"].tolist() == ["projected"] * 6 + ["failed"]
    assert "Files that failed" in (out / "projection.html").read_text("utf-8")
    (study / "fcs" / "torn.fcs").unlink()
    assert run("project", study / "fcs", "--reference", out / "reference.tfref", "--out", out) == 0
    assert pd.read_csv(out / "projection.csv")["status"].tolist() == ["done before"] * 6
    assert run("project", study / "fcs/P5.fcs", "--reference", out / "reference.tfref", "--out", out) == 0
    assert pd.read_csv(out / "projection.csv")["file"].tolist() == [f"P{i}" for i in range(6)]


def test_the_references_folder_will_do(study, tmp_path, capsys):
    assert run("project", study / "fcs/P0.fcs", "--reference", study / "healthy", "--out", tmp_path) == 0
    assert run("project", study / "fcs/P0.fcs", "--reference", study / "fcs", "--out", tmp_path) == 1
    assert "reference.tfref does not exist. Name the file" in capsys.readouterr().err


def test_the_fcs_files_get_the_time(study):
    times = tf.read(study / "projected/cells/P4.h5ad").obs[TIME]
    assert 0 < times.isna().mean() < 0.05
    channel = tf.read(study / "projected/fcs/P4.fcs", markers=[TIME]).X[:, 0]
    np.testing.assert_allclose(channel, times.fillna(1.2), atol=1e-6)


def test_conditions_are_compared_from_the_summaries(study, tmp_path):
    design = ["--sample-sheet", study / "sheet.csv", "--condition-key", "group", "--control", "well"]
    assert run("compare", study / "projected", *design, "--markers", "CD16", "--out", tmp_path) == 0
    findings = pd.read_csv(tmp_path / "findings.csv")
    assert (ILL, "abundance", "up") in set(
        findings[["contrast", "measure", "direction"]].itertuples(index=False)
    )
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("data:image/png") == 3
    assert ILL not in page
    assert run("compare", study / "projected", *design, "--out", tmp_path) == 1


def test_the_reference_can_be_the_control(study, tmp_path):
    design = ["--sample-sheet", study / "sheet.csv", "--condition-key", "group", "--control", "reference"]
    assert run("compare", study / "projected", *design, "--markers", "CD16", "--out", tmp_path) == 0
    assert set(pd.read_csv(tmp_path / "findings.csv")["contrast"]) == {ILL}


def test_an_ordered_file_needs_no_root(study, tmp_path, capsys):
    healthy().copy().write_h5ad(tmp_path / "result.h5ad")
    assert run("reference", tmp_path / "result.h5ad", "--out", tmp_path) == 0
    assert (
        tf.Reference.load(tmp_path / "reference.tfref").identity
        == tf.Reference.from_adata(healthy()).identity
    )
    assert run("reference", study / "fcs/P0.fcs", "--out", tmp_path / "other") == 1
    assert "--root" in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_raw_files_in_the_folder_of_results_are_never_replaced(timeflow, tmp_path, options):
    for folder in ("healthy", "gated", "study/fcs"):
        (tmp_path / folder).mkdir(parents=True)
        write_raw(tmp_path / folder / "P1.fcs", patient(1, 300 if folder == "gated" else 600))
    study, root = tmp_path / "study", ["--root", "CD34 high, CD38 low"]
    raw = (study / "fcs" / "P1.fcs").read_bytes()
    assert timeflow("reference", tmp_path / "healthy", *root, "--out", study)[0] == 0
    for command in (["project", "--reference", study], ["run", *root]):
        status, _, messages = timeflow(command[0], tmp_path / "gated", *command[1:], "--out", study, *options)
        assert status == 1
        assert "P1.fcs is in the way" in messages
    assert (study / "fcs" / "P1.fcs").read_bytes() == raw


@pytest.mark.parametrize("name", ["result.h5ad", "cells.csv", "report.html"])
def test_overwriting_spares_a_users_file_of_the_same_name(timeflow, tmp_path, name):
    (tmp_path / name).write_text("cell,note\n1,mine\n")
    assert timeflow("demo", "--out", tmp_path, "--overwrite")[0] == 1
    assert (tmp_path / name).read_text() == "cell,note\n1,mine\n"
