"""Comparisons of real cells: human marrow that is dealt to samples, and mice with West Nile virus."""

import anndata
import numpy as np
import pytest
from cohorts import TIME

import timeflow as tf
from timeflow.stats.cohorts.inference import compare_measures
from timeflow.stats.cohorts.least_squares import DesignMatrix, Layout
from timeflow.trajectory.summary import summarise

CD80, SCA1, LY6C = RESPONSE = ["PECy7.CD80", "BV711.SCA.1", "BV605.Ly6C"]


@pytest.mark.parametrize("sizes", [[1_000] * 3 + [10_000] * 9, [400] * 6 + [15_000] * 6])
def test_dealt_cells_do_not_differ_whatever_the_sizes_of_the_samples(data_dir, sizes):
    marrow, rng = anndata.read_h5ad(data_dir / "ordering" / "marrow.h5ad"), np.random.default_rng(0)
    time = marrow.obs.filter(like="palantir").iloc[:, 0].to_numpy()
    lineages = {
        name: marrow.obs["stage"].isin(own).to_numpy() for name, own in marrow.uns["lineages"].items()
    }
    samples, design = np.repeat(np.arange(12), sizes), DesignMatrix.of(np.array(sizes) < max(sizes), [], [])

    def finds_anything():
        rows = np.resize(rng.permutation(marrow.n_obs), len(samples))
        weights = {name: cells[rows] for name, cells in lineages.items()}
        summary = summarise(time[rows], samples, weights, marrow.X[rows, :4], list("abcd"), [0, 1], 12)
        results = compare_measures(summary, Layout.of_samples(design), 0.05, 1, rng).values()
        return any((result.difference.p_adjusted <= 0.05).any() for result in results)

    assert sum(finds_anything() for _ in range(25)) <= 3


@pytest.fixture(scope="module")
def mice(data_dir):
    adata = tf.read(data_dir / "cohort")[::3].copy()
    adata.obs["group"] = np.where(adata.obs["sample"].str.contains("Mock"), "mock", "infected")
    adata.obs["batch"] = adata.obs["sample"].cat.codes % 2
    return adata


@pytest.fixture(scope="module")
def mock(mice):
    adata = tf.pp.scale(mice[mice.obs["group"] == "mock"], copy=True)
    tf.tl.pseudotime(adata, {"CD117": "high"}, weights="euclidean")
    return tf.Reference.from_adata(adata)


def compared(adata, reference, condition="group", covariates=None, **options):
    adata = tf.tl.project(adata, reference, copy=True, **options)
    tf.tl.compare(adata, "sample", condition, covariates=covariates)
    return adata


def shifted(adata, cells):
    adata = adata.copy()
    adata.X[np.ix_(cells, adata.var_names.get_indexer(RESPONSE))] += 30
    return adata


def curve(adata, marker):
    curves = tf.get.compare(adata, "curves")
    return curves[(curves["marker"] == marker) & (curves["measure"] != "share")].set_index("time")["effect"]


def test_the_response_keeps_its_cells_and_its_size(mice, mock):
    default, plain = compared(mice, mock), compared(mice, mock, align=False, max_novelty=np.inf)
    values = default.to_df("timeflow_markers")
    activated = default.obs[
        (values["PE.CD115"] > 0.55) & (values[CD80] > 0.55) & (default.obs["group"] == "infected")
    ]
    assert activated["timeflow_novel"].mean() > 0.15
    assert activated[TIME].notna().mean() > 0.95
    assert (curve(default, "") - curve(compared(mice, mock, max_novelty=np.inf), "")).abs().max() < 0.1
    for marker in (CD80, SCA1):
        assert tf.get.compare(default, "effects").query("marker == @marker")["direction"].tolist() == ["up"]
        assert curve(default, marker).mean() > 0.9 * curve(plain, marker).mean()


def test_a_balanced_batch_costs_no_finding_as_a_covariate(mice, mock):
    def points(adata):
        return len(tf.get.compare(adata, "curves").query("marker in @RESPONSE and p_adjusted <= 0.05"))

    batches = shifted(mice, mice.obs["batch"] == 1)
    adjusted = points(compared(batches, mock, covariates="batch"))
    assert adjusted > 0.9 * points(compared(mice, mock, covariates="batch"))
    assert adjusted > 1.5 * points(compared(batches, mock))


def test_a_shift_between_healthy_mice_is_marked_or_taken_out(mice, mock):
    healthy = mice[mice.obs["group"] == "mock"].copy()
    # Each mouse is split in two, so that the groups are alike but for the shift.
    healthy.obs["part"] = np.arange(healthy.n_obs) % 2
    healthy.obs["sample"] = healthy.obs["sample"].astype(str) + healthy.obs["part"].astype(str)
    findings = tf.get.compare(compared(shifted(healthy, healthy.obs["part"] == 1), mock, "part"))
    assert len(findings)
    assert set(findings["marker"]) <= set(RESPONSE)
    assert findings["staining"].all()

    healthy.obs["run"] = (healthy.obs["part"] == 1) ^ healthy.obs["sample"].str.contains("Mock 1")
    assert tf.get.compare(compared(shifted(healthy, healthy.obs["run"]), mock, "part", "run")).empty


def test_progenitors_with_fifteen_times_the_cd34_are_flagged_and_keep_their_time(data_dir):
    markers = [
        "CD45",
        "CD45RA",
        "CD19",
        "CD11b",
        "CD4",
        "CD8",
        "CD34",
        "CD20",
        "CD33",
        "CD123",
        "CD38",
        "CD90",
        "110_114-CD3",
    ]
    raw = tf.read(data_dir / "marrow_fcs", markers=markers)
    known, new = raw[::12].copy(), raw[1::12].copy()
    for adata in (known, new):
        adata.obs["sample"] = "marrow"
    tf.pp.transform(known)
    tf.pp.scale(known)
    tf.tl.pseudotime(known, {"CD34": "high", "CD38": "low"}, weights="euclidean")
    reference, cd34 = tf.Reference.from_adata(known), new.var_names.str.contains("CD34").argmax()
    progenitors = new.X[:, cd34] > np.quantile(new.X[:, cd34], 0.98)
    before = tf.tl.project(new, reference, copy=True).obs[progenitors]
    new.X[progenitors, cd34] *= 15
    after = tf.tl.project(new, reference, copy=True).obs[progenitors]
    assert after["timeflow_novel"].mean() > 0.95
    assert after[TIME].notna().mean() > 0.95
    assert (after[TIME] - before[TIME]).abs().median() < 0.05
