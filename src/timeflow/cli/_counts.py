"""Take raw RNA counts through scanpy's standard steps, and find the genes behind the lineages."""

from __future__ import annotations

import argparse
from functools import partial
from typing import TYPE_CHECKING

import timeflow as tf
from timeflow import keys
from timeflow.cli._journal import Journal

if TYPE_CHECKING:
    from anndata import AnnData

_FEWEST_CELLS = 3
_Z_LIMIT = 10


def holds_counts(adata: AnnData) -> bool:
    """Tell whether ``X`` is the raw counts of genes."""
    from timeflow.data.values import Values  # Here, to keep --help quick.

    return adata.X is not None and Values.read(adata, use_raw=False).form == "counts"


def preprocess(adata: AnnData, options: argparse.Namespace, journal: Journal) -> None:
    """Leave log-normalised values in ``X`` and the counts in a layer, and note each step for the report."""
    import scanpy as sc

    if options.anchors or options.protect or options.target_batch:
        raise ValueError("--anchors, --protect and --target-batch are for cytometry. Leave them out for RNA.")
    if options.keep:
        tf.pp.gate(adata, keep=options.keep)
    n_cells, n_genes = adata.shape
    adata.var_names_make_unique()
    sc.pp.filter_genes(adata, min_cells=_FEWEST_CELLS)
    sc.pp.filter_cells(adata, min_counts=1)
    adata.layers[keys.COUNTS] = adata.X.copy()
    adata.uns.pop("log1p", None)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    steps = {
        "sc.pp.filter_genes": f"kept {adata.n_vars:,} of {n_genes:,} genes, each in {_FEWEST_CELLS}+ cells",
        "sc.pp.filter_cells": f"kept the {adata.n_obs:,} of {n_cells:,} cells that have counts",
        "sc.pp.normalize_total": "scaled each cell to the median number of counts",
        "sc.pp.log1p": f"the counts stay in layers[{keys.COUNTS!r}]",
    }
    if not (options.use_rep or options.markers):
        steps |= _add_components(adata, options.batch_key)
    adata.uns[keys.SCANPY_STEPS] = [f"{name}: {effect}" for name, effect in steps.items()]
    for line in adata.uns[keys.SCANPY_STEPS]:
        journal.say(f"  {line}")


def explain_lineages(adata: AnnData, batch_key: str | None, journal: Journal) -> None:
    """Find the drivers and the modules, if the features are genes and there is something to find."""
    from timeflow.panel.matching import MAX_PANEL

    if adata.n_vars <= MAX_PANEL:
        return
    with journal.step("Finding drivers and modules"):
        tools = [partial(tf.tl.drivers, covariates=batch_key)] if len(tf.get.lineages(adata)) > 1 else []
        for tool in [*tools, partial(tf.tl.modules)]:
            try:
                tool(adata)
            except ValueError as error:
                journal.warn(str(error))


def _add_components(adata: AnnData, batch_key: str | None) -> dict[str, str]:
    """Scale a copy of the variable genes, so that ``X`` stays sparse, and keep its components."""
    import numpy as np
    import scanpy as sc

    from timeflow.data.slots import dense, entry
    from timeflow.data.space import SCANPY_PCS, VARIABLE_GENES

    sc.pp.highly_variable_genes(adata, n_top_genes=min(VARIABLE_GENES, adata.n_vars))
    chosen = adata.var["highly_variable"].to_numpy()
    variable = sc.AnnData(dense(adata.X[:, chosen]))
    steps = {"sc.pp.highly_variable_genes": f"chose {chosen.sum():,} genes"}
    if batch_key:
        variable.obs["batch"] = entry(adata.obs, batch_key, "obs").astype(str).to_numpy()
        tf.pp.align_genes(variable, "batch")
        steps["tf.pp.align_genes"] = (
            f"removed the differences between the batches in {batch_key!r}, for the ordering only"
        )
    sc.pp.scale(variable, max_value=_Z_LIMIT)
    sc.pp.pca(variable, n_comps=min(SCANPY_PCS, min(variable.shape) - 1))
    loadings = np.zeros((adata.n_vars, variable.varm["PCs"].shape[1]))
    loadings[chosen] = variable.varm["PCs"]
    adata.obsm[keys.PCA], adata.varm["PCs"], adata.uns["pca"] = (
        variable.obsm[keys.PCA],
        loadings,
        variable.uns["pca"],
    )
    return steps | {
        "sc.pp.scale": f"to z-scores of at most {_Z_LIMIT}, for the ordering only",
        "sc.pp.pca": f"computed {loadings.shape[1]} components",
    }
