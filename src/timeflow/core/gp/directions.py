"""Tell from the neighbour graph which cells of a capture are ahead.

The likelihood is a poor judge of this. Turning a capture round changes it by little, and real cells depart
from the model in ways that often favour the wrong direction. The graph only asks whose neighbours were
captured later.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from timeflow.core.arrays import Floats, Ints

_NEIGHBORS = 10
_NEAR_SHARE = 0.3  # A cell also links to this share of each adjacent capture,
_ACROSS = 0.01  # with this much of the weight of its neighbours, so that no capture is an island.
_ANCHORING = 0.1
_STEPS = 50
_RESAMPLES = 20
_OUTWARD = 4.0  # The weight of the distance from the start, against that of the leads.


@dataclass(frozen=True)
class Directions:
    """How far each cell is ahead of its capture, cells × graphs: the whole graph, and then resamples of it.

    `leads` go by the captures of the neighbours. `outward` is the distance from the first capture. It counts
    only in a capture whose cells differ more from each other than their mean does from the previous one's.
    """

    leads: Floats
    outward: Floats

    @classmethod
    def of(cls, values: Floats, stages: Floats, phases: Floats | None, rng: np.random.Generator) -> Self:
        """Smooth the cells' `stages`, which count captures, or on a cycle their `phases`, over the graph."""
        values, captures = values.astype(np.float32), np.unique(np.rint(stages), return_inverse=True)[1]
        links = _links(values, captures)
        weights = np.column_stack([np.ones(len(values)), rng.exponential(size=(len(values), _RESAMPLES))])
        weights = weights.astype(np.float32)
        degrees = links @ weights + 1e-30

        def smoothed(own: Floats) -> Floats:
            smooth = own = own[:, None].astype(np.float32)
            for _ in range(_STEPS):
                smooth = (links @ (weights * smooth) / degrees + _ANCHORING * own) / (1 + _ANCHORING)
            return smooth

        if phases is not None:
            circle = smoothed(np.cos(phases)) + 1j * smoothed(np.sin(phases))
            return cls(np.angle(circle * np.exp(-1j * phases)[:, None]), np.zeros(len(values)))
        outward = _outward(values, links / degrees[:, :1], captures)
        return cls(smoothed(stages) - stages[:, None], stages.std() * outward)

    def turns_back(self, groups: Ints) -> bool:
        """Tell whether the leads of some group run towards the start.

        That happens where captures overlap, and differ more in their mix of cells than in progress.
        """
        return bool((np.bincount(groups, self.scores(groups) * _offsets(self.outward, groups)) < 0).any())

    def away_from_start(self) -> Self:
        """Let the distance from the first capture count too."""
        return type(self)(self.leads + _OUTWARD * self.outward[:, None], self.outward)

    def spreads(self, groups: Ints) -> Floats:
        """Give the standard deviation of each group's leads."""
        return np.sqrt(_means(_offsets(self.leads[:, 0], groups) ** 2, groups))

    def scores(self, groups: Ints) -> Floats:
        """Give the standard normal quantile of each cell's rank in its group."""
        sizes, order = np.bincount(groups), np.lexsort([self.leads[:, 0], groups])
        ranks = np.argsort(order) - (np.cumsum(sizes) - sizes)[groups]
        return ndtri((ranks + 1) / (sizes[groups] + 1))

    def doubts(self, times: Floats, groups: Ints) -> Floats:
        """Give for each group the share of the resamples that run against its fitted `times`."""
        offsets = _offsets(times, groups)
        agreement = [np.bincount(groups, offsets * leads) for leads in self.leads.T[1:]]
        return np.mean(np.less(agreement, 0), axis=0)


def _links(values: Floats, captures: Ints) -> Floats:
    # Each row lacks a constant, which changes no order.
    distances = np.einsum("ij,ij->i", values, values) - 2 * values @ values.T
    np.fill_diagonal(distances, np.inf)
    links, everyone = np.zeros_like(distances), np.arange(len(values))

    def link(rows: Ints, among: Ints, k: int, weight: float) -> None:
        nearest = np.argpartition(distances[np.ix_(rows, among)], k - 1, axis=1)[:, :k]
        links[rows[:, None], among[nearest]] += weight / k

    members = [np.flatnonzero(captures == capture) for capture in range(captures.max() + 1)]
    for rows in members:
        # With more neighbours than that, all cells of a small capture would have the same ones.
        link(rows, everyone, min(_NEIGHBORS, max(2, len(rows) // 3), len(values) - 1), 1)
    for rows, other in [*pairwise(members), *pairwise(members[::-1])]:
        link(rows, other, int(np.ceil(_NEAR_SHARE * len(other))), _ACROSS)
    return links + links.T


def _outward(values: Floats, steps: Floats, captures: Ints) -> Floats:
    distance = cdist(steps @ (steps @ values), values[captures == 0].mean(axis=0, keepdims=True))[:, 0]
    parts = [values[captures == capture] for capture in range(captures.max() + 1)]
    spreads = np.array([np.linalg.norm(part - part.mean(axis=0), 2) / len(part) ** 0.5 for part in parts])
    gaps = np.linalg.norm(np.diff([part.mean(axis=0) for part in parts], axis=0), axis=1)
    overlap = np.r_[0, np.maximum(1 - gaps / (spreads[1:] + 1e-30), 0)]
    return overlap[captures] * _offsets(distance, captures) / (distance.std() + 1e-30)


def _means(values: Floats, groups: Ints) -> Floats:
    return np.bincount(groups, values) / np.bincount(groups)


def _offsets(values: Floats, groups: Ints) -> Floats:
    return values - _means(values, groups)[groups]
