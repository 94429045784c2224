"""Summarise cells in narrow bins of time, so that a fit costs the same for any number of cells."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from timeflow.core.arrays import Floats, Ints, Mask

N_BINS = 512
_SLICES_PER_BIN = 256
_GAP = 0.1
_CHUNK_VALUES = 2_000_000


@dataclass(frozen=True)
class Bins:
    """All that a weighted fit needs to know. Rows are bins that hold cells, and columns are features."""

    span: tuple[float, float]  # the times of the first and the last cell
    time: Floats  # the weighted mean time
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

    mean, mean_square = np.zeros((2, len(weight), values.shape[1]))
    per_row = values.nnz / values.shape[0] if sparse.issparse(values) else values.shape[1]
    # Each chunk also costs one pass over the result, so it should not be far smaller.
    step = max(1, int(max(_CHUNK_VALUES, mean.size / 4) / max(per_row, 1)))
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        chunk = values[rows[part]].astype(np.float64, copy=False)
        n = chunk.shape[0]
        average = sparse.csc_array((shares[part], position[part], np.arange(n + 1)), shape=(len(weight), n))
        if sparse.issparse(chunk):
            average = average.tocsr()
            mean += (average @ chunk).toarray()
            mean_square += (average @ chunk.power(2)).toarray()
        else:
            mean += average @ chunk
            mean_square += average @ np.square(chunk, out=chunk)
    with np.errstate(invalid="ignore"):
        mean_square -= mean**2
    variance = np.maximum(mean_square, 0, out=mean_square)
    bin_time = np.clip(per_bin(shares * time), first, last)
    return Bins((first, last), bin_time, weight, per_bin(weights**2), mean, variance)


def _bin_of(progress: Floats, n_bins: int) -> Ints:
    """Cut [0, 1] both into equal widths and into equal numbers of cells, and number the bins in use."""
    n_slices = n_bins * _SLICES_PER_BIN
    thin = np.minimum((progress * n_slices).astype(np.intp), n_slices - 1)
    counts = np.bincount(thin)
    merged = np.arange(len(counts)) // _SLICES_PER_BIN + (np.cumsum(counts) - counts) * n_bins // len(
        progress
    )
    return (np.cumsum(np.bincount(merged, counts) > 0) - 1)[merged][thin]
