"""DeLorean's accuracy: ``python benchmarks/delorean_accuracy.py [paper] [coverage] [held_out] [pairs]``.

All parts but ``coverage`` read real time courses from the folder that TIMEFLOW_DATA names.
"""

import logging
import os
import sys
from pathlib import Path

import anndata
import numpy as np
from scipy.stats import spearmanr

import timeflow as tf
from timeflow.core.scores import auc

SEEDS = range(5)
PAPER_SETTINGS = {
    "windram": {"sigma_tau": 3, "length_scale": 18},
    "mcdavid": {"sigma_tau": 0.5, "length_scale": 5, "period": 3},
    "shalek": {"sigma_tau": 1, "length_scale": 5},
}
CAPTURE_KEYS = {"guo": "capture", "kouno": "capture_hour", "endoderm": "time", "myoblast": "time"}
TIME = "delorean_pseudotime"


def load(name):
    if "TIMEFLOW_DATA" not in os.environ:
        sys.exit("Skipped: set TIMEFLOW_DATA to the folder of real data.")
    return anndata.read_h5ad(Path(os.environ["TIMEFLOW_DATA"]) / "timecourse" / f"{name}.h5ad")


def inference_of(course):
    fit = course.uns["delorean"]
    if "chains" not in fit:
        return "variational"
    return "R-hat {max_rhat:.3f}, {n_sweeps} sweeps, {n_restarts} restarts".format(**fit["diagnostics"])


def paper_measure(name, course):
    obs, var = course.obs, course.var
    if name == "windram":
        roughness = tf.metrics.roughness(course, n_permutations=2).summary["roughness"]
        return f"Spearman {spearmanr(obs[TIME], obs['true_hour']).statistic:.4f}, roughness {roughness:.3f}"
    if name == "mcdavid":
        error = (100 * (var["delorean_peak"] - 0.5) / 3 - var["cyclebase_peak"] + 50) % 100 - 50
        return f"peak RMSE {np.sqrt((error**2).mean()):.2f}"
    ranks = obs.loc[obs["capture"] == 1, TIME].rank(ascending=False)
    return f"precocious cells rank {ranks[obs['precocious']].tolist()} of {len(ranks)}"


def paper():
    """Repeat the paper's three results, with its settings."""
    for name, settings in PAPER_SETTINGS.items():
        course = load(name)
        genes = course.var["split"] == "fit" if name == "windram" else None
        for seed in SEEDS:
            tf.tl.delorean(course, "capture", genes=genes, rng=seed, **settings)
            print(f"{name}, seed {seed}: {paper_measure(name, course)}; {inference_of(course)}")


def coverage():
    """Count the simulated truths that lie in their 90% intervals."""
    for n_cells, n_courses in ((24, 20), (300, 20), (10_000, 5)):
        for inference in ("auto", "variational"):
            shares, used = [], set()
            for seed in range(n_courses):
                course = tf.datasets.simulated_time_course(n_cells, rng=seed)
                tf.tl.delorean(course, "hour", inference=inference)
                obs = course.obs
                shares.append(obs["true_time"].between(obs[f"{TIME}_lower"], obs[f"{TIME}_upper"]).mean())
                used.add(course.uns["delorean"]["params"]["inference"])
            print(
                f"{n_cells:,} cells, {n_courses} courses, {inference} {sorted(used)}: {np.mean(shares):.1%}"
            )


def held_out():
    """Hold every fourth gene out, and compare its roughness with that along mean expression."""
    for name, key in CAPTURE_KEYS.items():
        course = load(name)
        hidden = np.arange(course.n_vars) % 4 == 3
        seen = course[:, ~hidden].copy()
        tf.tl.delorean(seen, key)
        course.obs[TIME] = seen.obs[TIME]
        test = tf.metrics.roughness(course, capture_key=key, genes=hidden).summary
        by_mean = []
        for sign in (1, -1):
            course.obs["by_mean"] = np.lexsort([sign * seen.X.mean(axis=1), course.obs[key]]).argsort()
            by_mean.append(tf.metrics.roughness(course, "by_mean", genes=hidden, n_permutations=2))
        rival = min(other.summary["roughness"] for other in by_mean)
        line = "roughness {roughness:.3f}, null {null_mean:.3f}, p {p_value:.3f}".format(**test)
        print(f"{name}: {line}, by mean expression {rival:.3f}; {inference_of(seen)}")


def pairs():
    """Merge capture times in adjacent pairs, and tell the halves apart."""
    for seed in range(3):
        scores = []
        for name, key in CAPTURE_KEYS.items():
            course = load(name)
            times, codes = np.unique(course.obs[key], return_inverse=True)
            n_pairs = len(times) // 2
            course, codes = course[codes < 2 * n_pairs].copy(), codes[codes < 2 * n_pairs]
            course.obs["merged"] = times[: 2 * n_pairs].reshape(-1, 2).mean(axis=1)[codes // 2]
            tf.tl.delorean(course, "merged", rng=seed)
            time = course.obs[TIME].to_numpy()
            scores += [auc(time[codes == 2 * pair], time[codes == 2 * pair + 1]) for pair in range(n_pairs)]
        print(f"seed {seed}: mean AUC {np.mean(scores):.3f} over", *(f"{score:.2f}" for score in scores))


if __name__ == "__main__":
    logging.getLogger("timeflow").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (coverage, paper, held_out, pairs)}
    for part in sys.argv[1:] or parts:
        parts[part]()
