import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import timeflow as tf
from timeflow.graph.index import Index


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


def test_a_wild_point_has_neighbours_too():
    points = np.random.default_rng(0).random((50, 3), dtype=np.float32)
    points[7] = 1e30
    found = Index(points).link(4)
    assert found.indices.max() < 50
    assert np.isfinite(found.distances).all()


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


@pytest.mark.parametrize("shape", ["marrow", "structureless", "flat", "uneven", "ties"])
def test_links_have_a_recall_of_95_percent_and_no_repeats(shape):
    rng = np.random.default_rng(0)
    points = {
        "marrow": lambda: tf.datasets.simulated_marrow(25_000).X,
        "structureless": lambda: rng.normal(size=(25_000, 40)),
        "flat": lambda: rng.random((25_000, 2)),
        "uneven": lambda: rng.normal(size=(25_000, 8)) * 10.0 ** rng.integers(-2, 2, (25_000, 1)),
        "ties": lambda: rng.permutation(np.unique(rng.poisson(1.0, (30_000, 12)), axis=0)),
    }[shape]()
    index = Index(points.astype(np.float32))
    found, rows = index.link(15), rng.choice(len(points), 400)
    distances = cdist(index.points[rows], index.points)
    measured = np.take_along_axis(distances, found.indices[rows], 1)
    np.testing.assert_allclose(found.distances[rows], measured, rtol=1e-5)
    assert np.mean(measured <= np.sort(distances)[:, [15]]) >= 0.95
    with_self = np.column_stack([np.arange(len(points)), found.indices])
    assert np.diff(np.sort(with_self)).min() > 0


def test_links_do_not_depend_on_the_threads(monkeypatch):
    index = Index(np.random.default_rng(0).poisson(2.0, (22_000, 10)).astype(np.float32))
    found = []
    for n_threads in (1, 5):
        monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", n_threads)
        found.append(index.link(8).indices)
    np.testing.assert_array_equal(*found)
