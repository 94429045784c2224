"""Lineages on simulated trees and real data, and the automatic root."""

import argparse

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.metrics import adjusted_rand_score
from tasks import data_folder, ordering_tasks, timed

import timeflow as tf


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


def contrasts(name, adata):
    """Yield each scored lineage's name, positives and negatives."""
    stage = adata.obs["stage"]
    if name == "thymus":
        yield "CD4", stage == "CD4", stage == "CD8"
        yield "CD8", stage == "CD8", stage == "CD4"
    elif name == "myeloid_rna":
        yield "erythroid", stage == "Erythrocyte", stage.isin(["Monocytes", "Neutrophils"])
    else:
        for lineage in ("B", "monocyte"):
            stages = list(adata.uns["lineages"][lineage])
            yield lineage, stage.isin(stages[-2:]), ~stage.isin(stages)


def real(with_palantir=True):
    for name, data in [*ordering_tasks(["marrow", "mouse_marrow", "myeloid_rna"]), ("thymus", thymus())]:
        adata, again = (fitted(data, {"CD117": "high"} if name == "thymus" else None, rng) for rng in (0, 1))
        labels = {"TimeFlow": adata.obs["timeflow_lineage"]}
        if with_palantir:
            import peers

            root = adata.obs_names.get_loc(adata.uns["timeflow"]["roots"][0])
            labels["Palantir"] = peers.palantir(adata.X, root).branch_probs.idxmax(axis=1)
        agreement = adjusted_rand_score(*(a.obs["timeflow_lineage"].cat.codes for a in (adata, again)))
        print(f"{name}: {list(adata.obsm['timeflow_branch_masks'])}\n  two seeds' ARI: {agreement:.3f}")
        for lineage, positive, negative in contrasts(name, adata):
            print(
                f"  {lineage} F1:", *(f"{k} {best_f1(v, positive, negative):.3f}" for k, v in labels.items())
            )
        if name == "marrow":
            for kind in ("T", "B", "Monocyte"):
                cells = adata.obs["stage"].astype(str).str.contains(rf" {kind}$")
                print(f"  weak: {adata.obs['timeflow_weakly_attached'][cells].mean():.1%} of {kind}")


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
    "real-quick": lambda: real(False),
    "root": automatic_root,
    "speed": speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {list(CASES)}")
    for case in parser.parse_args().cases or ["simulated", "real", "root", "speed"]:
        CASES[case]()
