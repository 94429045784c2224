"""Estimate how much larger or smaller each cell is than the others of its capture."""

from typing import Any

import numpy as np
from scipy import sparse

from timeflow.core.arrays import Floats, Ints
from timeflow.core.gp.moments import row_chunks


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
