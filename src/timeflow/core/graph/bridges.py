"""Connect the parts of a graph that no root can reach."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.graph.graph import Graph
from timeflow.core.graph.index import Index
from timeflow.core.graph.neighbors import links_between

_EDGES_PER_BRIDGE = 5
_POINTS_COMPARED = 30_000


def bridge(graph: Graph, points: Floats, roots: Ints) -> tuple[Graph, Mask]:
    """Join each rootless component to its nearest other one until all have a root, and flag their points.

    Two components that both have a root are never joined.
    """
    component = graph.components
    stranded = ~np.isin(component, component[roots])
    if not stranded.any():
        return graph, stranded
    compared = _spread_over(component)
    sources, targets = [], []
    while (rootless := ~np.isin(component, component[roots])).any():
        nearest, gap = _nearest_outside(points[compared], component[compared])
        # Each rootless component's points, from the closest to another component to the farthest.
        ranked = np.flatnonzero(rootless[compared])
        ranked = ranked[np.lexsort((gap[ranked], component[compared[ranked]]))]
        source, target = compared[ranked], compared[nearest[ranked]]
        first = np.searchsorted(component[source], component[source])
        chosen = np.arange(len(source)) - first < _EDGES_PER_BRIDGE
        chosen &= component[target] == component[target[first]]
        sources.append(source[chosen])
        targets.append(target[chosen])
        joins = links_between(component[sources[-1]], component[targets[-1]], component.max() + 1)
        component = connected_components(joins, directed=False)[1][component]
    bridges = links_between(np.concatenate(sources), np.concatenate(targets), graph.n_points)
    return Graph.undirected(graph.matrix() + bridges), stranded


def _spread_over(component: Ints) -> Ints:
    """Choose the points to compare: all of the small components, and equal shares of the large ones."""
    shuffled = np.random.default_rng(0).permutation(len(component))
    grouped = shuffled[np.argsort(component[shuffled], kind="stable")]
    turn = np.arange(len(component)) - np.searchsorted(component[grouped], component[grouped])
    turns = np.searchsorted(np.cumsum(np.bincount(turn)), _POINTS_COMPARED) + 1
    return shuffled[np.isin(shuffled, grouped[turn < turns])]


def _nearest_outside(points: Floats, component: Ints) -> tuple[Ints, Floats]:
    """Find each point's nearest in another component, whose number must differ in some bit."""
    nearest, gap = np.zeros(len(points), np.intp), np.full(len(points), np.inf)
    for bit in range(int(component.max()).bit_length()):
        ones = (component >> bit) & 1 == 1
        for side in (ones, ~ones):
            asking, others = np.flatnonzero(side), np.flatnonzero(~side)
            found = Index(points[others]).search(points[asking], 1)
            closer = found.distances[:, 0] < gap[asking]
            nearest[asking[closer]] = others[found.indices[closer, 0]]
            gap[asking[closer]] = found.distances[closer, 0]
    return nearest, gap
