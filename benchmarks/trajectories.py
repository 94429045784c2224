"""Simulated linear, branching and horseshoe-shaped trajectories."""

import numpy as np
import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow.datasets._simulation import Branch, measure, place_cells

SHAPES = ("linear", "branching", "horseshoe")
NOISE_LEVELS = (0.04, 0.08, 0.12)


def simulate(shape, n_cells, noise, doublets=0.0, debris=0.0, seed=0):
    if shape != "horseshoe":
        n_lineages = 1 if shape == "linear" else 4
        return tf.datasets.simulated_marrow(
            n_cells, n_lineages=n_lineages, noise=noise, doublets=doublets, debris=debris, rng=seed
        )
    # 20 markers rise and fall out of phase, and after 80% of a cycle the last cells resemble the first.
    phases = 0.8 * np.linspace(0, 1, 2_001)[:, None] + np.arange(20) / 20
    profiles = (0.5 + 0.25 * np.cos(2 * np.pi * phases))[None].astype(np.float32)
    rng = np.random.default_rng(seed)
    fate, time = place_cells([Branch(None, 0, 1)], n_cells, 0, rng)
    values, event = measure(profiles, fate, time, noise, doublets, debris, rng)
    obs = pd.DataFrame(
        {"true_time": np.where(event == 0, time, np.nan)}, index=np.arange(n_cells).astype(str)
    )
    return AnnData(values, obs=obs, uns={"root": obs["true_time"].idxmin()})
