"""Find the lineages of a time course, with the trees that split a snapshot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from timeflow.course.axis import BranchingAxis
from timeflow.graph.graph import Graph
from timeflow.graph.neighbors import nearest_neighbors
from timeflow.numerics.arrays import Floats, Mask
from timeflow.numerics.rows import distinct_rows
from timeflow.ordering.tree.consensus import MAJORITY, ON_ROUTE, Segment
from timeflow.ordering.tree.fates import find_fates
from timeflow.ordering.tree.forest import Forest, Guide

_NEIGHBORS, _CELLS_PER_NEIGHBOR = 15, 5
_FIRST_SHARE = 0.02


@dataclass(frozen=True)
class Branches:
    """The cells' `fates`, the `support` of each lineage, and the `segments` of their tree, in time."""

    fates: Floats
    support: Floats
    segments: list[Segment]

    @property
    def tree(self) -> BranchingAxis:
        """Keep what the kernel needs."""
        n_lineages = len(self.support)
        branches = [segment for segment in self.segments if len(segment.lineages) < n_lineages]
        leads_to = np.array([np.isin(np.arange(n_lineages), branch.lineages) for branch in branches])
        leads_to = leads_to.reshape(-1, n_lineages).astype(bool)
        return BranchingAxis(
            np.array([branch.start for branch in branches]), leads_to, self.fates.mean(axis=0)
        )


def find_branches(
    values: Floats, times: Floats, n_lineages: int | None, guides: Sequence[Guide]
) -> Branches | None:
    """Take cells with rough `times`. Give None if they are found to form one lineage."""
    values = np.ascontiguousarray(values, np.float32)
    distinct = distinct_rows(values)
    n_neighbors = min(_NEIGHBORS, len(distinct.cells) // _CELLS_PER_NEIGHBOR)
    if n_neighbors < 2:
        return None
    cells = nearest_neighbors(values, distinct, n_neighbors)
    point_of, first, span = cells.distinct.points, float(times.min()), float(np.ptp(times))
    scaled = (times[cells.distinct.cells] - first) / span
    forest = Forest(Graph.undirected(cells.distances), cells.points, scaled, np.array([scaled.argmin()]))
    guides = [guide.mapped(lambda rows: np.unique(point_of[rows])) for guide in guides]
    fates = find_fates(forest, n_lineages=n_lineages, guides=guides)
    # Sparse captures are separate clusters too, and time already says how those follow each other.
    if not (guides or n_lineages) and (len(fates.support) == 1 or fates.doubt):
        return None
    segments = _in_time(fates.segments, fates.masks, scaled, first, span)
    return Branches(fates.probabilities[point_of], fates.support, segments)


def _in_time(
    segments: list[Segment], masks: Mask, scaled: Floats, first: float, span: float
) -> list[Segment]:
    """Let branches part no later than their own cells appear.

    Lineages that were apart at the first capture still join in the tree, by way of cells of any age.
    """
    ends = [segment.end for segment in segments]
    for segment in reversed(segments):
        inside = np.isin(np.arange(masks.shape[1]), segment.lineages)
        own = masks[:, inside].any(axis=1) & ~masks[:, ~inside].any(axis=1)
        if segment.parent is not None and own.any():
            ends[segment.parent] = min(ends[segment.parent], float(np.quantile(scaled[own], _FIRST_SHARE)))
    timed: list[Segment] = []
    for segment, end in zip(segments, ends, strict=True):
        start = first if segment.parent is None else timed[segment.parent].end
        timed.append(replace(segment, start=start, end=max(start, first + span * end)))
    return timed


def branch_masks(fates: Floats, shares: Floats) -> Mask:
    """Put each cell on its likeliest lineage, and on those that explain it nearly as well, however rare."""
    evidence = fates / shares
    return (evidence >= ON_ROUTE * evidence.max(axis=1, keepdims=True)) | (fates > MAJORITY)
