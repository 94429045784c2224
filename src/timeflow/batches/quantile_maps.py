"""Rising curves, one for each feature, that carry one distribution's quantiles to another's."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.threads import kernel, over_rows

LEVELS = np.linspace(0.1, 0.9, 5)
"""The quantiles that describe a group. Those further out would need more cells than rare groups have."""
_FLOOR_SHARE = 0.002  # With more cells than this at its least value, such as zero, a marker has a floor.


@dataclass(frozen=True)
class QuantileMaps:
    """Straight pieces from the knots `source` to the knots `target`, both features × knots and rising.

    A value beyond the knots moves as far as the last knot does.
    """

    source: Floats
    target: Floats

    @classmethod
    def identity(cls, knots: Floats) -> Self:
        """Make curves that move nothing."""
        return cls(knots, knots)

    def apply(self, values: Floats) -> Floats:
        """Give a float32 copy of cells × features, with each value moved along its curve."""
        values = np.ascontiguousarray(values, np.float32)
        moves, widths = self.target - self.source, np.diff(self.source)
        slopes = np.divide(np.diff(moves), widths, out=np.zeros_like(widths), where=widths > 0)
        tables = (np.ascontiguousarray(t.T, np.float32) for t in (self.source, moves, widths, slopes))
        moved = np.empty_like(values)
        over_rows(_move, len(values), values, *tables, moved, chunk=65_536)
        return moved


@kernel
def _move(
    start: int,
    stop: int,
    values: Floats,
    knots: Floats,
    moves: Floats,
    widths: Floats,
    slopes: Floats,
    moved: Floats,
) -> None:
    # Summing every piece's ramp needs no search, so the loop over the features runs in vector registers.
    for row in range(start, stop):
        cell, result = values[row], moved[row]
        for j in range(len(cell)):
            result[j] = cell[j] + moves[0, j]
        for piece in range(len(slopes)):
            for j in range(len(cell)):
                covered = min(max(cell[j] - knots[piece, j], np.float32(0)), widths[piece, j])
                result[j] += slopes[piece, j] * covered


@dataclass(frozen=True)
class Quantiles:
    """The `values` at :data:`LEVELS`, features × groups × levels, and the `counts` of the groups' cells."""

    values: Floats
    counts: Ints

    def sampling_variance(self, other: Self) -> Floats:
        """Give the variance of the difference from `other`, were both drawn from one distribution.

        A sample's quantile Q(p) has the variance p (1 − p) Q′(p)² / n.
        """
        steepness = np.gradient((self.values + other.values) / 2, LEVELS, axis=2)
        inverse_counts = 1 / np.maximum(self.counts, 1) + 1 / np.maximum(other.counts, 1)
        return LEVELS * (1 - LEVELS) * steepness**2 * inverse_counts[:, None]


class SortedCells:
    """Cells that are sorted by each feature once, so that the quantiles of any grouping take one pass."""

    def __init__(self, cells: Floats) -> None:
        self._order = np.argsort(cells.T, axis=1).astype(np.int32, order="C")
        self.values: Floats = np.take_along_axis(cells.T, self._order, axis=1).astype(float, order="C")
        """Features × ranks."""

    def quantiles(self, groups: Ints, n_groups: int) -> Quantiles:
        """Find each group's quantiles, by Hazen's rule. Those of an empty group mean nothing."""
        counts = np.bincount(groups, minlength=n_groups)
        starts = np.cumsum(counts) - counts
        grouped = _by_group(self.values, self._order, groups, starts)
        within = np.clip(counts[:, None] * LEVELS - 0.5, 0, np.maximum(counts[:, None] - 1, 0))
        below, above = (
            np.minimum(starts[:, None] + end(within).astype(int), len(groups) - 1)
            for end in (np.floor, np.ceil)
        )
        return Quantiles(grouped[:, below] + within % 1 * (grouped[:, above] - grouped[:, below]), counts)

    @property
    def floors(self) -> Floats:
        """Each feature's least value if many cells share it, and otherwise NaN."""
        least, rank = self.values[:, 0], int(np.ceil(_FLOOR_SHARE * (self.values.shape[1] - 1)))
        return np.where(self.values[:, rank] == least, least, np.nan)


@kernel
def _by_group(values: Floats, order: Ints, groups: Ints, starts: Ints) -> Floats:
    grouped = np.empty_like(values)
    for feature in range(len(values)):
        places = starts.copy()
        for rank in range(values.shape[1]):
            group = groups[order[feature, rank]]
            grouped[feature, places[group]] = values[feature, rank]
            places[group] += 1
    return grouped
