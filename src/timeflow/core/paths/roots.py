"""Find the strays in a population of roots: a mislabelled cell among mature ones would be a false origin."""

import numpy as np

from timeflow.core.arrays import Ints
from timeflow.core.graph.graph import Graph
from timeflow.core.graph.walk import Walk

_MIN_POPULATION = 20
_NEARLY_ALL = 0.9


def without_strays(roots: Ints, graph: Graph) -> Ints:
    """Keep the roots that lie among others, as far as is usual in their part of the graph."""
    if len(roots) < _MIN_POPULATION:
        return roots
    parts, part, n_roots = np.unique(graph.components[roots], return_inverse=True, return_counts=True)
    # If the population is an island, the other cells descend from it and not from its strays.
    main = n_roots.argmax()
    if n_roots[main] >= _NEARLY_ALL * max(len(roots), np.sum(graph.components == parts[main])):
        return roots[part == main]
    roots_nearby = Walk(graph).average(np.bincount(roots, minlength=graph.n_points).astype(float), 8)[roots]
    return roots[roots_nearby >= 0.75 * (np.bincount(part, roots_nearby) / n_roots)[part]]
