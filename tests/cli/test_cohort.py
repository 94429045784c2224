import html

import numpy as np
import pandas as pd
import pytest
from cohorts import TIME, healthy, patient, reference, write_raw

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
    assert times.isna().mean() < 0.05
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
    assert page.count("data:image/png") == 4
    assert ILL not in page
    assert run("compare", study / "projected", *design, "--out", tmp_path) == 1


def test_the_page_opens_with_a_summary_and_repeats_every_warning(study, tmp_path, timeflow):
    (tmp_path / "files").mkdir()
    for i in range(8):
        cells = patient(i + 1, 500, blocked=i >= 4)
        cells.X[:, 8] += 0.15 * (i >= 4)
        cells.X[: 100 * (i == 7), [0, 3, 5]] = 0.8
        table = (
            cells.to_df()
            .drop(columns=["CD45"] * (i == 1))
            .rename(columns={"CD33": "PE-CD33"} if i == 2 else {})
        )
        table.assign(notes=np.nan).to_csv(tmp_path / "files" / f"P{i}.csv", index=False)
    sheet = {"file": [f"P{i}" for i in range(8)], "group": ["well"] * 4 + ["ill"] * 4, "batch": [1, 2] * 4}
    pd.DataFrame(sheet).to_csv(tmp_path / "sheet.csv", index=False)
    reference().save(tmp_path / "healthy.tfref")
    assert (
        run("project", tmp_path / "files", "--reference", tmp_path / "healthy.tfref", "--out", tmp_path / "p")
        == 0
    )
    assert (tmp_path / "p" / "projection.html").read_text("utf-8").count("Markers have shifted") == 1
    design = ["--sample-sheet", tmp_path / "sheet.csv", "--condition-key", "group", "--control", "well"]
    assert run("compare", tmp_path / "p", *design, "--covariates", "batch", "--out", tmp_path / "c") == 0

    page = html.unescape((tmp_path / "c" / "report.html").read_text("utf-8"))
    opening, warnings, *_ = page.split("<h2>")[1:]
    assert opening.startswith("What differs")
    assert "Expression is higher for CD13" in opening
    assert "a shift and biology cannot be told apart" in opening
    assert page.count("a shift and biology cannot be told apart") == 1
    for caveat in ("P7 (100 cells", "P1 (CD45)", "P2: Taking 'PE-CD33'", "Likewise in 7 samples", "(CD13)"):
        assert caveat in warnings
    assert "batch (labels)" in page
    assert str(tmp_path) not in page
    assert pd.read_csv(tmp_path / "c" / "effects.csv")["marker"].tolist().count("CD13") == 1
    status, _, message = timeflow(
        "compare", tmp_path / "p", *design, "--covariates", "group", "--out", tmp_path / "d"
    )
    assert (status, "covariate 'group' coincides" in message) == (1, True)


def test_the_folder_of_a_run_is_compared(study, tmp_path, timeflow):
    files = sorted((study / "fcs").glob("P*"))
    (tmp_path / "run" / "fcs").mkdir(parents=True)
    (tmp_path / "run" / "fcs" / "earlier.fcs").touch()
    assert run("run", *files, "--root", "CD34 high, CD38 low", "--out", tmp_path / "run") == 0
    design = ["--sample-sheet", study / "sheet.csv", "--condition-key", "group", "--control", "well"]
    assert run("compare", tmp_path / "run", *design, "--markers", "CD16", "--out", tmp_path / "out") == 0
    assert pd.read_csv(tmp_path / "out" / "contrasts.csv")[["cases", "controls"]].to_numpy().tolist() == [
        [3, 3]
    ]
    assert "are not from this run" in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert (
        "replace the input"
        in timeflow("compare", tmp_path / "run", *design, "--out", tmp_path / "run", "--overwrite")[2]
    )
    assert "no reference" in timeflow("compare", tmp_path / "run", "--out", tmp_path / "other")[2]


def test_a_trend_with_repeated_samples_and_one_left_out(study, tmp_path):
    sheet = pd.DataFrame({"file": [f"P{i}" for i in range(6)], "dose": [1, 2, 3] * 2, "mouse": [*"aaabbb"]})
    sheet.to_csv(tmp_path / "sheet.csv", index=False)
    design = ["--condition-key", "dose", "--trend", "--subject-key", "mouse", "--exclude", "P5"]
    options = ["--sample-sheet", tmp_path / "sheet.csv", *design, "--correction", "fdr"]
    assert run("compare", study / "projected", *options, "--out", tmp_path / "out") == 0
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    for words in ("In 5 samples", "a steady change with “dose”", "was “mouse”", "false discovery rate"):
        assert words in page
    assert len(pd.read_csv(study / "projected" / "lineage_counts.csv")) == 6


def test_the_reference_can_be_the_control(study, tmp_path):
    design = ["--sample-sheet", study / "sheet.csv", "--condition-key", "group", "--control", "reference"]
    assert (
        run("compare", study / "projected", *design, "--markers", "CD16", "--alpha", 0.1, "--out", tmp_path)
        == 0
    )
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


def test_a_control_of_zero_is_found_in_a_sheet(study, tmp_path):
    sheet = pd.DataFrame({"file": [f"P{i}.fcs" for i in range(6)], "dose": [0] * 3 + [0.5] * 3})
    sheet.to_csv(tmp_path / "sheet.csv", index=False, float_format="%g")
    design = ["--sample-sheet", tmp_path / "sheet.csv", "--condition-key", "dose", "--control", "0"]
    assert run("compare", study / "projected", *design, "--markers", "CD16", "--out", tmp_path) == 0
    assert pd.read_csv(tmp_path / "contrasts.csv")["contrast"].tolist() == [0.5]


def test_projected_cells_without_a_lineage_get_the_number_zero(study, tmp_path):
    cells = patient(1, 600)
    cells.X[:100, [0, 3, 5]] = 0.8
    write_raw(tmp_path / "odd.fcs", cells)
    options = ["--reference", study / "healthy", "--out", tmp_path / "out"]
    assert run("project", tmp_path / "odd.fcs", *options) == 0
    none = tf.read(tmp_path / "out/cells/odd.h5ad").obs["timeflow_lineage"].isna().to_numpy()
    assert none.any()
    assert not tf.read(tmp_path / "out/fcs/odd.fcs", markers=["timeflow_lineage"]).X[none].any()
