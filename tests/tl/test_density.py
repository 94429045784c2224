import anndata
import numpy as np
import pytest
import torch
from sklearn.mixture import GaussianMixture

import timeflow as tf
from timeflow.ordering.density.estimate import Density


@pytest.fixture
def adata():
    return tf.datasets.simulated_marrow(600, 8)


def test_stored_weights_give_the_same_densities_after_a_round_trip(adata, tmp_path):
    tf.tl.density(adata)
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
def test_a_gpu_gives_nearly_the_same_densities(adata):
    cpu, gpu = (
        tf.tl.density(adata, device=name, copy=True).obs["timeflow_log_density"] for name in ("cpu", "cuda")
    )
    assert cpu.corr(gpu) > 0.99
