import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from forks import fork
from simulated_rna import changes, counts, found, principal_components

import timeflow as tf
from timeflow.stats.genes import measurements

TIME = "timeflow_pseudotime"


@pytest.mark.parametrize("settings", [{}, {"depth_spread": 0.9}, {"n_batches": 3}])
def test_discoveries_are_true_although_a_few_genes_take_over_the_counts(settings):
    adata = counts(**settings)
    tf.tl.trends(adata, covariates="batch")
    table = tf.get.ranking(adata)
    true = changes(adata, found(table))
    assert true.mean() > 0.92
    assert "flat" not in set(found(table)["direction"])
    assert true.sum() > 0.6 * changes(adata, table).sum()
    size = adata.var["log2_fold_change"].abs()[found(table)["marker"]].to_numpy()
    assert np.corrcoef(found(table)["effect"], size)[0, 1] > 0.6


def test_batches_that_go_with_time_need_their_covariate():
    adata = counts(n_batches=3, changing=0, depth=5_000)
    assert len(found(tf.get.ranking(adata))) > 50
    tf.tl.trends(adata, covariates="batch")
    assert found(tf.get.ranking(adata)).empty


def test_a_time_that_was_fitted_to_noise_gives_no_discoveries():
    adata = counts(changing=0)
    adata.obs[TIME] = principal_components(adata)[:, 1]
    for cross_fit, allowed in [(False, range(10, 300)), (True, [0])]:
        tf.tl.trends(adata, lineages=False, cross_fit=cross_fit)
        assert len(found(tf.get.ranking(adata))) in allowed


@pytest.mark.parametrize("n_markers", [2, 3])
def test_a_time_that_follows_one_of_a_few_markers_of_noise_gives_no_discoveries(n_markers):
    rng, n_runs_with_any = np.random.default_rng(0), 0
    for _ in range(12):
        adata = AnnData(rng.random((300, n_markers)))
        adata.obs[TIME] = adata.X[:, 0]
        n_runs_with_any += not found(tf.get.ranking(adata)).empty
    assert n_runs_with_any <= 2


def test_a_shuffled_time_gives_no_discoveries():
    adata = counts()
    adata.obs[TIME] = np.random.default_rng(0).permutation(adata.obs[TIME])
    assert found(tf.get.ranking(adata, lineages=False)).empty


@pytest.mark.parametrize("form", ["log", "raw", "layer", "z-scores", "named layer"])
def test_counts_and_log_values_are_found_wherever_scanpy_left_them(form):
    adata, options = counts(n_cells=300), {}
    expected = tf.tl.trends(adata, lineages="A", copy=True)
    if "layer" in form:
        adata.layers["counts" if form == "layer" else "umi"] = adata.X.copy()
        options = {} if form == "layer" else {"counts": "umi"}
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    if form == "raw":
        adata.raw = adata
        adata = adata[:, :150].copy()
    if form != "log":
        adata.X = adata.X.toarray()
        sc.pp.scale(adata)
    tf.tl.trends(adata, lineages="A", **options)
    ours, theirs = (tf.get.ranking(a).set_index("marker").loc[adata.var_names] for a in (adata, expected))
    np.testing.assert_allclose(ours["p_value"], theirs["p_value"], atol=0.02)
    np.testing.assert_allclose(ours["change"], theirs["change"], atol=0.02)


def test_values_that_are_no_counts_are_tested_with_their_depth_as_a_covariate():
    adata = counts(changing=0, depth_spread=0.9)
    adata.obs[TIME] = np.log(adata.X.sum(axis=1).A1)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    tf.tl.trends(adata, lineages=False, counts=False)
    assert len(found(tf.get.ranking(adata))) < 15


def test_a_panel_is_tested_and_a_plot_does_not_pay_for_it(monkeypatch):
    adata = fork()
    tf.tl.trends(adata, ["CD34", "CD3", TIME], lineages="Mono")
    p = tf.get.ranking(adata).set_index("marker")["p_adjusted"]
    assert p["148-CD34"] < 1e-10 < 0.05 < p["CD3"]
    assert np.isnan(p[TIME])
    monkeypatch.delattr(measurements, "trend_test")
    pd.testing.assert_series_equal(tf.get.ranking(adata).set_index("marker")["p_adjusted"], p)
    assert len(tf.get.trends(adata, "CD14")) == 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": "lineage"}, "missing values"),
        ({"covariates": "cell"}, "300 labels"),
        ({"covariates": "age"}, "no 'age'"),
        ({"counts": "halves"}, "whole counts"),
        ({"use_raw": True}, "raw is empty"),
    ],
)
def test_bad_input_is_named(options, message):
    adata = counts(n_cells=300)
    adata.obs["cell"], adata.layers["halves"] = adata.obs_names, adata.X / 2
    with pytest.raises((KeyError, ValueError), match=message):
        tf.tl.trends(adata, "gene_0", **options)
    assert not adata.varm.keys() - {"true_changes"}
