"""Resolve ``genes=`` for the time-course tools, without making a sparse matrix dense."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.course.moments import GroupedGenes
from timeflow.numerics.arrays import Ints, Mask
from timeflow.panel.matching import find_markers, listed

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


def choose_genes(
    matrix: Any,
    names: pd.Index,
    captures: Ints,
    candidates: Ints,
    most: int,
    batches: Ints | None = None,
    n_kept: int | None = None,
) -> GroupedGenes:
    """Choose the `most` temporal of the `candidates`, in the first `n_kept` captures. None is constant."""
    if len(candidates) == 0:
        raise ValueError("There are no genes to use. Choose at least one.")
    genes = GroupedGenes.of(matrix, captures, batches, n_kept)
    if len(bad := candidates[np.isnan(genes.moments.mean[candidates])]):
        raise ValueError(
            f"{len(bad):,} genes have NaN or infinite values: {listed(list(names[bad]))}. "
            "Fill the values in, drop those cells, or choose other genes with genes=."
        )
    varying = candidates[genes.moments.varies[candidates]]
    if len(varying) == 0:
        raise ValueError(f"The genes are constant: {listed(list(names[candidates]))}. Choose some that vary.")
    return replace(genes, chosen=varying[genes.moments[varying].most_temporal(most)])
