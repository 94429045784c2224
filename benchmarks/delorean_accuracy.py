"""DeLorean's accuracy: ``python benchmarks/delorean_accuracy.py [part ...]``.

The parts are ``withheld``, ``counts``, ``coverage``, ``conditions``, ``courses`` and ``paper``. Real
data is read from the folder that TIMEFLOW_DATA names.
"""

import logging
import os
import sys
import time
from pathlib import Path

import anndata
import numpy as np
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV

import timeflow as tf
from timeflow.data.slots import dense
from timeflow.data.values import Values
from timeflow.stats.scores import auc

SEEDS = range(3)
PAPER_SETTINGS = {
    "windram": {"sigma_tau": 3, "length_scale": 18},
    "mcdavid": {"sigma_tau": 0.5, "length_scale": 5, "period": 3},
    "shalek": {"sigma_tau": 1, "length_scale": 5},
}
CAPTURE_KEYS = {"guo": "capture", "kouno": "capture_hour", "endoderm": "time", "myoblast": "time"}
STAGED = ["endoderm_rna", "hesc_flow", "mesc_rna", "deng_rna", "neural_qpcr", "semrau_rna"]
COUNT_DESIGNS = {
    "4,000 counts a cell": {},
    "1,200 counts a cell": {"depth": 1_200},
    "3 batches, named": {"n_batches": 3},
    "3 batches and a cycle, hidden": {"n_batches": 3, "cell_cycle": 1},
    "3 lineages": {"n_lineages": 3},
}
TIME = "delorean_pseudotime"


def load(name, folder="timecourse"):
    if "TIMEFLOW_DATA" not in os.environ:
        sys.exit("Skipped: set TIMEFLOW_DATA to the folder of real data.")
    return anndata.read_h5ad(Path(os.environ["TIMEFLOW_DATA"]) / folder / f"{name}.h5ad")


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


def covered(obs):
    return obs["true_time"].between(obs[f"{TIME}_lower"], obs[f"{TIME}_upper"]).mean()


def ridge(course, captures):
    values = dense(Values.stored(course).logs())
    components = PCA(min(20, values.shape[1]), random_state=0).fit_transform(values)
    return RidgeCV().fit(components, captures).predict(components)


def coverage():
    """Count the truths that lie in their 90% intervals, in courses simulated from the paper's model."""
    for n_cells, n_courses in ((24, 10), (300, 10), (10_000, 5)):
        courses = [tf.datasets.simulated_time_course(n_cells, rng=seed) for seed in range(n_courses)]
        shares = [covered(tf.tl.delorean(course, "hour", copy=True).obs) for course in courses]
        print(f"{n_cells:,} cells, {n_courses} courses: {np.mean(shares):.1%}")


def counts():
    """Compare errors, in hours, on simulated UMI counts."""
    for name, design in COUNT_DESIGNS.items():
        rows = []
        for seed in range(100, 105):
            course = tf.datasets.simulated_count_course(**design, rng=seed)
            tf.tl.delorean(course, "hour", batch_key="batch" if "named" in name else None)
            obs, fates = course.obs, course.obsm.get("delorean_fate_probabilities", np.ones((1, 1)))
            estimates = obs[TIME], ridge(course, obs["hour"]), obs["hour"]
            errors = [np.sqrt(np.mean((estimate - obs["true_time"]) ** 2)) for estimate in estimates]
            rows.append([*errors, covered(obs), fates.shape[1]])
        print(
            "{}: RMSE {:.1f}, ridge {:.1f}, captures {:.1f}; {:.0%} covered; {:.1f} lineages".format(
                name, *np.mean(rows, axis=0)
            )
        )


def conditions():
    """Measure a knockout at half speed, and count how often equal conditions differ."""
    for speed, n_cells, n_runs in ((0.5, 3_000, 10), (0.5, 1_000, 10), (1, 1_000, 100)):
        rows = []
        for seed in range(100, 100 + n_runs):
            course = tf.datasets.simulated_count_course(n_cells, 500, speeds={"WT": 1, "KO": speed}, rng=seed)
            tf.tl.delorean(course, "hour", condition_key="condition", inference="variational")
            rows.append(
                tf.get.conditions(course).loc[0, ["speed", "speed_p_value", "lag_p_value"]].to_numpy(float)
            )
        speeds, *p_values = np.transpose(rows)
        print(
            f"speed {speed}, n={n_cells}: {speeds.min():.3f} to {speeds.max():.3f}; p < 0.05 (speed, lag):",
            np.mean(np.less(p_values, 0.05), axis=1),
        )


def courses():
    """Fit the real courses with no settings."""
    keys = CAPTURE_KEYS | dict.fromkeys(PAPER_SETTINGS, "capture")
    for name, key in keys.items():
        course, start = load(name), time.perf_counter()
        tf.tl.delorean(course, key)
        print(f"{name}: {time.perf_counter() - start:.1f} s; {inference_of(course)}")
    obs = tf.tl.delorean(load("worm", "counts"), "time", copy=True).obs
    print(f"worm: Spearman {spearmanr(obs[TIME], obs['estimated_embryo_time']).statistic:.3f}")


def numbered_courses():
    for name in STAGED:
        course = load(name, "ordering")
        course = course[np.sort(np.random.default_rng(0).permutation(course.n_obs)[:6_000])].copy()
        (stages,) = course.uns["lineages"].values()
        yield name, course, course.obs["stage"].cat.set_categories(stages).cat.codes.to_numpy()
    for name, key in CAPTURE_KEYS.items():
        course = load(name)
        yield name, course, np.unique(course.obs[key], return_inverse=True)[1]


def withheld():
    """Merge capture times in adjacent pairs, and tell the halves apart."""
    means = []
    for name, course, codes in numbered_courses():
        course.obs["merged"] = codes // 2
        tf.tl.delorean(course, "merged")
        pairs = [(codes == 2 * pair, codes == 2 * pair + 1) for pair in range((codes.max() + 1) // 2)]
        estimates = course.obs[TIME].to_numpy(), ridge(course, codes // 2)
        scores = [[auc(times[early], times[late]) for early, late in pairs] for times in estimates]
        means.append(np.mean(scores, axis=1))
        print("{}: {:.3f}, ridge {:.3f}; worst pair {:.2f}".format(name, *means[-1], min(scores[0])))
    print("mean: {:.3f}, ridge {:.3f}".format(*np.mean(means, axis=0)))


if __name__ == "__main__":
    logging.getLogger("timeflow").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (withheld, counts, coverage, conditions, courses, paper)}
    for part in sys.argv[1:] or parts:
        parts[part]()
