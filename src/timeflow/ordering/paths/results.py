"""Build the graph, grow the paths, and lay the results out in their slots."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from timeflow import keys
from timeflow.data.doubts import Doubt
from timeflow.data.records import Slots, ordering_column
from timeflow.graph.graph import Graph
from timeflow.graph.neighbors import CellGraph, bridge, given_neighbors, nearest_neighbors
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.outliers import clip_outliers
from timeflow.numerics.rows import distinct_rows, fingerprint
from timeflow.ordering.paths.consensus import consensus_ordering
from timeflow.ordering.paths.methods import METHODS, Method, paper_ordering
from timeflow.ordering.paths.tree import PathTree, step_lengths
from timeflow.ordering.tree.states import StateGraph

MAX_LINKS = 1_000_000_000  # Listed from both ends, they must fit 32-bit indices.
_kept: ContextVar[dict[Any, CellGraph] | None] = ContextVar("graph", default=None)


@contextmanager
def keeping_graph(shelf: dict[Any, CellGraph]) -> Iterator[None]:
    """Keep the last graph on a `shelf`, so that the same cells can be ordered again without a search."""
    token = _kept.set(shelf)
    try:
        yield
    finally:
        _kept.reset(token)


def cell_graph(values: Floats, links: sparse.csr_matrix | None, k: int | None, method: Method) -> CellGraph:
    """Link the distinct cells to their neighbours, or as a stored graph does."""
    if (shelf := _kept.get()) is None or links is not None:
        return _cell_graph(values, links, k, method)
    if (key := (hashlib.sha256(np.ascontiguousarray(values).data).digest(), k, id(method))) not in shelf:
        shelf.clear()
        shelf[key] = _cell_graph(values, None, k, method)
    return shelf[key]


def _cell_graph(values: Floats, links: sparse.csr_matrix | None, k: int | None, method: Method) -> CellGraph:
    values = clip_outliers(values)
    distinct = distinct_rows(values)
    if links is not None:
        return given_neighbors(values, distinct, links)
    n_points = len(distinct.cells)
    k = k or method.n_neighbors(n_points)
    if k >= n_points:
        raise ValueError(
            f"{n_points} distinct cells are too few for n_neighbors={k}. Choose a smaller number."
        )
    if k * n_points > MAX_LINKS:
        raise ValueError(f"The graph would have over {MAX_LINKS:,} links. Choose a smaller n_neighbors.")
    return nearest_neighbors(values, distinct, int(k))


def order_cells(
    cells: CellGraph,
    log_density: Floats | None,
    roots: Ints,
    method: str,
    is_noise: bool,
    names: pd.Index,
    slots: keys.Keys,
) -> tuple[Slots, Mapping[str, Any]]:
    """Grow the paths from the roots, and give the slots of the ordering and its part of the record."""
    point_of = cells.distinct.points
    root_points = np.unique(point_of[roots])
    if len(root_points) == len(cells.points):
        raise ValueError("Every cell is a root, so there is nothing to order. Choose fewer roots.")
    if log_density is not None:
        log_density = np.bincount(point_of, log_density) / np.bincount(point_of)
    neighbors = Graph.undirected(cells.distances)
    sources = METHODS[method].sources(root_points, neighbors, cells.points)
    graph, bridged = bridge(neighbors, cells.points, sources)
    if method == "paper":
        ordering = paper_ordering(graph, cells.points, log_density, root_points)
    else:
        states = StateGraph.of(neighbors, cells.points)
        ordering = consensus_ordering(graph, states, cells.spacing(), log_density, root_points, is_noise)
        del states

    component = graph.components[point_of]
    first_roots = roots[np.unique(component[roots], return_index=True)[1]]
    obs: dict[str, Any] = {
        slots.pseudotime: ordering.time[point_of],
        slots.pseudotime_sd: ordering.sd[point_of],
        slots.path_length: ordering.length[point_of],
        slots.ordering: ordering_column(fingerprint(ordering.time[:, None]), len(names)),
        slots.bridged: bridged[point_of],
        slots.origin: pd.Categorical(names[first_roots])[component],
    }
    obsm = {} if ordering.states is None else {slots.states: ordering.states[point_of]}
    content = ordering.content
    # Memory peaks here, so each array goes as soon as its matrix is made.
    obsp = {
        slots.tree: _tree_matrix(cells, ordering.tree),
        slots.weights: cells.between_cells(graph.matrix(ordering.costs), symmetric=True),
    }
    del ordering, graph
    obsp[slots.connectivities] = cells.connectivities(neighbors)
    del neighbors
    obsp[slots.distances] = cells.between_cells(cells.distances)
    return {"obs": obs, "obsm": obsm, "obsp": obsp}, content


def ordering_doubts(obs: Mapping[str, Any], has_trajectory: bool, slots: keys.Keys) -> Iterator[Doubt]:
    """Tell if the cells look like noise, or some were out of the root's reach."""
    if not has_trajectory:
        yield Doubt(
            "no trajectory",
            "These cells show no trajectory: they form one cloud, as noise would. Their pseudotime is "
            "only a distance from the root. Check the markers, and that the sample spans several stages.",
        )
    if len(times := obs[slots.pseudotime][obs[slots.bridged]]):
        message = (
            f"{len(times):,} cells were not connected to the root. They were bridged, and are flagged in "
            f"obs[{slots.bridged!r}]."
        )
        yield Doubt("bridged", message, "", times.min(), times.max())


def _tree_matrix(cells: CellGraph, tree: PathTree) -> sparse.csr_matrix:
    has_parent = tree.parents != np.arange(len(tree.parents))
    entries = step_lengths(tree, cells.points)[has_parent], tree.parents[has_parent]
    to_parent = sparse.csr_array((*entries, np.r_[0, np.cumsum(has_parent)]), (len(has_parent),) * 2)
    return cells.between_cells(to_parent).T.tocsr()
