"""An ungated study in two batches, from its files to a report."""

import html
import re

import flowio
import numpy as np
import pandas as pd
import pytest
from fcs_files import write_fcs

import timeflow as tf
from timeflow.cli import main

TIME = "timeflow_pseudotime"
N_CELLS, N_DEAD = 1_500, 200


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Simulated files that end in dead cells. The second batch is twice as bright."""
    folder, truth = tmp_path_factory.mktemp("study"), []
    for batch in range(2):
        cells = tf.datasets.simulated_marrow(N_CELLS + N_DEAD, 8, n_lineages=2, shares=[1, 1], rng=batch)
        rng, dead = np.random.default_rng(batch), np.arange(cells.n_obs) >= N_CELLS
        scatter, dye = rng.lognormal(11, 0.15, len(dead)), rng.lognormal(np.where(dead, 10.5, 4.5), 0.3)
        events = np.column_stack([scatter, dye, (1 + batch) * 150 * np.sinh(6 * cells.X)])
        panel = {"FSC-A": "", "APC-A": "Live/Dead"} | {
            f"B{500 + 20 * n}-A": m for n, m in enumerate(cells.var_names)
        }
        write_fcs(folder / f"day{batch}.fcs", events, panel)
        truth.append(cells.obs.set_axis([f"day{batch}:{row}" for row in range(cells.n_obs)]))
    (folder / "sheet.csv").write_text("file,day\nday0,1\nday1,2\n")
    return folder, pd.concat(truth)


@pytest.fixture(scope="module")
def out(study, tmp_path_factory):
    out, (folder, _) = tmp_path_factory.mktemp("out"), study
    options = ["--sample-sheet", folder / "sheet.csv", "--batch-key", "day", "--keep", "FSC-A > 45000"]
    options += ["--terminals", "Neutrophil: CD16 high", "Red: CD235a high", "--rename", "Red: Erythroid"]
    options += ["--keep", "CD45 > -1000000"]  # A second condition must not replace the first.
    options += ["--plot-markers", "CD71", "--root", "CD34 high, CD38 low", "--out", out]
    assert main(["run", str(folder), *map(str, options)]) == 0
    return out


def test_the_cells_are_cleaned_gated_aligned_and_named(study, out):
    obs, truth = tf.read(out / "result.h5ad").obs, study[1]
    truth = truth.loc[obs.index]
    assert obs.index.str.split(":").str[1].astype(int).max() < N_CELLS
    assert obs["FSC-A"].min() > 45_000
    assert obs[TIME].corr(truth["true_time"], method="spearman") > 0.9
    for lineage in ("Neutrophil", "Erythroid"):
        assert (obs["timeflow_lineage"][truth["stage"] == f"{lineage} mature"] == lineage).mean() > 0.95


def test_removed_events_keep_their_place_in_the_fcs_copy(out):
    copy, obs = flowio.FlowData(out / "fcs" / "day1.fcs"), tf.read(out / "result.h5ad").obs
    expected = obs[TIME].reindex([f"day1:{row}" for row in range(N_CELLS + N_DEAD)], fill_value=1.2)
    np.testing.assert_allclose(copy.as_array()[:, copy.pnn_labels.index(TIME)], expected, atol=1e-6)


def test_the_report_opens_with_the_result_and_ends_with_the_training(out):
    page = (out / "report.html").read_text(encoding="utf-8")
    headings = re.findall("<h2>(.*)</h2>", page)
    assert headings[:3] == ["Result", "What to doubt", "Root"]
    assert headings[-7:-3] == ["Cleaning", "Gates", "Batches", "Paths and density"]
    assert "The cells form 2 lineages" in page
    assert "left out" not in page


def test_cleaning_can_be_left_out(timeflow, study):
    for options, n_cells in {(): 2 * N_CELLS, ("--no-cleaning",): 2 * (N_CELLS + N_DEAD)}.items():
        status, printed, _ = timeflow("inspect", study[0], *options)
        assert status == 0
        assert int(printed.split()[0].replace(",", "")) == pytest.approx(n_cells, abs=30)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--protect", "day"], "need --batch-key"), (["--plot-markers", "CD99"], "no marker 'CD99'")],
)
def test_mistakes_are_named_before_the_ordering(timeflow, study, tmp_path, options, message):
    status, _, messages = timeflow("run", study[0], "--root", "CD34 high", *options, "--out", tmp_path)
    assert status == 1
    assert message in messages
    assert "Ordering" not in messages


def test_a_run_on_its_own_fcs_copies_keeps_no_earlier_fates(timeflow, out, tmp_path):
    options = ["--root", "CD34 high", "--terminals", "Only: CD16 high", "--no-checks", "--out", tmp_path]
    assert timeflow("run", out / "fcs" / "day0.fcs", *options)[0] == 0
    channels = flowio.FlowData(tmp_path / "fcs" / "day0.fcs").pnn_labels
    assert channels[-3:] == [TIME, "timeflow_lineage", "timeflow_fate_1 Only"]
    assert "Erythroid" not in "".join([*channels, *pd.read_csv(tmp_path / "cells.csv")])


def test_cells_outside_the_named_lineages_get_the_number_zero(timeflow, tmp_path):
    cells = tf.datasets.simulated_marrow(1_500, 8, n_lineages=2, shares=[1, 1])
    panel = {f"B{500 + 20 * n}-A": marker for n, marker in enumerate(cells.var_names)}
    write_fcs(tmp_path / "a.fcs", 150 * np.sinh(6 * cells.X), panel)
    options = ["--root", "CD34 high, CD38 low", "--terminals", "Only: CD16 high", "--out", tmp_path / "out"]
    status, _, messages = timeflow("run", tmp_path / "a.fcs", *options)
    assert status == 0, messages
    none = tf.read(tmp_path / "out/result.h5ad").obs["timeflow_lineage"].isna().to_numpy()
    assert none.any()
    assert not tf.read(tmp_path / "out/fcs/a.fcs", markers=["timeflow_lineage"]).X[none].any()


def test_each_doubt_is_shown_once_and_under_the_new_name(timeflow, tmp_path):
    cells = tf.datasets.simulated_marrow(1_500, 8, n_lineages=2, shares=[1, 1])
    cells.obs["sample"] = np.where(cells.obs["stage"].str.startswith("Erythroid"), "sorted", "whole")
    cells.write_h5ad(tmp_path / "in.h5ad")
    options = ["--terminals", "White: CD16 high", "Red: CD235a high", "--rename", "Red: Blood", "--no-checks"]
    root = ["--root", cells.uns["root"]]
    status, _, messages = timeflow("run", tmp_path / "in.h5ad", *root, *options, "--out", tmp_path)
    assert status == 0, messages
    doubts = tf.get.doubts(tf.read(tmp_path / "result.h5ad"))["message"].unique().tolist()
    assert any("'Blood' comes almost wholly from one sample" in doubt for doubt in doubts)
    page = html.unescape((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert re.findall('class="warning">(.*)</p>', page) == doubts
