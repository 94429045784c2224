"""Bring the matrices that an AnnData may hold into memory."""

from typing import Any

import numpy as np
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse


def in_memory(matrix: Any) -> Any:
    """Load a matrix that may be in a file, or a Dask array. A sparse one stays sparse."""
    if isinstance(matrix, CSRDataset | CSCDataset):
        matrix = matrix.to_memory()
    elif hasattr(matrix, "compute"):
        matrix = matrix.compute()
    return matrix if sparse.issparse(matrix) else np.asarray(matrix)
