"""What each part of the default ordering adds: each is switched off in turn.

A change is the mean over studies of the paired difference, with its standard error. Each task is also cut to
150 cells, with all stages alike. The last columns count the simulated samples that get their true number of
lineages.
"""

import sys
from contextlib import ExitStack
from unittest.mock import patch

import doubts
import numpy as np
import pandas as pd
from lineages import MASKS, path_f1
from tasks import ordering_tasks

import timeflow as tf
from timeflow.ordering.paths import consensus, refinement
from timeflow.ordering.tree import fates, forest, skeleton, states

MOST_CELLS, FEW_CELLS = 20_000, 150
SAME_STUDY = {"marrow_b": "marrow", "marrow_mono": "marrow", "worm_fork_rna": "worm_rna"}
SAME_STUDY |= {"mouse_b": "mouse_marrow", "mouse_mono": "mouse_marrow"}
measure, place, cost = consensus._Paths.measure, refinement.place_on_curves, consensus.EdgeCost


def with_hitting_time(share):
    def mixed(paths, sources):
        tree, (mean, length) = measure(paths, sources)
        return tree, np.array([length + 2 * share * (mean - length), length])

    return consensus._Paths, "measure", mixed


WITHOUT = {
    "nothing": [],
    "the hitting time": [with_hitting_time(0)],
    "the paths' order": [with_hitting_time(1)],
    "the density": [(consensus, "EdgeCost", lambda *_, power: cost(power=power))],
    "denoising": [(consensus, "_DENOISING", 0)],
    "each lineage's scale": [(refinement, "_to_scale", lambda _, lengths, __: lengths[0])],
    "the curves": [
        (refinement, "place_on_curves", lambda x, time, *rest: (time, *place(x, time, *rest)[1:]))
    ],
    "times across gaps": [(refinement, "_across_gaps", lambda _, lengths: lengths)],
    "parents across gaps": [(skeleton, "_with_gaps", lambda _, squared, __: squared)],
    "rows of islands": [(forest.Forest, "is_series", False)],
    "doublet states": [(states.States, "doublets", property(lambda own: np.zeros(len(own.size), bool)))],
    "spurs": [(fates, "_LEAST_SEPARATION", -np.inf)],
    "a tip's lead in time": [(fates, "_LEAD", np.inf)],
    "merging small populations": [(states, "_FEW_CELLS", 0)],
    "the floor of the noise": [(states, "_NEARBY_SHARE", 0)],
}
FAMILIES = {
    "junk": lambda seed: (tf.datasets.simulated_marrow(4_000, doublets=0.03, debris=0.005, rng=seed), 4),
    "counts": lambda seed: (doubts.counts(seed), 1 + seed % 2),
}


def cut(adata, n_cells, weights=None):
    kept = np.random.default_rng(0).choice(adata.n_obs, min(n_cells, adata.n_obs), replace=False, p=weights)
    return adata[np.union1d(kept, adata.obs_names.get_loc(adata.uns["root"]))].copy()


def fitted(adata):
    tf.tl.pseudotime(adata, adata.uns["root"])
    tf.tl.lineages(adata)
    return adata


def concordance(adata):
    present = adata.obs["stage"].unique()
    stages = {name: [one for one in own if one in present] for name, own in adata.uns["lineages"].items()}
    return tf.metrics.ordering(adata, "stage", stages=stages)["concordance"]


def scores(whole, few):
    branches = len(fitted(whole).uns["lineages"]) > 1
    return {
        "concordance": concordance(whole),
        "of few cells": concordance(fitted(few))
        if few.obs["stage"].value_counts().median() >= 10
        else np.nan,
        "path F1": path_f1(whole, whole.obsm[MASKS]) if branches else np.nan,
    }


if __name__ == "__main__":
    tasks, rows, default = {}, {}, None
    for name, adata in ordering_tasks():
        weights = 1 / adata.obs.groupby("stage", observed=True)["stage"].transform("size").to_numpy(float)
        tasks[name] = cut(adata, MOST_CELLS), cut(adata, FEW_CELLS, weights / weights.sum())
    simulated = {name: [make(seed) for seed in range(8)] for name, make in FAMILIES.items()}
    for part, patches in WITHOUT.items():
        with ExitStack() as stack:
            for target in patches:
                stack.enter_context(patch.object(*target))
            table = pd.DataFrame({name: scores(*task) for name, task in tasks.items()}).T
            right = {
                name: sum(fitted(adata).obsm[MASKS].shape[1] == count for adata, count in samples)
                for name, samples in simulated.items()
            }
        default = table if default is None else default
        change = (table - default).groupby(lambda name: SAME_STUDY.get(name, name)).mean()
        worst = (table - default).min()
        rows[part] = {
            score: f"{change[score].mean():+.3f} ± {change[score].sem():.3f} ({worst[score]:+.2f})"
            for score in table
        } | right
        print(part, table.mean().round(3).to_dict(), file=sys.stderr, flush=True)
    print(pd.DataFrame(rows).T.to_string())
