"""The methods that order the points of a graph."""

from collections.abc import Callable
from dataclasses import dataclass

from timeflow.core.arrays import Floats, Ints
from timeflow.core.graph.graph import Graph
from timeflow.core.graph.neighbors import CellGraph
from timeflow.core.paths.consensus import consensus_ordering
from timeflow.core.paths.ordering import Ordering
from timeflow.core.paths.paper import paper_ordering
from timeflow.core.paths.roots import without_strays


@dataclass(frozen=True, kw_only=True)
class Method:
    """How to link so many points, which roots start paths, and how to order the connected graph."""

    n_neighbors: Callable[[int], int]
    sources: Callable[[Ints, Graph, Floats], Ints]
    order: Callable[[Graph, CellGraph, Floats | None, Ints], Ordering]


METHODS = {
    "consensus": Method(
        # scanpy's 15, but no more than 5% of the points, so that a small branch keeps its own links.
        n_neighbors=lambda n_points: min(max(n_points // 20, 4), 15),
        sources=without_strays,
        order=lambda graph, cells, *rest: consensus_ordering(graph, cells.points, cells.spacing(), *rest),
    ),
    "paper": Method(
        n_neighbors=lambda _: 5,
        sources=lambda roots, *_: roots,
        order=lambda graph, cells, *rest: paper_ordering(graph, cells.points, *rest),
    ),
}
