import numpy as np
import pytest
from anndata import AnnData
from hypothesis import given, settings
from hypothesis import strategies as st

import timeflow as tf


def scaled(values):
    adata = AnnData(np.asarray(values, np.float32))
    tf.pp.transform(adata, scale="transformed")
    tf.pp.scale(adata)
    return adata


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(20, 60), st.floats(1, 8))
def test_a_rare_bright_population_is_not_clipped(seed, n_bright, level):
    values = np.random.default_rng(seed).normal(0, 0.1, (40_000, 1))
    values[:n_bright] += level
    bright = scaled(values).X[:n_bright, 0]
    assert np.corrcoef(bright, values[:n_bright, 0])[0, 1] > 0.999


@pytest.mark.parametrize("artefacts", [[3.0] * 50, 1e3 + np.arange(50), np.arange(2, 12)])
def test_saturated_wild_and_scattered_events_are_no_population(artefacts):
    values = np.random.default_rng(0).random(40_000)
    assert np.array_equal(scaled(np.r_[values, artefacts][:, None]).X[:40_000], scaled(values[:, None]).X)


def test_new_cells_beyond_the_range_stay_beyond_it():
    values = np.random.default_rng(0).random((2_000, 1))
    reference = scaled(np.r_[values, [[9]]])
    assert reference.X.max() == 1
    new = AnnData(np.float32([[0.5], [3], [-1]]))
    tf.pp.transform(new, scale="transformed")
    np.testing.assert_allclose(tf.pp.replay(new, reference).X[:, 0], [0.5, 3, -1], atol=0.01)
