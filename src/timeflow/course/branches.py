"""Find the lineages of a time course, with the trees that split a snapshot."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from timeflow.course.learning import Estimate
from timeflow.graph.graph import Graph
from timeflow.graph.neighbors import nearest_neighbors
from timeflow.numerics.arrays import TINY, Floats, Mask
from timeflow.numerics.rows import distinct_rows
from timeflow.ordering.tree.fates import Fates, find_lineages
from timeflow.ordering.tree.forest import Forest, Guide
from timeflow.ordering.tree.states import StateGraph
from timeflow.trajectory.topology import Segment, Topology

_NEIGHBORS, _CELLS_PER_NEIGHBOR = 15, 5
_FIRST_SHARE = 0.02
_MOST_KNOTS = 8
LAST_SHARE = 0.2  # A lineage ends in this share of its own cells.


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


def split_lineage(estimate: Estimate, values: Floats) -> tuple[Floats, Topology] | None:
    """Propose one more fork: where a lineage's late cells fall most clearly into two groups.

    Only scatter that the early cells lack counts, since batches and the cell cycle part cells at all times.
    """
    time, fates, tree, model = estimate.start, estimate.fates, estimate.tree, estimate.model
    # Straight lines leave a fork in the residuals, where the fitted profiles may have taken it for time.
    hats, early = _hats(time, model.priors.times.centres), time <= np.median(time)
    before = _residuals(values[early], hats[early])
    ridge = before.var() * values.shape[1] + TINY
    scatter, proposals = before.T @ before + ridge * np.eye(values.shape[1]), []
    for index, tip in enumerate(tree):
        own = np.flatnonzero(
            (fates.argmax(axis=1) == tip.lineages[0]) & ((time > tip.start) | (tip.parent < 0))
        )
        # Fewer cells could be parted along some axis in any way.
        if len(tip.lineages) > 1 or len(own) < 2 * (values.shape[1] + hats.shape[1]):
            continue
        residuals, late = _residuals(values[own], hats[own]), time[own] >= np.median(time[own])
        for axis in linalg.eigh(residuals[late].T @ residuals[late], scatter)[1].T[-2:]:
            proposals.append((*_two_means(residuals[late] @ axis), index, own, residuals @ axis))
    if not proposals:
        return None
    cut, _, index, own, score = max(proposals, key=lambda proposal: proposal[1])
    # The variance between the branches grows with the square of the time since they parted.
    forks = np.linspace(time[own].min(), np.quantile(time[own], 1 - LAST_SHARE))
    growth = np.maximum(time[own] - forks[:, None], 0) ** 2
    growth -= growth.mean(axis=1, keepdims=True)
    fork = float(forks[np.argmax(growth @ score**2 / (np.linalg.norm(growth, axis=1) + TINY))])
    tip, new = tree.segments[index], tree.n_lineages
    (old,) = tip.lineages
    share = np.full(len(time), np.mean(score > cut))
    share[own] = score > cut
    fates = np.column_stack([fates, fates[:, old] * share])
    fates[:, old] *= 1 - share
    end = max(tip.end, float(time.max())) if tip.parent >= 0 else float(time.max())
    segments = [s._replace(lineages=(*s.lineages, new)) if old in s.lineages else s for s in tree]
    segments[index] = segments[index]._replace(
        start=tip.start if tip.parent >= 0 else float(time.min()), end=fork
    )
    segments += [Segment((lineage,), fork, end, parent=index) for lineage in (old, new)]
    return fates, Topology(tuple(segments))


def _hats(time: Floats, knots: Floats) -> Floats:
    """Give the basis of lines that bend at some of the `knots`, cells × functions."""
    knots = np.pad(knots[:: -(-len(knots) // _MOST_KNOTS)], 1, "reflect", reflect_type="odd")
    return np.column_stack([np.interp(time, knots, unit) for unit in np.eye(len(knots))])


def _residuals(values: Floats, design: Floats) -> Floats:
    return values - design @ np.linalg.lstsq(design, values)[0]


def _two_means(score: Floats) -> tuple[float, float]:
    """Give Otsu's threshold, and the share of the variance that lies between its two sides."""
    ordered, below = np.sort(score - score.mean()), np.arange(1, len(score))
    between = ordered.cumsum()[:-1] ** 2 / (below * below[::-1])
    return ordered[between.argmax()] + score.mean(), between.max() / (score.var() + TINY)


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
