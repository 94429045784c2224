"""The methods that order the points of a graph: the consensus, and TimeFlow as published."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from timeflow.graph.graph import Graph
from timeflow.numerics.arrays import Floats, Ints
from timeflow.ordering.paths.tree import Ordering, shortest_paths, step_lengths
from timeflow.ordering.roots import without_strays


def paper_ordering(graph: Graph, points: Floats, log_density: Floats | None, roots: Ints) -> Ordering:
    """Sum Euclidean steps along the paths of least change in log density, or else the shortest."""
    if log_density is None:
        costs = graph.lengths(points)
    else:
        costs = np.abs(graph.at_sources(log_density) - log_density[graph.targets])
    tree = shortest_paths(graph.starts, graph.targets, costs, roots)
    length = tree.accumulate(step_lengths(tree, points))
    return Ordering(tree, costs, length, length / length.max(), np.full(len(length), np.nan))


@dataclass(frozen=True, kw_only=True)
class Method:
    """How to link so many points, and which roots start paths."""

    density: str
    """The model that estimates the density, if the user has fitted none."""
    n_neighbors: Callable[[int], int]
    sources: Callable[[Ints, Graph, Floats], Ints]


METHODS = {
    "consensus": Method(
        density="neighbors",
        # scanpy's 15, but no more than 5% of the points, so that a small branch keeps its own links.
        n_neighbors=lambda n_points: min(max(n_points // 20, 4), 15),
        sources=without_strays,
    ),
    "paper": Method(
        density="realnvp",
        n_neighbors=lambda _: 5,
        sources=lambda roots, *_: roots,
    ),
}
