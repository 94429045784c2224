"""Estimate how much larger or smaller each cell is than the others of its capture, and remove that."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from typing_extensions import override

from timeflow import keys
from timeflow.course.genes import choose_genes
from timeflow.course.moments import row_chunks
from timeflow.data.captures import read_captures
from timeflow.data.slots import dense, stored_matrix
from timeflow.data.steps import COMPONENTS, Draft, Step
from timeflow.data.value_scale import require_transformed
from timeflow.data.values import MAX_FEATURES
from timeflow.numerics.arrays import Floats, Ints, inspected_rows

_FEWEST_GENES = 3


def widely_expressed(matrix: Any) -> Ints:
    """Find the genes of a dense or CSR matrix that are above 0 in more than half of the cells."""
    detected = sum((chunk > 0).sum(axis=0) for _, chunk in row_chunks(matrix))
    return np.flatnonzero(detected > matrix.shape[0] / 2)


def median_offsets(matrix: Any, genes: Ints, captures: Ints, means: Floats) -> Floats:
    """Give each cell's median, over `genes`, of its difference from the `means`, captures × all genes."""
    sizes, means = np.empty(matrix.shape[0]), means[:, genes]
    for rows, chunk in row_chunks(matrix, genes):
        values = chunk.toarray() if sparse.issparse(chunk) else chunk
        sizes[rows] = np.median(values - means[captures[rows]], axis=1)
    return sizes


class CellSizes(Step):
    """Estimate sizes within the captures in ``capture_key``, and subtract them if ``adjust``.

    Nothing carries over from other cells: sizes are always relative to the capture at hand.
    """

    name = "cell_sizes"

    @property
    @override
    def effect(self) -> dict[str, Any]:
        return {"capture_key": self.parameters["capture_key"]} if self.parameters["adjust"] else {}

    @override
    def adapted(self, draft: Draft) -> Self | None:
        return self if self.effect else None

    @override
    def apply(self, draft: Draft) -> None:
        adata, adjust = draft.adata, self.parameters["adjust"]
        captures = read_captures(adata, self.parameters["capture_key"]).codes
        if adjust and sparse.issparse(adata.X) and adata.n_vars > MAX_FEATURES:
            raise ValueError(
                f"Subtracting sizes would make {adata.n_vars:,} sparse genes dense. Keep at most "
                f"{MAX_FEATURES:,} first, such as the highly variable ones, or pass adjust=False."
            )
        values = draft.values if draft.is_changed else stored_matrix(adata)
        genes = choose_genes(values, adata.var_names, captures, np.arange(adata.n_vars), adata.n_vars)
        if not draft.is_changed:
            require_transformed(adata, dense(values[inspected_rows(adata.n_obs)][:, genes.chosen]), None)
        common = np.intersect1d(widely_expressed(genes.matrix), genes.chosen)
        if len(common) < _FEWEST_GENES:
            raise ValueError(
                f"Only {len(common)} varying genes are above 0 in over half of the cells, too few to "
                "tell sizes from. For sparse counts, run sc.pp.normalize_total before sc.pp.log1p instead."
            )
        sizes = draft.obs[keys.CELL_SIZE] = median_offsets(
            genes.matrix, common, captures, genes.moments.means
        )
        if adjust:
            draft.values -= sizes[:, None]
            draft.obsolete |= COMPONENTS
