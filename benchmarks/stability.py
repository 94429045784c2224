"""How the default ordering of each task changes with the seed, the root, the cells and their order."""

import numpy as np
import pandas as pd
from tasks import ordering_tasks

import timeflow as tf


def order(adata, root, rng=0):
    return tf.tl.pseudotime(adata, root, rng=rng, copy=True).obs["timeflow_pseudotime"]


def agreements(adata, rng):
    root = adata.uns["root"]
    base = order(adata, root)
    first_stage = adata.obs_names[adata.obs["stage"] == adata.obs["stage"][root]]
    kept = (rng.random(adata.n_obs) < 0.8) | (adata.obs_names == root)
    others = {
        "seed": order(adata, root, rng=int(rng.integers(1, 1_000))),
        "root": order(adata, str(rng.choice(first_stage.drop(root)))),
        "80% of cells": order(adata[kept], root),
        "shuffled rows": order(adata[rng.permutation(adata.n_obs)], root),
    }
    return pd.Series({name: base.corr(time, method="spearman") for name, time in others.items()})


if __name__ == "__main__":
    runs = pd.concat(
        {
            (draw, name): agreements(adata, np.random.default_rng(draw))
            for name, adata in ordering_tasks()
            for draw in range(3)
        },
        axis=1,
    ).T
    print("Spearman's correlation with the first run: the median and the least of three draws")
    print(runs.groupby(level=1).agg(["median", "min"]).round(3).to_string())
    print("\nTasks at 0.95 or more, in each draw")
    print((runs >= 0.95).groupby(level=0).sum().to_string())
