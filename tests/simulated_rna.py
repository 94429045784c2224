"""Simulated counts whose true times and branches stand in for an ordering."""

from functools import cache

import numpy as np

import timeflow as tf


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
