"""Concordance and path F1 with milestones, on the tasks with known stages.

Of each lineage's stages with at least 10 cells, the first, the middle and the last are named by 10 random
cells each, or by half of their cells. The first is the root. The named cells are not scored.
"""

import argparse
from itertools import combinations

import anndata
import numpy as np
import pandas as pd
from lineages import path_f1
from scipy.stats import mannwhitneyu
from tasks import data_folder

import timeflow as tf

NAMED = 10


def drawn(adata, rng, wrong):
    """Name the root and the milestones. If `wrong`, one cell of each is from another stage."""
    stage = adata.obs["stage"].to_numpy(str)
    sizes, cells, routes = pd.Series(stage).value_counts(), {}, {}
    for name, stages in adata.uns["lineages"].items():
        stages = [label for label in stages if sizes.get(label, 0) >= NAMED]
        routes[name] = list(dict.fromkeys([stages[0], stages[len(stages) // 2], stages[-1]]))
        for label in routes[name]:
            if label not in cells:
                cells[label] = rng.choice(
                    np.flatnonzero(stage == label), min(NAMED, sizes[label] // 2), False
                )
    if wrong:
        for label, own in cells.items():
            own[0] = rng.choice(np.flatnonzero(stage != label))
    root = np.unique(np.concatenate([cells[route[0]] for route in routes.values()]))
    milestones = {name: [cells[label].tolist() for label in route[1:]] for name, route in routes.items()}
    return root, milestones, np.concatenate(list(cells.values()))


def concordance(adata, named):
    """Score the stages that have enough cells, on those that were not named."""
    sizes, cells = adata.obs["stage"].value_counts(), adata.obs.drop(adata.obs_names[named])
    times = dict(list(cells.groupby("stage", observed=True)["timeflow_pseudotime"]))
    by_lineage = []
    for stages in adata.uns["lineages"].values():
        pairs = combinations([times[label] for label in stages if sizes.get(label, 0) >= NAMED], 2)
        by_lineage.append(np.mean([mannwhitneyu(b, a).statistic / len(a) / len(b) for a, b in pairs]))
    return np.mean(by_lineage)


def scores(adata, seed):
    row = {}
    for kind in ("unguided", "guided", "a tenth wrong"):
        root, milestones, named = drawn(adata, np.random.default_rng(seed), kind == "a tenth wrong")
        tf.tl.pseudotime(adata, root, milestones=None if kind == "unguided" else milestones)
        row["concordance", kind] = concordance(adata, named)
        if len(adata.uns["lineages"]) > 1:
            tf.tl.lineages(adata)
            row["path F1", kind] = path_f1(adata, adata.obsm["timeflow_branch_masks"])
    return pd.Series(row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", default=["ordering", "trees"])
    parser.add_argument("--draws", type=int, default=3)
    options, tables = parser.parse_args(), {}
    for folder in options.folders:
        for path in sorted((data_folder() / folder).glob("*.h5ad")):
            adata = anndata.read_h5ad(path)
            tables[folder, path.stem] = pd.DataFrame(
                scores(adata, seed) for seed in range(options.draws)
            ).mean()
    table = pd.DataFrame(tables).T
    print(table.round(3).to_string(), table.groupby(level=0).mean().round(4).to_string(), sep="\n\n")
    print(table.mean().round(4).to_string())
