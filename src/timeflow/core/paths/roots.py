"""Find the strays in a population of roots: a mislabelled cell among mature ones would be a false origin."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from timeflow.core.arrays import Floats, Ints
from timeflow.core.graph.graph import Graph
from timeflow.core.graph.index import Index
from timeflow.core.graph.neighbors import links_between
from timeflow.core.graph.walk import Walk

_MIN_POPULATION = 10  # Fewer roots were picked one by one.
_NEARLY_ALL = 0.9
_NEIGHBORS, _REACH = 5, 2.0  # Roots are of one group within this many times their usual spacing.
_FEWEST, _RAREST = 5, 0.02  # A smaller group is made of strays,
_SPARSEST = 0.1  # and so is one that is this much more diluted by other cells than the largest.
_CORE = 0.75  # Paths start at the roots that have this share of the company that is usual in their group.


def without_strays(roots: Ints, graph: Graph, points: Floats) -> Ints:
    """Keep the core of each real group of roots, however small that is beside the others."""
    if len(roots) < _MIN_POPULATION:
        return roots
    parts, part, n_roots = np.unique(graph.components[roots], return_inverse=True, return_counts=True)
    main = n_roots.argmax()
    is_island = n_roots[main] >= _NEARLY_ALL * np.sum(graph.components == parts[main])

    group = np.unique(_groups(points[roots]) * len(parts) + part, return_inverse=True)[1]
    size = np.bincount(group)
    company = Walk(graph).average(np.bincount(roots, minlength=graph.n_points).astype(float), 8)[roots]
    usual = np.bincount(group, company) / size
    real = (size >= max(_FEWEST, _RAREST * len(roots))) & (usual >= _SPARSEST * usual[size.argmax()])
    kept = real[group]
    # A part of the graph keeps even a lone root, unless the population is an island from which it descends.
    kept |= ~np.isin(part, part[kept]) & ((part == main) | ~is_island)
    return roots[kept & (company >= _CORE * usual[group])]


def _groups(points: Floats) -> Ints:
    index = Index(points)
    found = index.link(_NEIGHBORS)
    one, slot = np.nonzero(found.distances <= _REACH * np.median(found.distances))
    links = links_between(index.order[one], index.order[found.indices[one, slot]], len(points))
    return connected_components(links, directed=False)[1].astype(np.intp)
