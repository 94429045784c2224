import subprocess
import sys

import anndata
import numba
import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.mixture import GaussianMixture

import timeflow as tf
from timeflow.ordering.density.estimate import Density


@pytest.fixture
def adata():
    return tf.datasets.simulated_marrow(600, 8)


@pytest.mark.parametrize("model", ["realnvp", "maf", "nsf", "paper"])
def test_stored_weights_give_the_same_densities_after_a_round_trip(adata, tmp_path, model):
    tf.tl.density(adata, model=model, steps=3)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    flow = Density(**anndata.read_h5ad(tmp_path / "cells.h5ad").uns["timeflow_density"]["flow"])
    np.testing.assert_array_equal(flow.log_density(adata.X), adata.obs["timeflow_log_density"])


def test_the_seed_alone_decides_and_global_generators_are_left_alone(adata):
    state = torch.get_rng_state()
    first, again, other = (
        tf.tl.density(adata, rng=rng, copy=True).obs["timeflow_log_density"] for rng in (1, 1, 2)
    )
    assert first.equals(again)
    assert not first.equals(other)
    assert torch.equal(state, torch.get_rng_state())
    assert "timeflow_log_density" not in adata.obs


def test_the_number_of_threads_does_not_matter():
    adata, usual = tf.datasets.simulated_marrow(5_000, 8), (torch.get_num_threads(), numba.get_num_threads())
    found = []
    try:
        for n_threads in (1, 3):
            torch.set_num_threads(n_threads)
            numba.set_num_threads(min(n_threads, usual[1]))
            found.append(tf.tl.density(adata, steps=10, copy=True).obs["timeflow_log_density"])
    finally:
        torch.set_num_threads(usual[0])
        numba.set_num_threads(usual[1])
    assert found[0].equals(found[1])


def test_the_papers_flow_learns_and_is_checked_after_each_epoch(adata):
    tf.tl.density(adata, model="paper", steps=5)
    curve = tf.get.training(adata)
    assert curve["step"].tolist() == [1, 2, 3, 4, 5]
    assert curve["held_out"].iloc[-1] > curve["held_out"].iloc[0]


def test_an_ordering_and_its_density_plot_never_import_torch():
    program = (
        "import sys, timeflow as tf; adata = tf.datasets.simulated_marrow(300); tf.tl.pseudotime(adata, 0); "
        "tf.get.density(adata); tf.pl.density(adata, show=False); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_ordering_stores_the_neighbours_density():
    adata = anndata.AnnData(np.random.default_rng(0).normal(size=(3_000, 3)).astype(np.float32))
    tf.tl.pseudotime(adata, 0)
    assert adata.uns["timeflow_density"]["model"] == adata.uns["timeflow"]["density"] == "neighbors"
    assert tf.get.training(adata).empty
    estimate, truth = tf.get.density(adata)["log_density"], stats.norm.logpdf(adata.X).sum(axis=1)
    assert abs(np.median(estimate - truth)) < 0.1
    assert np.corrcoef(estimate, truth)[0, 1] > 0.9


@pytest.mark.parametrize("method", ["consensus", "paper"])
def test_an_ordering_takes_the_users_flow_also_for_a_subset(adata, method):
    tf.tl.density(adata, model="maf", steps=5)
    for cells in (adata, adata[:300]):
        ordered = tf.tl.pseudotime(cells, 0, method=method, copy=True)
        given = tf.tl.pseudotime(cells, 0, method=method, density_key="timeflow_log_density", copy=True)
        assert ordered.uns["timeflow"]["density"] == "maf"
        assert ordered.obs["timeflow_log_density"].equals(cells.obs["timeflow_log_density"])
        assert ordered.obs["timeflow_pseudotime"].equals(given.obs["timeflow_pseudotime"])


def test_a_flow_of_other_cells_and_values_gives_way_to_the_neighbours(adata, caplog):
    tf.tl.density(adata, steps=5)
    subset = adata[:300].copy()
    subset.X[:, 0] *= 2
    tf.tl.pseudotime(subset, 0)
    assert subset.uns["timeflow_density"]["model"] == "neighbors"
    assert "belongs to other cells" in caplog.text


def test_the_density_of_one_ordering_never_serves_the_next(adata):
    fresh = adata.copy()
    for method, model in [("consensus", "neighbors"), ("paper", "realnvp"), ("consensus", "neighbors")]:
        tf.tl.pseudotime(adata, 0, method=method)
        assert adata.uns["timeflow_density"]["model"] == adata.uns["timeflow"]["density"] == model
        assert adata.obs.equals(tf.tl.pseudotime(fresh, 0, method=method, copy=True).obs[adata.obs.columns])


def test_a_flow_that_version_2_trained_unasked_does_not_serve_an_ordering(adata):
    tf.tl.density(adata, model="maf", markers=["CD34", "CD38"], steps=1)
    adata.uns["timeflow_density"] |= {"version": 2, "cached_for_seed": 0}
    tf.tl.pseudotime(adata, 0)
    assert adata.uns["timeflow"]["density"] == "neighbors"
    assert list(adata.uns["timeflow"]["features"]) == list(adata.var_names)


def test_cells_that_were_ordered_without_a_flow_still_serve_as_a_reference(adata):
    expected = tf.tl.density(adata, copy=True).obs["timeflow_log_density"]
    ordered = tf.tl.pseudotime(adata, 0, copy=True)
    for reference in (tf.Reference.from_adata(ordered), ordered):
        tf.tl.density(adata, reference=reference)
        np.testing.assert_allclose(adata.obs["timeflow_log_density"], expected, atol=1e-4)
    assert ordered.uns["timeflow_density"]["model"] == "neighbors"


def test_an_estimator_is_fitted_as_a_copy(adata):
    mixture = GaussianMixture(3, random_state=0)
    tf.tl.density(adata, model=mixture)
    assert not hasattr(mixture, "means_")
    values = adata.X.astype(float)
    np.testing.assert_allclose(adata.obs["timeflow_log_density"], mixture.fit(values).score_samples(values))


def test_ready_values_are_taken_as_given(adata):
    adata.obs["mellon"] = np.arange(600.0)
    tf.tl.density(adata, density_key="mellon", key_added="other")
    np.testing.assert_array_equal(adata.obs["other_log_density"], np.arange(600))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"model": "kde"}, "realnvp"), ({"steps": 0}, "at least 1"), ({"density_key": "holes"}, "600 cells")],
)
def test_bad_settings_are_named(adata, options, message):
    adata.obs["holes"] = np.nan
    with pytest.raises(ValueError, match=message):
        tf.tl.density(adata, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", ["realnvp", "maf", "nsf", "paper"])
def test_a_gpu_gives_nearly_the_same_densities(adata, model):
    cpu, gpu = (
        tf.tl.density(adata, model=model, steps=20, device=name, copy=True).obs["timeflow_log_density"]
        for name in ("cpu", "cuda")
    )
    assert cpu.corr(gpu) > 0.99
