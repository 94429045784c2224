"""Simulated pre-gated samples of mass and flow cytometry, with three markers that hold only background."""

import numpy as np
import pandas as pd
from anndata import AnnData

import timeflow as tf

BACKGROUND = ["CD19", "CD3", "NK1.1"]
ROOT = "CD43 high, Ly6G low"
# Each gives a background marker's mean, from a generator and the cells' brightest signal.
MASS = {
    "gated": lambda rng, bright: np.where(rng.random(len(bright)) < 0.3, 3, 0.05),
    "sparse": lambda rng, bright: np.full(len(bright), 0.1),
    "a few counts": lambda rng, bright: np.full(len(bright), 2),
    "spillover": lambda rng, bright: 0.2 + 0.005 * bright,
}
# Each gives its measured values, where the detector's noise has a standard deviation of 1.
FLOW = {
    "round zero": lambda rng, bright: rng.normal(size=len(bright)),
    "autofluorescence": lambda rng, bright: rng.normal(1, 1, len(bright)),
    "spreading": lambda rng, bright: rng.normal(0, np.sqrt(1 + bright / 10)),
}
_FLOW_NOISE, _GATE = 60, 4.5


def intensities(kind, n_cells, seed=0, positive=None):
    """Give a table of neutrophils as measured, and their times.

    `positive` gives CD19's signal from a generator and the times: in counts, or in units of the noise.
    """
    rng = np.random.default_rng(seed)
    time = rng.beta(2, 2, n_cells)
    means = {"Ly6G": 15 * 10**time, "CD43": 300 * 10**-time, "CD11b": 10 * 8**time, "Ly6C": 150 * 6**-time}
    means["CD45"] = np.full(n_cells, 40)

    def stained(mean):
        return mean * rng.lognormal(0, 0.4, n_cells)

    def ions(mean):
        return np.maximum(rng.poisson(stained(mean)) - rng.random(n_cells), 0)

    signal = positive(rng, time) if positive else np.zeros(n_cells)
    if kind in FLOW:
        table = {name: stained(mean) + rng.normal(size=n_cells) for name, mean in means.items()}
        table |= {name: FLOW[kind](rng, table["CD43"]) for name in BACKGROUND}
        table["CD19"] += stained(signal)
        return _FLOW_NOISE * pd.DataFrame(table), time
    table = {name: ions(mean) for name, mean in means.items()}
    table = pd.DataFrame(table | {name: ions(MASS[kind](rng, table["CD43"])) for name in BACKGROUND})
    kept = (table[BACKGROUND] < _GATE).all(axis=1) | (kind != "gated")
    table["CD19"] += ions(signal)
    return table[kept], time[kept]


def measured(kind, n_cells, seed=0, positive=None):
    """Give those cells, with ``obs["true_time"]``."""
    table, time = intensities(kind, n_cells, seed, positive)
    adata = AnnData(table.rename(index=str).astype(np.float32))
    adata.obs["true_time"] = time
    if kind in MASS:
        adata.var["channel"] = [f"Yb{mass}Di" for mass in range(168, 168 + adata.n_vars)]
    return adata


def transformed(kind, n_cells, seed=0, positive=None):
    """Give them after their instrument's transform."""
    return tf.pp.transform(measured(kind, n_cells, seed, positive), copy=True)
