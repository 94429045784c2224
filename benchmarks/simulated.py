"""Agreement with true time on simulated trajectories, beside DPT and Palantir."""

import itertools

import pandas as pd
import peers
import tasks  # noqa: F401  (quiets the log)
from scipy.interpolate import make_interp_spline
from trajectories import NOISE_LEVELS, SHAPES, simulate

import timeflow as tf

N_CELLS = 5_000
TIME = "timeflow_pseudotime"


def coverage(adata):
    """Give the share of cells within 1.645 sd of their true time, mapped to our scale along each lineage."""
    obs, expected = adata.obs, []
    for stages in adata.uns.get("lineages", {"all": None}).values():
        cells = obs if stages is None else obs[obs["stage"].isin(stages)]
        means = cells.groupby(pd.qcut(cells["true_time"], 40, labels=False))[["true_time", TIME]].mean()
        expected.append(
            pd.Series(make_interp_spline(*means.to_numpy().T, k=1)(cells["true_time"]), cells.index)
        )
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
