"""Resolve ``genes=`` for the time-course tools, without making a sparse matrix dense."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.course.moments import GroupedGenes
from timeflow.data.provenance import RNA
from timeflow.data.slots import dense, stored_matrix
from timeflow.data.value_scale import require_transformed
from timeflow.numerics.arrays import Floats, Ints, Mask, inspected_rows
from timeflow.numerics.counts import are_counts, log_normalised, totals
from timeflow.panel.matching import MAX_PANEL, find_markers
from timeflow.panel.value_scale import looks_like_counts

GeneChoice: TypeAlias = str | Iterable[str] | Mask | None
_CELLS_GLANCED_AT = 100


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


def choose_genes(
    matrix: Any, names: pd.Index, captures: Ints, candidates: Ints, most: int, batches: Ints | None = None
) -> GroupedGenes:
    """Choose the `most` temporal of the `candidates`, leaving out those that are constant."""
    if len(candidates) == 0:
        raise ValueError("There are no genes to use. Choose at least one.")
    genes = GroupedGenes.of(matrix, captures, batches)
    if len(bad := candidates[np.isnan(genes.moments.mean[candidates])]):
        raise ValueError(
            f"{len(bad):,} genes have NaN or infinite values: {list(names[bad[:10]])}. "
            "Fill the values in, drop those cells, or choose other genes with genes=."
        )
    varying = candidates[genes.moments.varies[candidates]]
    if len(varying) == 0:
        raise ValueError(f"The genes are constant: {list(names[candidates[:10]])}. Choose some that vary.")
    return replace(genes, chosen=varying[genes.moments[varying].most_temporal(most)])


def require_log_scale(adata: AnnData, genes: GroupedGenes, layer: str | None) -> None:
    """Refuse chosen genes that still need a transform."""
    require_transformed(adata, dense(genes.matrix[inspected_rows(adata.n_obs)][:, genes.chosen]), layer)


def count_depths(adata: AnnData, layer: str | None) -> Floats | None:
    """Give each cell's total, if ``X`` or the layer holds the raw counts of genes."""
    matrix, files = stored_matrix(adata, layer), adata.uns.get(keys.FILES, {}).get("files")
    if files is not None:
        is_panel = adata.n_vars <= MAX_PANEL and (files["instrument"] != RNA).any()
        if is_panel or files["format"].astype(str).str.startswith("FCS").any():
            return None  # Ion counts and channel numbers are whole too.
    sample = dense(matrix[:: max(1, adata.n_obs // _CELLS_GLANCED_AT)])
    counted = are_counts(sample) and (adata.n_vars > MAX_PANEL or looks_like_counts(sample))
    return totals(matrix) if counted else None


def log_expression(adata: AnnData, layer: str | None, columns: Ints | None = None) -> Any:
    """Read some genes or all, dense or sparse. Raw counts are normalised by depth, and logged."""
    matrix, depths = stored_matrix(adata, layer), count_depths(adata, layer)
    matrix = matrix if columns is None else matrix[:, columns]
    return matrix if depths is None else log_normalised(matrix, depths)
