"""Find the lineages of a time course, with the trees that split a snapshot."""

from collections.abc import Sequence

import numpy as np

from timeflow.graph.graph import Graph
from timeflow.graph.neighbors import nearest_neighbors
from timeflow.numerics.arrays import Floats, Mask
from timeflow.numerics.rows import distinct_rows
from timeflow.ordering.tree.consensus import MAJORITY, ON_ROUTE
from timeflow.ordering.tree.fates import Fates, find_lineages
from timeflow.ordering.tree.forest import Forest, Guide
from timeflow.ordering.tree.states import StateGraph
from timeflow.trajectory.topology import Segment, Topology

_NEIGHBORS, _CELLS_PER_NEIGHBOR = 15, 5
_FIRST_SHARE = 0.02


def find_branches(
    values: Floats, times: Floats, n_lineages: int | None, guides: Sequence[Guide]
) -> tuple[Floats, Topology] | None:
    """Give the fates and the tree of cells with rough `times`, or None if they form one lineage."""
    values = np.ascontiguousarray(values, np.float32)
    distinct = distinct_rows(values)
    n_neighbors = min(_NEIGHBORS, len(distinct.cells) // _CELLS_PER_NEIGHBOR)
    if n_neighbors < 2:
        return None
    cells = nearest_neighbors(values, distinct, n_neighbors)
    point_of, first, span = cells.distinct.points, float(times.min()), float(np.ptp(times))
    scaled = (times[cells.distinct.cells] - first) / span
    states, root = (
        StateGraph.of(Graph.undirected(cells.distances), cells.points),
        np.array([scaled.argmin()]),
    )
    forest = Forest.of(states, scaled, root, root)
    guides = [guide.mapped(lambda rows: np.unique(point_of[rows])) for guide in guides]
    fates = Fates.of(states, find_lineages(forest, n_lineages=n_lineages, guides=guides), guides)
    # Sparse captures are separate clusters too, and time already says how those follow each other.
    if not (guides or n_lineages) and (fates.topology.n_lineages == 1 or fates.doubt):
        return None
    topology = _in_time(fates.topology, fates.masks, scaled, first, span)
    return fates.probabilities[point_of], topology


def _in_time(topology: Topology, masks: Mask, scaled: Floats, first: float, span: float) -> Topology:
    """Let branches part no later than their own cells appear.

    Lineages that were apart at the first capture still join in the tree, by way of cells of any age.
    """
    ends = [segment.end for segment in topology]
    for segment in reversed(topology.segments):
        inside = np.isin(np.arange(masks.shape[1]), segment.lineages)
        own = masks[:, inside].any(axis=1) & ~masks[:, ~inside].any(axis=1)
        if segment.parent >= 0 and own.any():
            ends[segment.parent] = min(ends[segment.parent], float(np.quantile(scaled[own], _FIRST_SHARE)))
    timed: list[Segment] = []
    for segment, end in zip(topology, ends, strict=True):
        start = first if segment.parent < 0 else timed[segment.parent].end
        timed.append(segment._replace(start=start, end=max(start, first + span * end)))
    return Topology(tuple(timed))


def open_fates(posterior: Floats, shares: Floats) -> tuple[Floats, Mask]:
    """Give the fates without the lineages' `shares` of the cells, so that they are equal while they are open.

    Also put each cell on its likeliest lineage, and on those that explain it nearly as well, however rare.
    """
    evidence = posterior.astype(np.float64) / shares
    masks = (evidence >= ON_ROUTE * evidence.max(axis=1, keepdims=True)) | (posterior > MAJORITY)
    return evidence / evidence.sum(axis=1, keepdims=True), masks
