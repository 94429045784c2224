"""Summarise cells in narrow bins of time, so that a fit costs the same for any number of cells."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from timeflow.core.arrays import Floats, Ints, Mask

N_BINS = 256
_SLICES_PER_BIN = 512
_GAP = 0.1
_CHUNK_VALUES = 2_000_000


@dataclass(frozen=True)
class Bins:
    """All that a weighted fit needs to know. Rows are times in order, and columns are features."""

    span: tuple[float, float]  # the times of the first and the last cell
    time: Floats
    weight: Floats  # Σw
    squared_weight: Floats  # Σw²
    mean: Floats
    variance: Floats  # the weighted mean squared distance from `mean`

    @property
    def effective_cells(self) -> float:
        """The number of equally weighted cells that would give as precise a mean."""
        return float(self.weight.sum() ** 2 / self.squared_weight.sum())

    def in_gap(self, time: Floats) -> Mask:
        """Find the times in a stretch without cells that is over a tenth of the span."""
        after = np.searchsorted(self.time[1:-1], time) + 1
        start, end = self.time[after - 1], self.time[after]
        return (end - start > _GAP * (self.span[1] - self.span[0])) & (time > start) & (time < end)


def bin_cells(
    time: Floats, values: Any, weights: Floats | None = None, rows: Ints | None = None, n_bins: int = N_BINS
) -> Bins:
    """Summarise `values`, a dense or sparse matrix of cells × features. A sparse one stays sparse.

    `time` must be finite and vary, and `weights` must be positive. If they describe only some
    rows of `values`, `rows` says which.
    """
    weights = np.ones(len(time)) if weights is None else weights
    rows = np.arange(len(time)) if rows is None else rows
    first, last = float(time.min()), float(time.max())
    position = _bin_of((time - first) / (last - first), n_bins)

    def per_bin(terms: Floats) -> Floats:
        return np.bincount(position, terms).astype(np.float64)

    weight = per_bin(weights)
    shares = weights / weight[position]
    centre = per_bin(shares * time)
    offset = time - centre[position]
    spread = np.sqrt(per_bin(shares * offset**2))
    wide = spread > 1e-9 * (last - first)
    offset /= np.where(wide, spread, np.inf)[position]
    mean, slope, variance = _moments(values, rows, position, shares, offset)

    # Two-point Gaussian quadrature: these two times and shares have the first three moments of a bin's
    # times. With the values that its regression line has there, a spline cannot tell them from its cells.
    half_skew = per_bin(shares * offset**2 * offset)[:, None] / 2
    nodes = half_skew + np.sqrt(1 + half_skew**2) * [-1, 1]
    portions = np.where(wide[:, None], 1 / (1 + nodes**2), [1, 0])
    source, side = np.nonzero(portions)
    node, portion = (nodes * wide[:, None])[source, side], portions[source, side]
    with np.errstate(invalid="ignore"):
        mean = mean[source] + node[:, None] * slope[source]
    return Bins(
        span=(first, last),
        time=np.clip(centre[source] + node * spread[source], first, last),
        weight=weight[source] * portion,
        squared_weight=per_bin(weights**2)[source] * portion,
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
    step = max(1, int(max(_CHUNK_VALUES, mean.size / 2) / max(per_row, 1)))
    with np.errstate(invalid="ignore"):
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            chunk = values[rows[part]].astype(np.float64, copy=False)
            mean += _sum_by_bin(chunk, shares[part], position[part], n_bins)
            slope += _sum_by_bin(chunk, shares[part] * offset[part], position[part], n_bins)
            squares = chunk.power(2) if sparse.issparse(chunk) else np.square(chunk, out=chunk)
            mean_square += _sum_by_bin(squares, shares[part], position[part], n_bins)
        return mean, slope, np.maximum(mean_square - mean**2 - slope**2, 0)


def _sum_by_bin(values: Any, factors: Floats, position: Ints, n_bins: int) -> Floats:
    adder = sparse.csc_array((factors, position, np.arange(len(factors) + 1)), shape=(n_bins, len(factors)))
    return (adder.tocsr() @ values).toarray() if sparse.issparse(values) else adder @ values


def _bin_of(progress: Floats, n_bins: int) -> Ints:
    """Cut [0, 1] both into equal widths and into equal numbers of cells, and number the bins in use."""
    n_slices = n_bins * _SLICES_PER_BIN
    thin = np.minimum((progress * n_slices).astype(np.intp), n_slices - 1)
    counts = np.bincount(thin)
    merged = np.arange(len(counts)) // _SLICES_PER_BIN + (np.cumsum(counts) - counts) * n_bins // len(
        progress
    )
    return (np.cumsum(np.bincount(merged, counts) > 0) - 1)[merged][thin]
