"""Agreement with true time on simulated trajectories, beside DPT and Palantir."""

import itertools

import numpy as np
import pandas as pd
import peers
import tasks  # noqa: F401  (quiets the log)
from trajectories import NOISE_LEVELS, SHAPES, simulate

import timeflow as tf

N_CELLS = 5_000


def score(shape, noise):
    clean, dirty = (
        simulate(shape, N_CELLS, noise),
        simulate(shape, N_CELLS, noise, doublets=0.02, debris=0.005),
    )
    for adata in (clean, dirty):
        tf.tl.pseudotime(adata, adata.uns["root"])
    obs, root = clean.obs, clean.obs_names.get_loc(clean.uns["root"])
    obs["dpt"], obs["palantir"] = (
        peers.dpt(clean.X, root),
        peers.palantir(clean.X, root).pseudotime.to_numpy(),
    )

    def spearman(obs, key):
        return obs["true_time"].corr(obs[key].rank(), method="spearman")

    error = (obs["timeflow_pseudotime"].rank() - obs["true_time"].rank()).abs().to_numpy()
    tenths = np.array_split(error[np.argsort(obs["timeflow_pseudotime_sd"].to_numpy())], 10)
    return {
        "TimeFlow": spearman(obs, "timeflow_pseudotime"),
        "with doublets and debris": spearman(dirty.obs, "timeflow_pseudotime"),
        "DPT": spearman(obs, "dpt"),
        "Palantir": spearman(obs, "palantir"),
        "error, most / least uncertain tenth": tenths[-1].mean() / tenths[0].mean(),
    }


if __name__ == "__main__":
    table = pd.DataFrame({case: score(*case) for case in itertools.product(SHAPES, NOISE_LEVELS)}).T
    table.loc[("mean", ""), :] = table.mean()
    print(table.round(3).to_string())
