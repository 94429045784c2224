import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from timeflow.graph.graph import EdgeCost
from timeflow.ordering.paths.refinement import unit_scale
from timeflow.ordering.paths.tree import shortest_paths


@given(st.integers(2, 150), st.integers(1, 3), st.booleans(), st.integers(0, 99))
def test_paths_cost_what_scipys_do(n_points, n_roots, with_zeros, seed):
    rng = np.random.default_rng(seed)
    ring = np.roll(np.eye(n_points, dtype=bool), 1, axis=1)
    graph = sparse.csr_array((ring | (rng.random((n_points, n_points)) < 0.05)).astype(float))
    graph.data = rng.integers(0, 3, graph.nnz).astype(float) if with_zeros else rng.random(graph.nnz)
    roots = rng.choice(n_points, n_roots)
    tree = shortest_paths(graph.indptr, graph.indices, graph.data, roots)
    costs = tree.accumulate(graph.toarray()[tree.parents, np.arange(n_points)])
    np.testing.assert_allclose(costs, dijkstra(graph, indices=roots, min_only=True))


@given(st.integers(1, 2), st.integers(0, 99))
def test_priced_paths_are_the_cheapest_by_the_formula(power, seed):
    rng = np.random.default_rng(seed)
    lengths, level, node_weight = rng.random((40, 40)), *rng.random((2, 40))
    costs = ((lengths + abs(level - level[:, None])) * np.outer(node_weight, node_weight)) ** power
    graph, edge_cost = sparse.csr_array(lengths), EdgeCost(level, node_weight, power)
    tree = shortest_paths(graph.indptr, graph.indices, graph.data, np.array([0]), edge_cost)
    found = tree.accumulate(costs[tree.parents, np.arange(40)])
    np.testing.assert_allclose(found, dijkstra(sparse.csr_array(costs), indices=0), rtol=1e-5)
    np.testing.assert_allclose(
        edge_cost.costs(graph.indptr, graph.indices, graph.data), costs.ravel(), atol=1e-5
    )


def test_times_are_proportional_to_lengths_without_outliers():
    length = np.random.default_rng(0).beta(2, 2, 5_000)
    np.testing.assert_allclose(unit_scale(length)[0], length / length.max())


def test_a_long_continuous_tail_is_not_squeezed():
    length = np.r_[np.linspace(0, 0.2, 9_700), np.linspace(0.2, 1, 300)]
    np.testing.assert_allclose(unit_scale(length)[0], length)


@given(st.integers(1, 40), st.floats(2, 1e4))
def test_far_cells_keep_their_order_and_leave_the_range_to_the_rest(n_far, distance):
    time = unit_scale(np.r_[np.linspace(0, 1, 1_000), distance + np.arange(n_far)])[0]
    assert time[999] > 0.95
    assert time[-1] == 1
    assert (np.diff(time) > 0).all()
