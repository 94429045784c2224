"""Estimate how a sample's staining differs from a reference's, whatever its mix of populations.

Each marker's mean and spread are matched to those of the reference cells that the sample's cells lie
nearest to, and the search is repeated. So a sample that merely has more of some population is left alone.
"""

from dataclasses import dataclass

import numpy as np

from timeflow.core.arrays import Floats
from timeflow.core.cohort.atlas import average, other_neighbors, shuffled
from timeflow.core.graph.index import Index

NOTABLE_SHIFT = 0.08
MIN_CELLS = 200
_POINTS, _CELLS, _ROUNDS = 3_000, 1_000, 12
_STRAY = 2  # Cells this many times farther out than is usual in the sample have no counterpart.
_MOST_GAIN = 2


@dataclass(frozen=True)
class Staining:
    """``values · gain + offset`` aligns a sample. `shift` is the size of that move, in marker ranges."""

    gain: Floats
    offset: Floats
    shift: Floats


class StainingMatcher:
    """Compares samples with reference `points`, which must be in random order."""

    def __init__(self, points: Floats) -> None:
        self._centre = points.mean(axis=0)
        span = np.ptp(np.quantile(points[: 3 * _POINTS], [0.001, 0.999], axis=0), axis=0)
        self._range = np.where(span > 0, span, np.inf)
        points, held_out = np.split(points - self._centre, [min(_POINTS, len(points) * 2 // 3)])
        self._index = Index(points)
        moments = np.hstack([points, points**2], dtype=np.float64)
        # Neighbours lie nearer to a population's middle than the cell does. This takes most of that pull
        # out, and what the matching still does to the reference's own cells is undone later.
        self._moments = 2 * moments - average(other_neighbors(self._index, points).indices, moments)
        self._idle_gain, self._idle_level, _ = self._match(held_out[: 2 * _CELLS])

    def measure(self, cells: Floats) -> Staining:
        """Estimate a sample's staining. With too few cells, the shift is NaN and nothing moves."""
        if min(len(cells), self._index.n_points) < MIN_CELLS:
            return Staining(*np.outer([1, 0, np.nan], np.ones(cells.shape[1])))
        gain, level, matched = self._match(cells[shuffled(cells)[:_CELLS]] - self._centre)
        gain, level = gain / self._idle_gain, (level - self._idle_level) / self._idle_gain
        excess = matched * (1 - gain) - level
        shift = np.copysign(np.sqrt((excess**2).mean(axis=0)), excess.mean(axis=0)) / self._range
        return Staining(gain, level + self._centre * (1 - gain), shift)

    def _match(self, cells: Floats) -> tuple[Floats, Floats, Floats]:
        """Give the gain and the level of centred cells, and those cells that have a counterpart."""
        gain, level = np.ones(cells.shape[1]), np.zeros(cells.shape[1])
        for _ in range(_ROUNDS):
            found = other_neighbors(self._index, cells * gain + level)
            distance = found.distances.mean(axis=1)
            near = distance <= _STRAY * np.quantile(distance, 0.4)
            mean, square = np.split(average(found.indices[near], self._moments).mean(axis=0), 2)
            wanted, own = np.sqrt(np.maximum(square - mean**2, 0)), cells[near].std(axis=0)
            gain = np.divide(wanted, own, out=np.ones(len(own)), where=own > 1e-6)
            gain = gain.clip(1 / _MOST_GAIN, _MOST_GAIN)
            level = mean - gain * cells[near].mean(axis=0)
        return gain, level, cells[near]
