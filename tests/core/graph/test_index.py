import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import timeflow as tf
from timeflow.core.graph.index import Index


@given(
    st.integers(1, 700), st.integers(1, 11), st.integers(1, 20), st.sampled_from([0, 1e4]), st.integers(0, 99)
)
def test_small_searches_are_exact(n_points, n_features, k, offset, seed):
    rng = np.random.default_rng(seed)
    points = (rng.normal(size=(n_points, n_features)) + offset).astype(np.float32)
    queries = (rng.normal(size=(33, n_features)) + offset).astype(np.float32)
    k = min(k, n_points)
    found, distances = Index(points).search(queries, k), cdist(queries, points)
    np.testing.assert_allclose(found.distances, np.sort(distances)[:, :k], rtol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(distances, found.indices, 1), found.distances, rtol=1e-5)


def test_a_partitioned_index_is_still_exact_for_few_queries():
    points = tf.datasets.simulated_marrow(8_000).X
    found = Index(points).search(points[:50], 10)
    np.testing.assert_array_equal(found.indices, np.argsort(cdist(points[:50], points))[:, :10])


@pytest.mark.parametrize("shape", ["marrow", "structureless", "flat", "other queries"])
def test_large_searches_have_a_recall_of_95_percent(shape):
    rng = np.random.default_rng(0)
    points = queries = {
        "structureless": rng.normal(size=(25_000, 40)).astype(np.float32),
        "flat": rng.random((25_000, 2), dtype=np.float32),
    }.get(shape, tf.datasets.simulated_marrow(25_000).X)
    if shape == "other queries":
        queries = tf.datasets.simulated_marrow(25_000, patient=1, rng=1).X
    found = Index(points).search(queries, 16).indices[-400:]
    truth = np.argsort(cdist(queries[-400:], points))[:, 1:16]
    assert np.mean([np.isin(true, ours).mean() for true, ours in zip(truth, found, strict=True)]) >= 0.95
