"""Faults that users have reported of other tools, followed through several of ours.

Those that concern one function are tested with it.
"""

import tracemalloc

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import timeflow as tf
from timeflow.trajectory import splines as fit

TIME, FATES = "timeflow_pseudotime", "timeflow_fate_probabilities"


def analysed(adata):
    tf.tl.pseudotime(adata, root=adata.uns["root"])
    tf.tl.lineages(adata)
    tf.tl.trends(adata)
    return adata


def marrow():
    return tf.datasets.simulated_marrow(1_500, 10, n_lineages=2, shares=[1, 1])


@pytest.fixture(scope="module")
def ordered():
    return analysed(marrow())


@pytest.fixture(scope="module")
def reference(ordered):
    return tf.Reference.from_adata(ordered)


def test_the_same_seed_gives_identical_results(ordered):
    again = analysed(marrow())
    pd.testing.assert_frame_equal(again.obs, ordered.obs, check_exact=True)
    pd.testing.assert_frame_equal(again.obsm[FATES], ordered.obsm[FATES], check_exact=True)
    for key, curves in ordered.varm.items():
        np.testing.assert_array_equal(again.varm[key], curves)


def test_unreachable_cells_break_no_later_step():
    adata = marrow()
    island = (adata.obs["stage"] == "Erythroid mature").to_numpy()
    adata.X[island, -1] += 3
    analysed(adata)
    assert adata.obs["timeflow_bridged"][island].all()
    np.testing.assert_allclose(adata.obsm[FATES].sum(axis=1), 1, atol=1e-5)
    for plot in (tf.pl.trends, tf.pl.heatmap, tf.pl.lineages, tf.pl.distribution):
        for panel in np.ravel(plot(adata, show=False)):
            assert panel.has_data()
            assert np.isfinite(panel.dataLim.get_points()).all()


@pytest.mark.parametrize("plot", [tf.pl.trends, tf.pl.heatmap])
def test_an_empty_branch_is_named_and_not_drawn_blank(ordered, plot):
    masks = ordered.obsm["timeflow_branch_masks"]
    name = masks.columns[0]
    with pytest.raises(ValueError, match="no cells") as error:
        plot(ordered[~masks[name]].copy(), ["CD34"], lineages=name, show=False)
    assert name in str(error.value)
    assert not plt.get_fignums()


def test_a_shorter_sample_keeps_its_shorter_time(ordered, reference):
    early = marrow()[ordered.obs["true_time"] < 0.5].copy()
    assert tf.tl.project(early, reference, copy=True).obs[TIME].max() < 0.75
    alone = analysed(early).obs
    assert alone[TIME].max() == 1
    assert alone["timeflow_path_length"].max() < 0.75 * ordered.obs["timeflow_path_length"].max()


@pytest.mark.usefixtures("ordered")  # Compiling takes memory too.
def test_memory_is_linear_in_cells():
    def peak(n_cells):
        adata = tf.datasets.simulated_marrow(n_cells, 10)
        tracemalloc.start()
        try:
            tf.tl.pseudotime(adata, root=adata.uns["root"], density_key="true_time")
            tf.tl.lineages(adata)
            tf.tl.trends(adata)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = peak(21_000), peak(63_000)
    assert many < 3.5 * few
    assert many < 5_000 * 63_000


def test_genes_are_solved_together_and_as_if_alone(monkeypatch):
    time = np.linspace(0, 1, 300)
    values = sparse.random(300, 26_000, 0.02, format="csr", dtype=np.float32, random_state=0)
    adata = ad.AnnData(values, obs={TIME: time})
    calls, basis = [], fit.BSpline.construct_fast
    monkeypatch.setattr(fit.BSpline, "construct_fast", lambda *a, **k: calls.append(1) or basis(*a, **k))
    alone = tf.tl.trends(adata[:, -1:], copy=True)
    tf.tl.trends(adata)
    assert 0 < len(calls) < adata.n_vars / 100
    np.testing.assert_allclose(adata.varm["timeflow_trends"][-1:], alone.varm["timeflow_trends"], atol=1e-5)


@settings(max_examples=6)
@given(
    seed=st.integers(0, 100),
    dtype=st.sampled_from([np.float32, np.float64]),
    container=st.sampled_from([np.asarray, np.asfortranarray, sparse.csr_matrix, sparse.csc_matrix]),
)
def test_layout_changes_no_projection_or_comparison(reference, seed, dtype, container):
    def results(adata):
        tf.tl.project(adata, reference)
        tf.tl.compare(adata, "sample", "case")
        tests = adata.uns["timeflow_compare"]["tests"].astype({"marker": str})
        return adata.obs[TIME].sort_index(), tests.sort_values(["lineage", "measure", "marker"])["p_value"]

    rng = np.random.default_rng(seed)
    adata = tf.datasets.simulated_marrow(3_000, 10, n_lineages=2, rng=seed + 1)
    adata.obs["sample"] = np.arange(3_000) % 6
    adata.obs["case"] = adata.obs["sample"] < 3
    other = adata[rng.permutation(3_000)][:, rng.permutation(10)].copy()
    other.X = container(other.X.astype(dtype))
    (time, p_values), (other_time, other_p_values) = results(adata), results(other)
    np.testing.assert_allclose(other_time, time, atol=1e-5)
    np.testing.assert_allclose(other_p_values, p_values, atol=0.03)
