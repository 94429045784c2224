"""Simulated counts whose true times and branches stand in for an ordering."""

from functools import cache

import anndata as ad
import numpy as np

import timeflow as tf

CYCLE = ["Pcna", "Mcm2", "Rrm2", "Top2a", "Mki67", "Ccnb1", "Birc5"]


@cache
def _simulated(**settings):
    adata = tf.datasets.simulated_counts(**{"n_cells": 900, "n_genes": 300, "depth": 1_000} | settings)
    adata.obs["timeflow_pseudotime"] = adata.obs["true_time"]
    masks = adata.obsm["timeflow_branch_masks"] = adata.obsm["true_branch_masks"]
    adata.obsm["timeflow_fate_probabilities"] = masks.div(masks.sum(axis=1), axis=0)
    return adata


def counts(**settings):
    return _simulated(**settings).copy()


def found(table, column="p_adjusted"):
    return table[table[column] <= 0.05]


def changes(adata, table):
    """Tell for each row of a ranking whether the gene truly changes in that lineage."""
    return adata.varm["true_changes"].stack().loc[list(zip(table["marker"], table["lineage"], strict=True))]


def principal_components(adata):
    values = np.log1p(adata.X.toarray() / adata.X.sum(axis=1).A * 1_000)
    return np.linalg.svd(values - values.mean(axis=0), full_matrices=False).U


def dividing():
    """Simulate cells in which 60 genes follow a phase strongly, and 100 follow development less."""
    rng = np.random.default_rng(0)
    time, phase = rng.random((2, 500))
    logs = np.zeros((500, 200))
    logs[:, :60] = 5 * phase[:, None] - 2.5
    logs[:, 60:160] = np.outer(time - 0.5, rng.choice([-2, 2], 100))
    adata = ad.AnnData(rng.poisson(5 * np.exp(logs)).astype(np.float32))
    adata.var_names = [*CYCLE, *(f"G{i}" for i in range(200 - len(CYCLE)))]
    adata.obs["true_time"], adata.obs["phase"] = time, phase
    return adata, int((time + phase).argmin())
