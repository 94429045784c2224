import subprocess
import sys

import anndata
import numpy as np
import pandas as pd
import pytest

import timeflow as tf
from timeflow.recipe._ordering import named_cells


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "timeflow", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "inspect" in done.stdout
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"numpy", "pandas"}


def test_inspect_says_what_would_be_done(timeflow, tubes):
    status, output, _ = timeflow("inspect", tubes, "--cofactor", "CD34=500")
    rows = {line.split()[0]: " ".join(line.split()) for line in output.splitlines() if line}
    assert status == 0
    assert rows["CD34"].startswith("CD34 B500-A marker used arcsinh, cofactor 500 ")
    assert rows["FSC-A"] == "FSC-A FSC-A scatter set aside it is named 'FSC-A'"
    assert "own spillover matrix, in 2 files" in rows["Compensation:"]


def test_inspect_shows_what_it_can_before_it_fails(timeflow, tmp_path):
    values = np.random.default_rng(0).normal(500, 100, (50, 2))
    pd.DataFrame(values, columns=["CD3", "CD4"]).to_csv(tmp_path / "a.csv")
    status, output, messages = timeflow("inspect", tmp_path)
    assert status == 1
    assert "ambiguous" in output
    assert "--scale linear or --scale transformed" in messages
    pd.DataFrame(values, columns=["CD3", "CD8"]).to_csv(tmp_path / "b.csv")
    status, output, messages = timeflow("inspect", tmp_path)
    assert output == "a.csv: CD3, CD4\nb.csv: CD3, CD8\n"
    assert "panels differ" in messages


def test_demo(timeflow, tmp_path):
    assert timeflow("demo", "--cells", 1_500, "--out", tmp_path, "--quiet")[:2] == (0, "")
    cells = pd.read_csv(tmp_path / "cells.csv")
    assert cells["timeflow_pseudotime"].corr(cells["true_time"]) > 0.8
    assert tf.read(tmp_path / "result.h5ad").uns["timeflow_density"]["model"] == "realnvp"
    assert "simulated" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_delorean_on_a_table(timeflow, tmp_path):
    course = tf.datasets.simulated_time_course(n_cells=200)
    course.to_df().assign(taken=course.obs["hour"]).to_csv(tmp_path / "course.csv")
    arguments = [
        "--capture-key",
        "taken",
        "--inference",
        "variational",
        "--cell-sizes",
        "--out",
        tmp_path / "out",
    ]
    status, _, messages = timeflow("delorean", tmp_path / "course.csv", *arguments)
    assert status == 0, messages
    result = tf.read(tmp_path / "out" / "result.h5ad")
    assert list(result.var_names) == list(course.var_names)
    assert result.obs["delorean_pseudotime"].corr(course.obs["true_time"]) > 0.95
    assert "left out" not in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_delorean_on_counts_with_conditions_and_branches_and_then_new_cells(timeflow, tmp_path):
    cells = tf.datasets.simulated_count_course(
        1_200, 400, n_lineages=2, n_batches=2, speeds={"WT": 1, "KO": 0.5}
    )
    cells[::6].copy().write_h5ad(tmp_path / "new.h5ad")
    cells.write_h5ad(tmp_path / "course.h5ad")
    design = [
        "--capture-key",
        "hour",
        "--batch-key",
        "batch",
        "--condition-key",
        "condition",
        "--n-lineages",
        "2",
    ]
    status, _, messages = timeflow("delorean", tmp_path / "course.h5ad", *design, "--out", tmp_path / "fit")
    assert status == 0, messages
    page = (tmp_path / "fit" / "report.html").read_text(encoding="utf-8")
    assert "Speed and lag" in page
    assert "The tree along pseudotime" in page
    assert "left out" not in page
    place = ["--reference", tmp_path / "fit", "--out", tmp_path / "new"]
    status, _, messages = timeflow("delorean", tmp_path / "new.h5ad", *place)
    assert status == 0, messages
    placed = tf.read(tmp_path / "new" / "result.h5ad").obs
    assert placed["delorean_pseudotime"].corr(placed["true_time"]) > 0.9


