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


def blood(n_batches, n_cells=600):
    """Five types of cells in the arcsinh of ion counts. Type 1 is the CD8 T cell."""
    rng, n = np.random.default_rng(0), n_batches * n_cells
    positive = np.eye(6, dtype=bool)[1:]
    positive[:2, 0] = True
    kind = rng.integers(0, 5, n)
    ions = np.where(positive[kind], rng.lognormal(4.8, 0.5, (n, 6)), rng.gamma(0.5, 2, (n, 6)))
    adata = anndata.AnnData(np.arcsinh(rng.poisson(ions) / 5).astype(np.float32))
    adata.obs["type"], adata.obs["batch"] = kind, (np.arange(n) // n_cells).astype(str)
    adata.var_names = ["CD3", "CD4", "CD8", "CD19", "CD14", "CD56"]
    return adata


def failed_stain(values, gain=0):
    """Dim a marker of `blood`, or with no gain leave only its background."""
    if gain:
        return np.arcsinh(gain * np.sinh(values))
    return np.random.default_rng(0).choice(values[values < 2], len(values))


def error(values, truth):
    return float(np.sqrt(np.mean((values - truth) ** 2)))
