"""Simulated batches, for the tests of alignment."""

import anndata
import numpy as np

import timeflow as tf

SLOPES = np.array([0.8, -0.8, 0.6, -0.6, 0.5, -0.5, 0.8, -0.8])


def joined(parts, key="batch"):
    return anndata.concat(parts, label=key, index_unique="-")


def marrow(rng, n_cells=2_000, **obs):
    adata = tf.datasets.simulated_marrow(n_cells, 12, rng=rng)
    adata.obs = adata.obs.assign(**obs)
    adata.layers["truth"] = adata.X.copy()
    return adata


def stained(adata, seed=0):
    """Give each marker a gain and an offset."""
    rng = np.random.default_rng(seed)
    adata.X = (adata.X * rng.uniform(0.75, 1.3, adata.n_vars) + rng.normal(0, 0.05, adata.n_vars)).astype(
        "f4"
    )
    return adata


def line(rng, n_cells=1_000, shift=0.0):
    """Eight markers that rise or fall evenly, with a noise of 0.04."""
    rng = np.random.default_rng(rng)
    time = rng.random(n_cells)
    values = 0.5 + np.outer(time - 0.5, SLOPES) + rng.normal(0, 0.04, (n_cells, 8)) + shift
    adata = anndata.AnnData(values.astype(np.float32), obs={"true_time": time})
    adata.var_names = list("ABCDEFGH")
    return adata


def error(values, truth):
    return float(np.sqrt(np.mean((values - truth) ** 2)))
