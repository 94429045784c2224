import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist

from timeflow.graph.graph import Graph, Walk
from timeflow.ordering.tree.skeleton import Skeleton
from timeflow.ordering.tree.states import Populations, StateSums, find_states


def skeleton(centres, edges=0, series=True):
    ones = np.ones(len(centres))
    edges = edges + 1_000 * np.eye(len(ones))
    populations = Populations(
        np.arange(len(ones)), 100 * ones, np.array(centres, float), 0.01 * ones, edges, ones
    )
    return Skeleton.spanning(populations, np.eye(len(ones))[0], ones, series=series)


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(2, 30))
def test_a_series_is_joined_by_its_minimum_spanning_tree(seed, n_populations):
    centres = np.random.default_rng(seed).normal(size=(n_populations, 4))
    tree = skeleton(centres)
    np.testing.assert_allclose(tree.step.sum(), minimum_spanning_tree(cdist(centres, centres)).sum())
    for population, route in enumerate(tree.routes):
        climbed = [population]
        while climbed[-1]:
            climbed.append(tree.parent[climbed[-1]])
        assert set(np.flatnonzero(route)) == set(climbed)


def test_a_gap_goes_back_to_the_root_unless_it_continues_a_lineage():
    edges = 100 * (np.eye(5, k=1) + np.eye(5, k=-1))
    edges[2:, 3:] = edges[3:, 2:] = 0
    beside, ahead = [0.9, 0.9], [1.5, 0]
    tree = skeleton([[0, 0], [0.5, 0], [1, 0], beside, ahead], edges, series=False)
    assert tree.parent[3] < 2
    assert tree.parent[4] == 2


@settings(max_examples=20)
@given(st.integers(0, 999))
def test_a_rerouted_tree_stays_a_tree_and_avoids_what_it_must(seed):
    rng = np.random.default_rng(seed)
    tree, (tip, other) = skeleton(rng.normal(size=(12, 2))), 1 + rng.permutation(11)[:2]
    marked, none = np.arange(12) == other, np.zeros(12, bool)
    avoiding, passing = tree.rerouted(tip, via=none, avoid=marked), tree.rerouted(tip, via=marked, avoid=none)
    assert avoiding.routes[:, 0].all()
    assert passing.routes[:, 0].all()
    assert not avoiding.routes[tip, other]
    assert passing.routes[tip, other]


def test_projections_equal_those_found_by_search():
    rng = np.random.default_rng(0)
    centres, points = rng.normal(size=(6, 3)), rng.normal(size=(20, 3))
    tree = skeleton(centres)
    along = np.linspace(centres, centres[tree.parent], 2_001)
    searched = ((points[:, None, None] - along) ** 2).sum(axis=3).min(axis=1)
    np.testing.assert_allclose(tree.project(cdist(points, centres, "sqeuclidean"))[0], searched, atol=1e-5)


def test_the_folds_add_up_to_all_cells():
    values = 1_000 + np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    graph = Graph.undirected(sparse.csr_array(cdist(values, values) < 1.5))
    states = find_states(Walk(graph), values)
    folds = StateSums.by_fold(graph, values, states)
    whole = StateSums(*(part.sum(axis=0) for part in folds))
    populations = whole.gathered(np.arange(len(states.size)) % 2)
    member = np.eye(2, dtype=bool)[states.of_cell % 2].T
    np.testing.assert_allclose(populations.edges, member @ graph.matrix() @ member.T)
    np.testing.assert_allclose(populations.variance, [values[m].var(axis=0).sum() for m in member], rtol=1e-3)