def test_delorean_on_fcs_files_with_a_sample_sheet(timeflow, tubes, tmp_path):
    arguments = ["--sample-sheet", tubes / "sheet.csv", "--capture-key", "hour", "--inference", "variational"]
    status, _, messages = timeflow("delorean", tubes, *arguments, "--out", tmp_path)
    assert status == 0, messages
    channel = tf.read(tmp_path / "fcs").obs["delorean_pseudotime"]
    assert (channel.min(), channel.max()) == (0, 1)
    assert channel.corr(tf.read(tmp_path / "result.h5ad").obs["delorean_pseudotime"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("text", "root"),
    [
        ("CD34 high, CD38 low", {"CD34": "high", "CD38": "low"}),
        ("CD34+,HLA-DR-", {"CD34": "high", "HLA-DR": "low"}),
        ("BV421 CD117 = HI", {"BV421 CD117": "high"}),
        ("CD34+CD38-", {"CD34": "high", "CD38": "low"}),
        ("CD34hi CD38lo", {"CD34": "high", "CD38": "low"}),
        ("CD34hiCD38low", {"CD34": "high", "CD38": "low"}),
        ("CD34+/CD38- HLA-DR high", {"CD34": "high", "CD38": "low", "HLA-DR": "high"}),
        ("CD38-HLA-DR-CD34+", {"CD34": "high", "CD38": "low", "HLA-DR": "low"}),
        ("148-CD34+", {"148-CD34": "high"}),
        ("CD16+56 low", {"CD16+56": "low"}),
        ("gate = CD34+", {"gate": "CD34+"}),
        ("gate=low", {"gate": "low"}),
        ("n=1, b:0", "n=1, b:0"),
        ("c:0, c:1", ["c:0", "c:1"]),
    ],
)
def test_forms_of_the_root(text, root):
    panel = pd.DataFrame(index=["148-CD34", "CD38", "HLA-DR", "CD16+56"])
    adata = anndata.AnnData(obs=pd.DataFrame({"gate": "low"}, index=["n=1, b:0", "c:0", "c:1"]), var=panel)
    conditions = {name: wanted for _, name, wanted in tf.io.read_conditions(text, adata)}
    if isinstance(root, dict):
        assert (named_cells(adata, text), conditions) == (text, root)
    else:
        assert named_cells(adata, text) == root


def test_a_matrix_and_no_compensation_exclude_each_other(timeflow, capsys):
    with pytest.raises(SystemExit, match="2"):
        timeflow("inspect", "a.fcs", "--spillover", "a.csv", "--no-compensation")
    assert "not allowed with" in capsys.readouterr().err


def test_a_control_of_zero_is_found_in_a_sheet(timeflow, tmp_path):
    course, rows = tf.datasets.simulated_time_course(160, 12), ["file,dose,hour"]
    for (hour, dose), cells in course.to_df().groupby([course.obs["hour"], np.arange(160) % 2 * 0.5]):
        cells.to_csv(tmp_path / f"{hour}-{dose}.csv", index=False)
        rows.append(f"{hour}-{dose}.csv,{dose:g},{hour}")
    (tmp_path / "sheet.csv").write_text("\n".join(rows))
    design = ["--sample-sheet", tmp_path / "sheet.csv", "--condition-key", "dose", "--control", "0"]
    fit = ["--capture-key", "hour", "--inference", "variational", "--out", tmp_path / "out"]
    status, _, messages = timeflow("delorean", tmp_path, *design, *fit)
    assert status == 0, messages
    speeds = tf.get.conditions(tf.read(tmp_path / "out/result.h5ad")).set_index("condition")["speed"]
    assert speeds["0.5"] != 1
    assert speeds.get("0.0", 1) == 1
