"""Lineages and their support on simulated trees and real data, and the automatic root."""

import argparse
import itertools

import numpy as np
import pandas as pd
from anndata import AnnData
from tasks import data_folder, ordering_tasks, timed

import timeflow as tf

BRANCHING = ["marrow", "mouse_marrow", "myeloid_rna", "embryo_blood_qpcr", "mixture_rna", "worm_fork_rna"]
MASKS = "timeflow_branch_masks"
TRUE_CLADES = [
    {"Erythroid", "Megakaryocyte"},
    {"Monocyte", "Dendritic"},
    {"Monocyte", "Dendritic", "Neutrophil"},
    {"Monocyte", "Dendritic", "Neutrophil", "B"},
]


def fitted(adata, root=None, rng=0):
    adata = tf.tl.pseudotime(adata, adata.uns["root"] if root is None else root, rng=rng, copy=True)
    tf.tl.lineages(adata)
    return adata


def best_f1(labels, positive, negative):
    """Score the lineage that matches best. Shared cells count as missed."""
    labels, positive, negative = np.asarray(labels, object), np.asarray(positive), np.asarray(negative)
    scores = []
    for name in set(labels[pd.notna(labels)]) - {"shared"}:
        hits = np.sum(labels[positive] == name)
        scores.append(2 * hits / (hits + np.sum(labels[negative] == name) + positive.sum()))
    return max(scores)


def simulated():
    for n_lineages in (1, 2, 4, 6):
        common = np.array([0.45, 0.2, 0.12, 0.15, 0.04][: n_lineages - 1])
        shares = [*(0.99 * common / max(common.sum(), 1e-9)), 0.01]
        rows = []
        for seed in range(10):
            adata = fitted(
                tf.datasets.simulated_marrow(20_000, n_lineages=n_lineages, shares=shares, rng=seed)
            )
            truth, labels = adata.obs["lineage"], adata.obs["timeflow_lineage"]
            f1 = [
                best_f1(labels, truth == name, truth.notna() & (truth != name))
                for name in truth.cat.categories
            ]
            sizes = truth.value_counts(sort=False)
            right = adata.obsm["timeflow_branch_masks"].shape[1] == n_lineages
            rows.append((right, np.average(f1, weights=sizes), np.mean(f1), f1[-1]))
        right, by_cell, by_lineage, last = np.mean(rows, axis=0)
        print(
            f"{n_lineages} lineages: the right number in {right * 10:.0f} of 10 seeds; "
            f"F1 {by_cell:.3f} over cells, {by_lineage:.3f} over lineages, {last:.3f} for the rarest"
        )


def thymus():
    adata = tf.read(data_folder() / "originals" / "sample_masscyt.fcs")
    cd4, cd8, cd3 = (adata.obs_vector(marker) for marker in ("CD4", "CD8", "CD3"))
    gates = [(cd3 > 3) & (cd4 > 2.5) & (cd8 < 1.5), (cd3 > 3) & (cd8 > 2.5) & (cd4 < 1.5)]
    adata.obs["stage"] = np.select(gates, ["CD4", "CD8"], "other")
    tf.pp.scale(adata)
    return adata


def path_f1(adata, masks):
    """Score how well some mask holds all stages of each known lineage, and no others. Stages weigh alike."""
    stage = adata.obs["stage"].to_numpy(str)
    shares = (
        pd.DataFrame(np.asarray(masks))
        .groupby(stage)
        .mean()[pd.Series(stage).value_counts().sort_index() >= 10]
    )
    owns = [shares.index.isin(stages) for stages in adata.uns["lineages"].values()]
    return np.mean([(2 * shares[own].sum() / (own.sum() + shares.sum())).max() for own in owns])


def real():
    rows = {}
    for name, adata in ordering_tasks(BRANCHING):
        adata = fitted(adata)
        support = tf.get.lineages(adata)["support"]
        rows[name] = path_f1(adata, adata.obsm[MASKS]), len(support), (support >= 0.8).sum()
    table = pd.DataFrame(rows, ["path F1", "lineages", "supported"]).T
    print(table.round(3).to_string(), f"\nmean path F1: {table['path F1'].mean():.3f}")
    adata = fitted(thymus(), {"CD117": "high"})
    stage, labels = adata.obs["stage"], adata.obs["timeflow_lineage"]
    scores = [
        best_f1(labels, stage == one, stage == other) for one, other in (("CD4", "CD8"), ("CD8", "CD4"))
    ]
    print(f"thymus: F1 {np.round(scores, 3)}, support {tf.get.lineages(adata)['support'].round(2).tolist()}")


def rivals():
    import peers

    for name, adata in ordering_tasks(BRANCHING):
        # The peers take too long on more cells than this.
        is_root = adata.obs_names == adata.uns["root"]
        adata = adata[is_root | (np.random.default_rng(0).random(adata.n_obs) < 10_000 / adata.n_obs)]
        for peer, find in peers.BRANCH_MASKS.items():
            try:
                masks = find(np.array(adata.X), adata.obs_names.get_loc(adata.uns["root"]))
            except Exception as error:
                print(f"{name}, {peer}: {error!r}")
            else:
                print(
                    f"{name}, {peer}: path F1 {path_f1(adata, masks):.3f}, {masks.shape[1]} lineages",
                    flush=True,
                )


