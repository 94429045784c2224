"""Resolve ``genes=`` for the time-course tools, without making a sparse matrix dense."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow.access.inputs import dense, expression
from timeflow.access.markers import find_markers
from timeflow.access.scale import require_transformed
from timeflow.core.arrays import Ints, Mask, inspected_rows
from timeflow.core.gp.moments import CaptureMoments, Expression

GeneChoice: TypeAlias = str | Iterable[str] | Mask | None


def find_genes(adata: AnnData, genes: str | Iterable[str] | Mask) -> Ints:
    """Find genes from their names, a boolean mask, or the name of a boolean ``var`` column."""
    if isinstance(genes, str):
        genes = adata.var.get(genes, [genes])
    chosen = genes if isinstance(genes, pd.Series) else pd.Series(list(genes))
    if chosen.empty or not pd.api.types.is_bool_dtype(chosen):
        return np.unique(find_markers(chosen, adata.var_names))
    if len(chosen) != adata.n_vars:
        raise ValueError(f"The mask of genes has {len(chosen):,} entries, for {adata.n_vars:,} genes.")
    if not isinstance(chosen.index, pd.RangeIndex) and not chosen.index.equals(adata.var_names):
        raise ValueError("The mask's index is not adata.var_names. Reindex it, or pass the genes' names.")
    return np.flatnonzero(chosen.to_numpy(dtype=bool, na_value=False))


def choose_genes(matrix: Any, names: pd.Index, captures: Ints, candidates: Ints, most: int) -> Expression:
    """Choose the `most` temporal of the `candidates`, leaving out those that are constant."""
    if len(candidates) == 0:
        raise ValueError("There are no genes to use. Choose at least one.")
    genes = summarised(matrix, captures)
    if len(bad := candidates[np.isnan(genes.moments.mean[candidates])]):
        raise ValueError(
            f"{len(bad):,} genes have NaN or infinite values: {list(names[bad[:10]])}. "
            "Fill the values in, drop those cells, or choose other genes with genes=."
        )
    varying = candidates[genes.moments.varies[candidates]]
    if len(varying) == 0:
        raise ValueError(f"The genes are constant: {list(names[candidates[:10]])}. Choose some that vary.")
    return Expression(genes.matrix, genes.moments, varying[genes.moments[varying].most_temporal(most)])


def summarised(matrix: Any, captures: Ints) -> Expression:
    """Summarise a matrix by capture, choosing none of its genes."""
    matrix = matrix.tocsr() if sparse.issparse(matrix) else np.asarray(matrix)
    return Expression(matrix, CaptureMoments.of(matrix, captures), np.empty(0, dtype=np.intp))


def read_genes(adata: AnnData, captures: Ints, candidates: Ints, most: int, layer: str | None) -> Expression:
    """Apply :func:`choose_genes` to ``X`` or a layer, and refuse values that are not on a log scale."""
    genes = choose_genes(expression(adata, layer), adata.var_names, captures, candidates, most)
    require_transformed(adata, dense(genes.matrix[inspected_rows(adata.n_obs)][:, genes.chosen]), layer)
    return genes
