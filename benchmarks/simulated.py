"""Agreement with true time on simulated trajectories, beside DPT and Palantir."""

import itertools

import numpy as np
import pandas as pd
import peers
import tasks  # noqa: F401  (quiets the log)
from trajectories import NOISE_LEVELS, SHAPES, simulate

import timeflow as tf

N_CELLS = 5_000
TIME = "timeflow_pseudotime"


def coverage(adata):
    """Give the share of cells within 1.645 sd of their true time.

    Pseudotime has a scale of its own, so the k-th cell of a lineage truly belongs at its k-th pseudotime.
    """
    obs, expected = adata.obs, []
    for stages in adata.uns.get("lineages", {"all": None}).values():
        cells = obs if stages is None else obs[obs["stage"].isin(stages)]
        expected.append(pd.Series(np.sort(cells[TIME]), cells["true_time"].sort_values().index))
    error = obs[TIME] - pd.concat(expected, axis=1).mean(axis=1)
    return error.abs().le(1.645 * obs[f"{TIME}_sd"]).mean()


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

    return {
        "TimeFlow": spearman(obs, "timeflow_pseudotime"),
        "with doublets and debris": spearman(dirty.obs, "timeflow_pseudotime"),
        "DPT": spearman(obs, "dpt"),
        "Palantir": spearman(obs, "palantir"),
        "coverage of the 90% interval": coverage(clean),
    }


if __name__ == "__main__":
    table = pd.DataFrame({case: score(*case) for case in itertools.product(SHAPES, NOISE_LEVELS)}).T
    table.loc[("mean", ""), :] = table.mean()
    print(table.round(3).to_string())
