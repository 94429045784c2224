"""How the default ordering of each task changes with the seed, the root, 80% of the cells, and row order."""

import argparse

import numpy as np
import pandas as pd
from tasks import ordering_tasks

import timeflow as tf


def order(adata, root, rng=0):
    adata = tf.tl.density(adata, rng=rng, copy=True)
    tf.tl.pseudotime(adata, root)
    return adata.obs["timeflow_pseudotime"]


def agreements(adata, base, rng, changes):
    root = adata.uns["root"]
    first_stage = adata.obs_names[adata.obs["stage"] == adata.obs["stage"][root]]
    kept = (rng.random(adata.n_obs) < 0.8) | (adata.obs_names == root)
    seed, other_root = int(rng.integers(1, 1_000)), str(rng.choice(first_stage.drop(root)))
    runs = {
        "seed": lambda: order(adata, root, rng=seed),
        "root": lambda: order(adata, other_root),
        "cells": lambda: order(adata[kept], root),
        "rows": lambda: order(adata[rng.permutation(adata.n_obs)], root),
    }
    return pd.Series({change: base.corr(runs[change](), method="spearman") for change in changes})


def projected_half(adata, joint):
    """Order half of the cells, project the rest on them, and compare all with the joint fit."""
    half = (np.random.default_rng(0).random(adata.n_obs) < 0.5) | (adata.obs_names == adata.uns["root"])
    known, new = adata[half].copy(), adata[~half].copy()
    tf.tl.pseudotime(known, adata.uns["root"])
    tf.tl.project(new, tf.Reference.from_adata(known))
    return joint.corr(new.obs["timeflow_pseudotime"], method="spearman")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("changes", nargs="*", default=["seed", "root", "cells", "rows"])
    parser.add_argument("--draws", type=int, default=3)
    options, rows = parser.parse_args(), {}
    for name, adata in ordering_tasks():
        base = order(adata, adata.uns["root"])
        for draw in range(options.draws):
            rows[draw, name] = agreements(adata, base, np.random.default_rng(draw), options.changes)
        if name == "marrow":
            print(f"Half of marrow, projected on the other half: {projected_half(adata, base):.3f}")
    runs = pd.DataFrame(rows).T
    print("Spearman's correlation with the first run: the median and the least of the draws")
    print(runs.groupby(level=1).agg(["median", "min"]).round(3).to_string())
    print("\nTasks at 0.97 or more, in each draw")
    print((runs >= 0.97).groupby(level=0).sum().to_string())
