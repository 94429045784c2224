"""Sum each gene over groups of cells, and tell where along pseudotime enough cells stand behind a profile."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_means, group_sums, within_estimator

CHUNK_VALUES = 2_000_000
ROUNDING = 1e-12  # As a share of a sum of squares.
_OUTER_SHARE, _MOST_OUTER_CELLS = 0.05, 50


def row_chunks(matrix: Any, columns: Ints | None = None) -> Iterator[tuple[slice, Any]]:
    """Yield a dense or CSR matrix, or some `columns`, a few rows at a time, in double precision."""
    n_rows, whole = matrix.shape[0], columns is None or np.array_equal(columns, np.arange(matrix.shape[1]))
    height = max(1, CHUNK_VALUES * n_rows // max(1, matrix.size))
    for start in range(0, n_rows, height):
        rows = slice(start, start + height)
        chunk = (matrix[rows] if whole else matrix[rows][:, columns]).astype(np.float64)
        yield rows, sparse.csr_array(chunk) if sparse.issparse(chunk) else chunk


@dataclass(frozen=True)
class CaptureMoments:
    """The number of cells in each capture, and the mean and variance (``ddof=0``), captures × genes."""

    sizes: Ints
    means: Floats
    variances: Floats

    @classmethod
    def of(cls, matrix: Any, captures: Ints) -> Self:
        """Summarise a dense or CSR matrix. `captures` numbers them from 0, leaving none out.

        A gene with a value that is not finite gets NaN.
        """
        sizes = np.bincount(captures)
        totals = np.zeros((2, len(sizes), matrix.shape[1]))
        for rows, chunk in row_chunks(matrix):
            totals[0] += group_sums(chunk, captures[rows], len(sizes))
            totals[1] += group_sums(chunk * chunk, captures[rows], len(sizes))
        means, squares = np.where(np.isfinite(totals).all(axis=(0, 1)), totals, np.nan) / sizes[:, None]
        return cls(sizes, means, np.maximum(squares - means**2, 0))

    def __getitem__(self, genes: Ints | Mask) -> "CaptureMoments":
        return CaptureMoments(self.sizes, self.means[:, genes], self.variances[:, genes])

    def first(self, n_captures: int | None) -> "CaptureMoments":
        """Keep so many of the captures."""
        return CaptureMoments(self.sizes[:n_captures], self.means[:n_captures], self.variances[:n_captures])

    @property
    def mean(self) -> Floats:
        """The mean of each gene over all cells."""
        return np.average(self.means, axis=0, weights=self.sizes)

    @property
    def between(self) -> Floats:
        """The part of each gene's variance that lies between captures."""
        return np.average((self.means - self.mean) ** 2, axis=0, weights=self.sizes)

    @property
    def variance(self) -> Floats:
        """The variance of each gene over all cells."""
        return self.between + np.average(self.variances, axis=0, weights=self.sizes)

    @property
    def varies(self) -> Mask:
        """Whether each gene varies by more than rounding."""
        return self.variance > ROUNDING * self.mean**2

    def most_temporal(self, n_genes: int) -> Ints:
        """Choose, in their own order, the genes that a one-way ANOVA on the captures ranks highest."""
        return np.sort(np.argsort(-self.between / self.variance, kind="stable")[:n_genes])


@dataclass(frozen=True)
class GroupedGenes:
    """A dense or CSR matrix of cells × genes, its moments, and some `chosen` genes, all of which vary.

    Each cell's row of `offsets`, by its place in `batches`, is to be subtracted. The moments allow for that.
    """

    matrix: Any
    moments: CaptureMoments
    chosen: Ints
    batches: Ints
    offsets: Floats

    @classmethod
    def of(cls, matrix: Any, captures: Ints, batches: Ints | None = None, n_kept: int | None = None) -> Self:
        """Summarise a matrix, choosing none of its genes. The moments are of the first `n_kept` captures.

        Batches are compared within captures only. So a batch that is a whole capture keeps its values.
        """
        matrix, none = matrix.tocsr() if sparse.issparse(matrix) else np.asarray(matrix), np.empty(0, np.intp)
        if batches is None:
            batches, offsets = np.zeros(len(captures), np.int8), np.zeros((1, matrix.shape[1]))
            return cls(matrix, CaptureMoments.of(matrix, captures).first(n_kept), none, batches, offsets)
        n_batches = int(batches.max()) + 1
        pairs, parts = np.unique(captures.astype(np.intp) * n_batches + batches, return_inverse=True)
        (capture, batch), own = np.divmod(pairs, n_batches), CaptureMoments.of(matrix, parts)
        offsets = within_estimator(np.eye(n_batches)[batch], capture, own.sizes) @ own.means
        means = group_means(adjusted := own.means - offsets[batch], capture, own.sizes)
        variances = group_means(own.variances + (adjusted - means[capture]) ** 2, capture, own.sizes)
        moments = CaptureMoments(np.bincount(captures), means, variances).first(n_kept)
        return cls(matrix, moments, none, batches, offsets)

    def of_cells(self, rows: Ints) -> Self:
        """Keep the cells that the moments are of. The `rows` are sorted."""
        if len(rows) == len(self.batches):
            return self
        return replace(self, matrix=self.matrix[rows], batches=self.batches[rows])

    @property
    def origins(self) -> Floats:
        """What centres the chosen genes in each batch."""
        return self.moments.mean[self.chosen] + self.offsets[:, self.chosen]

    def centred(self, rows: Ints) -> Floats:
        """Give the chosen genes of a few cells."""
        values = self.matrix[rows][:, self.chosen]
        return (values.toarray() if sparse.issparse(values) else values) - self.origins[self.batches[rows]]

    def projected(self, loadings: Floats) -> Floats:
        """Multiply the chosen genes of all cells, centred, by genes × features."""
        values = np.empty((self.matrix.shape[0], loadings.shape[1]), np.float32)
        origins = self.origins @ loadings
        for rows, chunk in row_chunks(self.matrix, self.chosen):
            values[rows] = chunk @ loadings - origins[self.batches[rows]]
        return values


def supported(grid: Floats, times: Floats, period: float | None) -> Mask:
    """Leave out both ends of the grid, where unusual cells gather and bend the profiles. A cycle has none."""
    if period is not None:
        return np.ones(len(grid), dtype=bool)
    share = min(_OUTER_SHARE, _MOST_OUTER_CELLS / len(times))
    first, last = np.abs(grid[:, None] - np.quantile(times, [share, 1 - share])).argmin(axis=0)
    return (grid >= grid[first]) & (grid <= grid[last])
