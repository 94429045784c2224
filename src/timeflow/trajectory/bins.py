"""Reduce cells to sums in narrow bins of time on each segment of a tree, which is all that a spline needs."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_sums, renumbered
from timeflow.trajectory.topology import Segment, Topology

ROUNDING = 1e-9
CHUNK_VALUES = 500_000
_BINS = 256
_GAP = 0.1


@dataclass(frozen=True)
class Bins:
    """Rows are in the order of their `segment` and then of their `time`. Columns are features."""

    topology: Topology  # from the first cell to the last
    segment: Ints
    time: Floats
    weight: Floats  # Σw
    squared_weight: Floats  # Σw²
    mean: Floats
    variance: Floats  # the weighted mean squared distance from `mean`

    @property
    def effective_cells(self) -> float:
        """The number of equally weighted cells that would give as precise a mean."""
        return float(self.weight.sum() ** 2 / self.squared_weight.sum())

    def of_features(self, features: Ints) -> Self:
        """Keep some columns."""
        return replace(self, mean=self.mean[:, features], variance=self.variance[:, features])

    def on(self, lineage: int) -> Mask:
        """Flag the rows on the way to a lineage's end."""
        return self.topology.leads_to[self.segment, lineage]

    def of_lineage(self, lineage: int) -> Self:
        """Make one lineage of those rows."""
        rows, line = self.on(lineage), Topology((Segment((0,), *self.topology.span(lineage)),))
        sums = self.time, self.weight, self.squared_weight, self.mean, self.variance
        return type(self)(line, np.zeros(rows.sum(), np.intp), *(own[rows] for own in sums))

    def gaps(self, time: Floats, lineage: int = 0) -> tuple[Mask, Floats, Floats]:
        """Flag the times in a stretch without cells of over a tenth of the span, and give its two ends."""
        known = self.time[self.on(lineage)]
        after = np.searchsorted(known[1:-1], time) + 1
        start, end = known[after - 1], known[after]
        gap = (end - start > _GAP * np.ptp(self.topology.span())) & (time > start) & (time < end)
        return gap, start[gap], end[gap]


def bin_cells(
    time: Floats,
    values: Any,
    weights: Floats | None = None,
    rows: Ints | None = None,
    topology: Topology | None = None,
) -> Bins:
    """Summarise `values`, a dense or sparse matrix of cells × features. A sparse one stays sparse.

    `weights` has a column for each lineage of the `topology`, and those without any are left out. `time` must
    be finite, and vary on each of the others. If they describe only some rows of `values`, `rows` says which.
    """
    weights = np.ones((len(time), 1)) if weights is None else weights.reshape(len(time), -1)
    topology = (topology or Topology()).spanning(time, weights)
    cells, segment, weights = topology.share_out(time, weights)
    time, rows, (first, last) = time[cells], cells if rows is None else rows[cells], topology.span()
    # A tree gets wider bins, since each of its branches has its own.
    position = _bin_of((time - first) / (last - first), segment, int(_BINS / np.sqrt(len(topology.lineages))))
    weight, squared_weight = (np.bincount(position, terms).astype(float) for terms in (weights, weights**2))
    shares = weights / weight[position]
    centre = np.bincount(position, shares * time)
    offset = time - centre[position]
    spread = np.sqrt(np.bincount(position, shares * offset**2))
    wide = spread > ROUNDING * (last - first)
    offset /= np.where(wide, spread, np.inf)[position]
    mean, slope, variance = _moments(values, rows, position, shares, offset)

    # Two-point Gaussian quadrature: these two times and shares have the first three moments of a bin's
    # times. With the values that its regression line has there, a spline cannot tell them from its cells.
    half_skew = np.bincount(position, shares * offset**2 * offset)[:, None] / 2
    nodes = half_skew + np.sqrt(1 + half_skew**2) * [-1, 1]
    portions = np.where(wide[:, None], 1 / (1 + nodes**2), [1, 0])
    source, side = np.nonzero(portions)
    node, portion = (nodes * wide[:, None])[source, side], portions[source, side]
    with np.errstate(invalid="ignore"):
        mean, slope = mean[source], slope[source]
        mean += np.multiply(slope, node[:, None], out=slope)
    mean[np.isinf(mean)] = np.nan
    segment_of_bin = np.empty(len(weight), np.intp)
    segment_of_bin[position] = segment
    return Bins(
        topology=topology,
        segment=segment_of_bin[source],
        time=np.clip(centre[source] + node * spread[source], first, last),
        weight=weight[source] * portion,
        squared_weight=squared_weight[source] * portion,
        mean=mean,
        variance=variance[source],
    )


def _moments(
    values: Any, rows: Ints, position: Ints, shares: Floats, offset: Floats
) -> tuple[Floats, Floats, Floats]:
    """Regress values on the standardised `offset` in each bin: give the mean, slope and residual variance."""
    n_bins = position.max() + 1
    mean, slope, mean_square = np.zeros((3, n_bins, values.shape[1]))
    per_row = values.nnz / values.shape[0] if sparse.issparse(values) else values.shape[1]
    # Each chunk also costs a pass over the result, so it should not be far smaller.
    step = max(1, int(max(CHUNK_VALUES, mean.size / 2) / max(per_row, 1)))
    with np.errstate(invalid="ignore"):
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            chunk = values[rows[part]].astype(np.float64, copy=False)
            mean += group_sums(chunk, position[part], n_bins, shares[part])
            slope += group_sums(chunk, position[part], n_bins, shares[part] * offset[part])
            squares = chunk.power(2) if sparse.issparse(chunk) else np.square(chunk, out=chunk)
            mean_square += group_sums(squares, position[part], n_bins, shares[part])
        return mean, slope, np.maximum(mean_square - mean**2 - slope**2, 0)


def _bin_of(progress: Floats, segment: Ints, n_bins: int) -> Ints:
    """Cut [0, 1] both into equal widths and into equal numbers of cells, and number the bins in use."""
    thin = np.minimum((progress * n_bins**2).astype(np.intp), n_bins**2 - 1)
    counts = np.bincount(thin)
    by_number = (np.cumsum(counts) - counts) * n_bins // len(progress)
    return renumbered((np.arange(len(counts)) // n_bins + by_number)[thin] + 2 * n_bins * segment)
