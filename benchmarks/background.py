"""Pre-gated samples, ordered with and without their background, and dim signals that must not pass for it."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from files_to_order import SURFACE_MARKERS
from tasks import data_folder

import timeflow as tf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import pregated

SEEDS, CELLS = range(1, 6), 6_000
SIGNALS = {
    "0.3% of the cells": lambda rng, time: rng.random(len(time)) < 0.003,
    "30%, unrelated to the other markers": lambda rng, time: rng.random(len(time)) < 0.3,
    "one of two fates": lambda rng, time: (time > 0.5) * (rng.random(len(time)) < 0.5),
}
GATES = {
    "monocytes and GMPs": ["GMP", "CD11b- Monocyte", "CD11bmid Monocyte", "CD11bhi Monocyte"],
    "B cells": ["Pre-B I", "Pre-B II", "Immature B", "Mature CD38mid B", "Mature CD38lo B"],
    "CD4 T cells": ["Naive CD4+ T", "Mature CD4+ T"],
}


def ordered(adata, root, stretched=False):
    adata = tf.pp.scale(adata, stretch_background=stretched, copy=True)
    tf.tl.pseudotime(adata, root, markers=adata.var_names if stretched else None, check_input=False)
    tf.tl.lineages(adata)
    return adata


def background(adata):
    return list(tf.pp.scale(adata, copy=True).uns["timeflow_pp"]["scale"].get("background", []))


def simulated():
    rows = []
    for kind in [*pregated.MASS, *pregated.FLOW]:
        for seed in SEEDS:
            cells = pregated.transformed(kind, CELLS, seed)
            row = {"kind": kind, "found": background(cells) == pregated.BACKGROUND}
            for name, stretched in (("all stretched", True), ("default", False)):
                obs = (adata := ordered(cells, pregated.ROOT, stretched)).obs
                row[f"Spearman, {name}"] = obs["true_time"].corr(obs["timeflow_pseudotime"], "spearman")
                row[f"one lineage, {name}"] = len(tf.get.lineages(adata)) == 1
            rows.append(row)
    print(pd.DataFrame(rows).groupby("kind", sort=False).mean().round(2).to_string())


def is_kept(kind, cells, level, seed):
    adata = pregated.transformed(kind, CELLS, seed, lambda rng, time: level * cells(rng, time))
    return "CD19" not in background(adata)


def dim_signals():
    for kind, unit in (("sparse", "counts"), ("round zero", "standard deviations of the noise")):
        for name, cells in SIGNALS.items():
            least = next(n for n in range(1, 100) if all(is_kept(kind, cells, n, seed) for seed in SEEDS))
            print(f"{name}: a signal in every seed from {least} {unit}")


def real():
    marrow = tf.read(data_folder() / "marrow_fcs", markers=SURFACE_MARKERS.split(","))
    tf.pp.transform(marrow)
    for name, stages in GATES.items():
        rows = np.random.default_rng(0).permutation(np.flatnonzero(marrow.obs["sample"].isin(stages)))
        cells = marrow[rows[:8_000]].copy()
        both = [ordered(cells, {"sample": stages[0]}, stretched) for stretched in (True, False)]
        scores = [tf.metrics.ordering(own, "sample", stages=stages)["concordance"] for own in both]
        print(name, background(cells), np.round(scores, 3), list(tf.get.lineages(both[1])["lineage"]))
    flow = tf.read(data_folder() / "gates/68983.fcs")
    tf.pp.gate(flow, data_folder() / "gates/gating.wsp")
    tf.pp.compensate(flow)
    tf.pp.transform(flow)
    for gate in ("CD4 T cells", "CD8 T cells", "B cells"):
        print(gate, background(tf.pp.gate(flow, keep={"gate": gate}, copy=True)))


if __name__ == "__main__":
    simulated()
    dim_signals()
    real()
