import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from timeflow.graph.graph import Graph, Walk
from timeflow.graph.hitting import Network
from timeflow.graph.neighbors import bridge, links_between, nearest_neighbors
from timeflow.numerics.rows import distinct_rows


def graph_of(values, k):
    values = values.astype(np.float32)
    cells = nearest_neighbors(values, distinct_rows(values), k)
    return Graph.undirected(cells.distances), cells.points


def test_a_walk_is_a_power_of_the_dense_transition_matrix():
    rng = np.random.default_rng(0)
    graph, points = graph_of(rng.random((200, 3)), 4)
    chances = graph.matrix().toarray()
    expected = np.linalg.matrix_power(chances / chances.sum(axis=1, keepdims=True), 5) @ points
    np.testing.assert_allclose(Walk(graph).average(points, 5), expected, rtol=1e-5)


def test_hitting_times_solve_the_dense_equations():
    rng = np.random.default_rng(0)
    graph, points = graph_of(np.vstack([rng.random((600, 2)), 5 + rng.random((50, 2))]), 8)
    conductances = np.exp(-10 * graph.lengths(points))
    reached, target = points[:, 0] < 2, points.sum(axis=1).argmin()
    free = reached & (np.arange(650) != target)
    links = graph.matrix(conductances).toarray().astype(float)
    laplacian = (np.diag(links.sum(axis=1)) - links)[np.ix_(free, free)]
    found = Network(graph, conductances, (4 * (points[:, 0] % 1)).astype(np.int32)).hitting_time([target])
    np.testing.assert_allclose(found[free], np.linalg.solve(laplacian, graph.degrees[free]), rtol=1e-3)
    assert not found[~free].any()


def test_a_walk_split_into_blocks_equals_one_product():
    graph, points = graph_of(np.random.default_rng(0).random((40_000, 2)), 3)
    expected = graph.matrix() @ points / graph.degrees[:, None]
    np.testing.assert_allclose(Walk(graph).average(points, 1), expected, rtol=1e-5)


@given(st.integers(2, 12), st.integers(1, 3), st.integers(0, 99))
def test_bridging_leaves_one_component_for_each_rooted_one(n_clusters, n_roots, seed):
    rng = np.random.default_rng(seed)
    graph, points = graph_of(
        np.repeat(rng.random((n_clusters, 3)) * 100, 8, 0) + rng.random((8 * n_clusters, 3)), 2
    )
    roots = rng.choice(len(points), n_roots, replace=False)
    joined, flagged = bridge(graph, points, roots)
    assert (
        joined.components.max() + 1 == len(set(graph.components[roots])) == len(set(joined.components[roots]))
    )
    np.testing.assert_array_equal(flagged, ~np.isin(graph.components, graph.components[roots]))


@given(st.integers(1, 60), st.integers(0, 70), st.integers(0, 99))
def test_components_are_scipys(n_points, n_links, seed):
    links = links_between(*np.random.default_rng(seed).integers(n_points, size=(2, n_links)), n_points)
    expected = connected_components(links, directed=False)[1]
    np.testing.assert_array_equal(Graph.undirected(links).components, expected)


def test_equal_cells_are_linked_both_ways():
    values = np.random.default_rng(0).integers(5, size=(80, 2)).astype(np.float32)
    cells = nearest_neighbors(values, distinct_rows(values), 3)
    edges = Graph.undirected(cells.distances).matrix()
    one_way = cells.between_cells(edges).toarray()
    both_ways = cells.between_cells(edges, symmetric=True).toarray()
    np.testing.assert_array_equal(both_ways, np.maximum(one_way, one_way.T))


def test_a_bridge_joins_the_closest_pair():
    rng = np.random.default_rng(0)
    graph, points = graph_of(np.vstack([rng.random((60, 2)), rng.random((60, 2)) + 5]), 6)
    joined, far = bridge(graph, points, np.array([0]))
    across = far[joined.targets] != joined.at_sources(far)
    assert np.isclose(joined.lengths(points)[across].min(), cdist(points[far], points[~far]).min())


@given(st.integers(1, 70), st.integers(0, 3), st.integers(0, 99))
def test_rows_of_any_width_are_measured_and_averaged(width, steps, seed):
    graph, points = graph_of(np.random.default_rng(seed).normal(size=(30, width)), 3)
    sources, before = graph.at_sources(np.arange(30)), points.copy()
    np.testing.assert_allclose(
        graph.lengths(points), cdist(points, points)[sources, graph.targets], rtol=1e-5
    )
    chances = np.linalg.matrix_power(graph.matrix().toarray() / graph.degrees[:, None], steps)
    np.testing.assert_allclose(Walk(graph).average(points, steps), chances @ points, atol=1e-5)
    np.testing.assert_array_equal(points, before)
