"""Look things up in an AnnData, with errors that say what is there."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow.data.provenance import in_memory
from timeflow.numerics.arrays import Floats
from timeflow.panel.matching import suggest


def require_cells(adata: AnnData) -> None:
    """Refuse an empty AnnData, or a table in its place."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"adata is a {type(adata).__name__}. Use tf.read or anndata.AnnData(table).")
    if adata.n_obs == 0:
        raise ValueError("adata has no cells. Check the filter or gate that made it.")


def entry(slots: Mapping[str, Any] | pd.DataFrame, key: str, where: str) -> Any:
    """Look up ``adata.<where>[key]``, or raise an error that lists what is there."""
    if key not in slots:
        raise KeyError(f"adata.{where} has no {key!r}. {suggest(key, slots.keys())}")
    return slots[key]


def stored_matrix(adata: AnnData, layer: str | None = None) -> Any:
    """Get ``X`` or a layer as an array or a sparse matrix in memory."""
    matrix = adata.X if layer is None else entry(adata.layers, layer, "layers")
    if matrix is None:
        raise ValueError("adata.X is empty. Choose the values with layer= or use_rep=.")
    return in_memory(matrix)


def dense(matrix: Any) -> Floats:
    """Make a row-major float32 array, without a copy if it is one already."""
    return np.ascontiguousarray(matrix.toarray() if sparse.issparse(matrix) else matrix, dtype=np.float32)


def column_names(names: str | Iterable[str] | None) -> list[str]:
    """List one name, several or none."""
    return [names] if isinstance(names, str) else [] if names is None else list(map(str, names))