def supported_branches(adata):
    """List the supported branches but the trunks, each as the set of its lineages."""
    tree = tf.get.tree(adata)
    tree = tree[(tree["support"] >= 0.8) & ((tree["parent"] >= 0) | (tree["lineages"].map(len) == 1))]
    return [set(names) for names in tree["lineages"]]


def truth():
    """Count the supported branches that simulated trees really have."""
    kinds = {
        "plain": {},
        "doublets": {"doublets": 0.03, "debris": 0.005},
        "200 cells": {"n_cells": 200},
        "gaps": {},
    }
    gaps = [("B ", 0.3, 0.8), ("", 0.5, 0.7), ("", 0.15, 0.35), ("Er", 0.2, 0.7)]
    for kind, options in kinds.items():
        verdicts, whole = [], []
        for seed, n_lineages in itertools.product(range(4), (3, 4, 6)):
            settings = {"n_cells": 3_000, "noise": 0.05 + 0.02 * seed, "rng": 100 + seed} | options
            adata = tf.datasets.simulated_marrow(n_lineages=n_lineages, **settings)
            if kind == "gaps":
                prefix, *times = gaps[seed]
                adata = adata[
                    ~(adata.obs["stage"].str.startswith(prefix) & adata.obs["true_time"].between(*times))
                ]
            adata = fitted(adata)
            ends = (
                tf.get.lineages(adata).set_index("lineage")["cell"].map(adata.obs["lineage"].astype(object))
            )
            ends = ends.mask(ends.duplicated())
            true = [{end} for end in ends.dropna()] + [clade & set(ends) for clade in TRUE_CLADES]
            these = [set(ends[list(branch)]) in true for branch in supported_branches(adata)]
            verdicts, whole = verdicts + these, [*whole, all(these)]
        print(
            f"{kind}: {sum(verdicts)} of {len(verdicts)} are true, all in {sum(whole)} of {len(whole)} trees"
        )


def recurrence(n_draws=3):
    """Count the supported branches that come again in a random 80% of the cells."""
    for name, data in ordering_tasks(BRANCHING):
        adata, again = fitted(data), []
        for draw in range(n_draws):
            kept = np.random.default_rng(draw).random(data.n_obs) < 0.8
            part = fitted(data[kept | (data.obs_names == data.uns["root"])])
            # Two lineages are the same if each is the other's best match in the cells that are theirs alone.
            table = pd.crosstab(adata.obs["timeflow_lineage"], part.obs["timeflow_lineage"])
            table = table.drop(index="shared", columns="shared", errors="ignore")
            best = table.idxmax(axis=1)
            match = {old: new for old, new in best.items() if table[new].idxmax() == old and table[new][old]}
            branches = [set(names) & set(match.values()) for names in tf.get.tree(part)["lineages"]]
            again += [{match.get(one) for one in branch} in branches for branch in supported_branches(adata)]
        print(f"{name}: supported branches came again in {sum(again)} of {len(again)} cases", flush=True)


def automatic_root():
    rows = {}
    for name, adata in ordering_tasks():
        depth = 1 if name == "flow_mono" else 2
        early = {stage for stages in adata.uns["lineages"].values() for stage in stages[:depth]}
        for named in (True, False):
            bare = AnnData(adata.X, var=adata.var[[]] if named else None)
            try:
                tf.tl.pseudotime(bare, "auto", method="paper", weights="euclidean", n_neighbors=15)
            except ValueError as refusal:
                outcome = "refused: " + str(refusal).split(": ")[1][:45]
            else:
                stage = adata.obs["stage"].iloc[int(bare.uns["timeflow"]["roots"][0])]
                outcome = f"{'right' if stage in early else 'WRONG'}: {stage}"
            rows.setdefault(name, {})["with names" if named else "without"] = outcome
    print(pd.DataFrame(rows).T.to_string())


def speed():
    fitted(tf.datasets.simulated_marrow(5_000))
    for n_cells in (100_000, 1_000_000):
        adata = tf.datasets.simulated_marrow(n_cells)
        before, after = timed(tf.tl.pseudotime, adata, adata.uns["root"])[0], timed(tf.tl.lineages, adata)[0]
        found = adata.obsm["timeflow_branch_masks"].shape[1]
        print(f"{n_cells:,} simulated cells: pseudotime {before:.1f} s, {found} lineages in {after:.1f} s")


CASES = {
    "simulated": simulated,
    "real": real,
    "rivals": rivals,
    "truth": truth,
    "recurrence": recurrence,
    "root": automatic_root,
    "speed": speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {list(CASES)}")
    for case in parser.parse_args().cases or ["simulated", "real", "truth", "recurrence", "root", "speed"]:
        CASES[case]()
