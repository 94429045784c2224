"""Every tool reads a matrix alike, whatever its form."""

import logging

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse

import timeflow as tf
from timeflow.data.values import Values

TIME = "timeflow_pseudotime"
TRUE = {"pseudotime_key": "true_time", "lineages": False}


def logged(adata):
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return adata


def agreement(adata):
    return adata.obs[TIME].corr(adata.obs["true_time"], method="spearman")


def with_samples(adata, n_samples=8):
    number = np.arange(adata.n_obs) % n_samples
    adata.obs["sample"] = pd.Categorical([f"S{n}" for n in number])
    adata.obs["group"] = pd.Categorical(np.where(number < n_samples // 2, "well", "ill"))
    return (adata.obs["group"] == "ill").to_numpy()


def effect(adata, marker):
    tf.tl.compare(adata, "sample", "group", control="well", markers=[marker], **TRUE)
    curves = adata.uns["timeflow_compare"]["curves"]
    return curves.loc[curves["measure"] == "marker", "effect"].mean()


def gap_of_trends(adata, marker):
    tf.tl.trends(adata, [marker], groupby="group", **TRUE)
    ill, well = (adata.varm[f"timeflow_trends_{group}"].loc[marker] for group in ("ill", "well"))
    return (ill - well).mean()


@pytest.mark.parametrize("form", ["whole", "fractional", "normalised"])
def test_counts_are_logged_before_they_are_ordered(form, caplog):
    adata = tf.datasets.simulated_counts(500, 300)
    expected = tf.tl.pseudotime(logged(adata.copy()), adata.uns["root"], copy=True)
    adata.X = sparse.csr_matrix(adata.X, dtype=np.float32)
    if form == "fractional":
        adata.X.data *= np.random.default_rng(0).uniform(0.9, 1, adata.X.nnz).astype(np.float32)
    elif form == "normalised":
        sc.pp.normalize_total(adata)
    before = adata.X.copy()
    with caplog.at_level(logging.INFO, "timeflow"):
        tf.tl.pseudotime(adata, adata.uns["root"])
    assert adata.obs[TIME].corr(expected.obs[TIME]) > 0.99
    assert caplog.text.count("X is read as") == 1
    assert "normalised by depth and logged" in caplog.text
    assert (before != adata.X).nnz == 0


@pytest.mark.parametrize("values", ["log1p", "log2", "cycle thresholds", "z-scores"])
def test_logs_are_not_logged_again(values):
    adata = logged(tf.datasets.simulated_counts(200, 300))
    x = adata.X.toarray()
    adata.X = {"log1p": x, "log2": 2 * x, "cycle thresholds": 40 - 3 * x, "z-scores": x - x.mean(0)}[values]
    np.testing.assert_array_equal(Values.stored(adata).logs(), adata.X)


@pytest.mark.parametrize("depth", [1_000, 4_000])
def test_few_genes_are_counts_to_every_tool(depth):
    course = tf.datasets.simulated_count_course(600, 96, depth=depth)
    tf.tl.delorean(course, "hour", inference="variational", n_lineages=1)
    tf.tl.trends(course, pseudotime_key="delorean_pseudotime")
    tf.tl.pseudotime(course, course.obs["true_time"].idxmin())
    assert (tf.get.ranking(course)["p_adjusted"] < 0.05).sum() >= 5
    assert course.varm["timeflow_trends"].max().max() < np.log1p(course.X.max())


def test_ion_counts_are_no_genes():
    names = [f"CD{n}" for n in range(1, 31)]
    counts = np.random.default_rng(0).poisson(np.geomspace(0.2, 50, 30), (200, 30)).astype(np.float32)
    with pytest.raises(ValueError, match=r"tf\.pp\.transform"):
        tf.tl.pseudotime(anndata.AnnData(counts, var=pd.DataFrame(index=names)), 0)


@pytest.mark.filterwarnings("ignore")
def test_genes_are_ordered_in_the_space_of_the_users_graph():
    adata = logged(tf.datasets.simulated_counts(400, 200))
    sc.pp.pca(adata, n_comps=10)
    adata.obsm["X_corrected"] = adata.obsm["X_pca"][:, :6].copy()
    adata.obsm["X_pca"][::2, 0] += 100  # A batch.
    sc.pp.neighbors(adata, use_rep="X_corrected", transformer="sklearn", method="gauss")
    tf.tl.pseudotime(adata, adata.uns["root"], use_rep="X")
    tf.tl.pseudotime(adata, adata.uns["root"])  # The call before it does not stick.
    assert adata.uns["timeflow"]["params"]["use_rep"] == "X_corrected"
    assert agreement(adata) > 0.9
    del adata.obsm["X_corrected"]
    tf.tl.pseudotime(adata, adata.uns["root"])
    assert adata.uns["timeflow"]["params"]["use_rep"] == "X_pca"


def test_a_panel_keeps_its_markers_beside_a_graph():
    adata = tf.datasets.simulated_marrow(400)
    adata.obsm["X_pca"] = adata.X[:, :3].copy()
    adata.uns["neighbors"] = {"params": {"use_rep": "X_pca"}}
    tf.tl.pseudotime(adata, adata.uns["root"])
    assert list(adata.uns["timeflow"]["features"]) == list(adata.var_names)


@pytest.mark.parametrize("scaled", ["never", "after", "before"])
def test_aligning_genes_by_sample_erases_no_difference(scaled):
    adata = logged(tf.datasets.simulated_counts(1_600, 150))
    del adata.layers["counts"]
    adata.X, ill = adata.X.toarray(), with_samples(adata)
    gene = adata.var_names[adata.X.mean(axis=0).argmax()]
    adata.X[ill, adata.var_names.get_loc(gene)] += 0.2
    expected = effect(adata.copy(), gene)
    if scaled == "before":
        sc.pp.scale(adata)
    tf.pp.align_genes(adata, "sample")
    if scaled == "after":
        sc.pp.scale(adata)
    assert expected == pytest.approx(0.2, abs=0.06)
    assert effect(adata, gene) == pytest.approx(expected, abs=1e-3)
    assert gap_of_trends(adata, gene) == pytest.approx(expected, abs=0.03)


def test_trends_of_groups_show_what_compare_finds():
    adata = tf.datasets.simulated_marrow(3_200, n_lineages=1)
    adata.X[with_samples(adata), 0] += 0.2
    tf.pp.align(adata, "sample")
    assert effect(adata, "CD34") == pytest.approx(0.2, abs=0.02)
    assert gap_of_trends(adata, "CD34") == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("steps", [(tf.pp.align, tf.pp.align_genes), (tf.pp.align_genes, tf.pp.align)])
def test_cells_are_aligned_in_one_way_only(steps):
    adata = tf.datasets.simulated_marrow(600, 6)
    with_samples(adata, 2)
    steps[0](adata, "sample")
    with pytest.raises(ValueError, match="aligned already"):
        steps[1](adata, "sample")


def test_aligned_batches_are_a_covariate_by_themselves():
    adata = logged(tf.datasets.simulated_counts(900, 300, n_batches=3))
    tf.pp.align_genes(adata, "batch")
    named = tf.get.ranking(tf.tl.trends(adata, covariates="batch", copy=True, **TRUE))
    tf.tl.trends(adata, **TRUE)
    pd.testing.assert_frame_equal(tf.get.ranking(adata), named)
    found = named.loc[named["p_adjusted"] <= 0.05, "marker"]
    assert len(found) > 20
    assert (adata.var.loc[found, "kind"] == "flat").mean() < 0.15


@pytest.mark.parametrize("tool", ["trends", "drivers"])
@pytest.mark.parametrize("form", ["aligned", "aligned and scaled", "fractional", "fractional logs"])
def test_discoveries_stay_true_without_a_layer_of_counts(form, tool):
    adata = tf.datasets.simulated_counts(1_500, 400, n_batches=3 if "aligned" in form else 1)
    adata.X = sparse.csr_matrix(adata.X, dtype=np.float32)
    if "fractional" in form:
        adata.X.data *= np.random.default_rng(0).uniform(0.8, 1.2, adata.X.nnz).astype(np.float32)
    if form != "fractional":
        del logged(adata).layers["counts"]
    if "aligned" in form:
        tf.pp.align_genes(adata, "batch")
    if "scaled" in form:
        sc.pp.scale(adata)
    getattr(tf.tl, tool)(adata, pseudotime_key="true_time", fate_key="true_branch_masks")
    found = adata.uns[f"timeflow_{tool}"]["ranking"].query("p_adjusted <= 0.05")["marker"]
    assert len(found) > 50
    assert (adata.var.loc[found, "kind"] == "flat").mean() < 0.08


def test_compare_reads_the_genes_that_trends_reads():
    adata = logged(tf.datasets.simulated_counts(1_600, 200))
    adata.X, ill = adata.X.toarray(), with_samples(adata)
    adata.X[ill] *= 1.3
    gene, shown = adata.var_names[adata.X.mean(axis=0).argmax()], adata.copy()
    shown.raw = adata
    shown = shown[:, shown.var_names != gene].copy()
    sc.pp.scale(shown)
    assert effect(shown, gene) == pytest.approx(effect(adata, gene), abs=1e-5)
    tf.tl.compare(shown, "sample", "group", control="well", **TRUE)
    findings = shown.uns["timeflow_compare"]["findings"]
    assert len(findings)
    assert not findings["staining"].any()


def test_genes_that_take_over_make_no_others_fall():
    rng = np.random.default_rng(1)
    time, levels = rng.random(1_200), rng.lognormal(0.5, 1, 300)
    means = np.tile(levels, (len(time), 1))
    means[:, :2] = np.outer(time**2, [0.8, 0.6]) * levels.sum() + 0.1
    adata = anndata.AnnData(rng.poisson(means).astype(np.float32))
    adata.obs["true_time"] = time
    tf.tl.trends(logged(adata), **TRUE)
    ranking = tf.get.ranking(adata).set_index("marker").loc[adata.var_names]
    assert list(ranking["direction"][:2]) == ["up", "up"]
    assert (ranking["direction"][2:] == "flat").mean() > 0.9
    refitted = tf.get.trends(adata[1:], "5")  # Other cells get their curves on the same scale.
    np.testing.assert_allclose(refitted["mean"], tf.get.trends(adata, "5")["mean"], atol=0.02)
