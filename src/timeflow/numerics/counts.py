"""Go from counts to log-normalised values, and back."""

from typing import Any

import numpy as np
from scipy import sparse

from timeflow.numerics.arrays import Floats

_CHUNK_VALUES = 500_000  # Stays in the processor's cache.
ROUNDING = 1e-4  # What single precision leaves of a zero that was scaled.
_COMMON = 0.05  # In a gene that this share of cells has, one count is too usual to have been clipped.
_NEARLY_WHOLE, _LEAST_WHOLE_SHARE = 0.05, 0.8


def are_counts(sample: Floats) -> bool:
    """Tell whether some dense values are whole, not negative, and more than flags."""
    return bool(sample.min() >= 0 and sample.max() > 1 and (sample == np.rint(sample)).all())


def totals(counts: Any) -> Floats:
    """Sum each cell's counts. An empty cell gets 1, so that it can be divided by."""
    return np.maximum(counts @ np.ones(counts.shape[1], np.float32), 1).astype(np.float64)


def log_normalised(counts: Any, depth: Floats, target: float | None = None) -> sparse.csr_matrix:
    """Do as scanpy's ``normalize_total`` and ``log1p``, to any columns of cells with this total `depth`."""
    values = sparse.csr_matrix(counts, dtype=np.float32, copy=True)
    values.data *= np.repeat(
        ((target or np.median(depth)) / depth).astype(np.float32), np.diff(values.indptr)
    )
    np.log1p(values.data, out=values.data)
    return values


def unlogged(log_values: Any, base: float) -> sparse.csr_matrix:
    """Undo ``log1p``."""
    return (sparse.csr_matrix(log_values, dtype=np.float32) * np.float32(np.log(base))).expm1()


def size_factors(amounts: Any) -> Floats:
    """Give each cell's total, relative to the median."""
    return (sizes := totals(amounts)) / np.median(sizes)


def renormalised(log_values: Any, sizes: Floats, base: float) -> sparse.csr_matrix:
    """Divide the amounts behind log-normalised values by each cell's size factor."""
    values, unit = sparse.csr_matrix(log_values, dtype=np.float32, copy=True), np.float32(np.log(base))
    factors = np.repeat(sizes.astype(np.float32), np.diff(values.indptr))
    # An alignment leaves values below 0, which stand for no amount.
    scaled = np.log1p(np.expm1(values.data.clip(0) * unit) / factors) / unit
    values.data = scaled + values.data.clip(max=0)
    return values


def unscaled(z_scores: Any, mean: Floats, std: Floats) -> sparse.csr_matrix:
    """Undo a standardisation of sparse values."""
    from timeflow.numerics.threads import in_threads  # This waits for numba, which reading a file must not.

    z_scores = z_scores.tocsr() if sparse.issparse(z_scores) else z_scores
    (n_cells, n_genes), step = z_scores.shape, max(1, _CHUNK_VALUES // max(1, z_scores.shape[1]))

    def of_chunk(start: int) -> sparse.csr_matrix:
        rows = z_scores[start : start + step]
        values = (rows.toarray() if sparse.issparse(rows) else rows) * std.astype(np.float32)
        values += mean.astype(np.float32)
        kept = np.flatnonzero(~(np.abs(values) < ROUNDING))
        starts = np.searchsorted(kept, n_genes * np.arange(len(values) + 1))
        return sparse.csr_matrix((values.take(kept), kept % n_genes, starts), values.shape)

    return sparse.vstack(in_threads(of_chunk, range(0, max(1, n_cells), step)), format="csr")


def recovered_counts(log_values: Any, base: float) -> sparse.csr_matrix | None:
    """Undo `log_normalised`, taking each cell's least value for one count. None if that gives no counts."""
    counts = sparse.csr_matrix(log_values, dtype=np.float32, copy=True)
    counts.eliminate_zeros()
    if not counts.nnz or not 0 < counts.data.min() <= counts.data.max() < np.log(np.iinfo(np.int32).max):
        return None
    counts.data = np.expm1(counts.data * np.float32(np.log(base)))
    common = np.bincount(counts.indices, minlength=counts.shape[1]) >= _COMMON * counts.shape[0]
    lengths = np.diff(counts.indptr)
    candidates = np.where(common[counts.indices], counts.data, np.inf)
    unit = np.minimum.reduceat(candidates, counts.indptr[:-1][lengths > 0])
    counts.data /= np.repeat(unit, lengths[lengths > 0])
    whole = np.maximum(np.rint(counts.data), 1)
    if np.mean(np.abs(counts.data - whole) < _NEARLY_WHOLE) < _LEAST_WHOLE_SHARE or whole.max() == 1:
        return None
    counts.data = whole
    return counts
