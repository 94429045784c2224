"""DeLorean's accuracy: ``python benchmarks/delorean_accuracy.py [part ...]``.

The parts are ``withheld``, ``counts``, ``coverage``, ``lineages``, ``conditions``, ``genes``,
``stimuli``, ``courses`` and ``paper``. Real data is read from the folder that TIMEFLOW_DATA names.
"""

import logging
import os
import sys
import time
from collections import Counter
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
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
LATER = ["cardiomyocyte", "dendritic_stimuli", "hepatoblast"]
FIRST_SEED = 2_000  # No setting was chosen on these courses.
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
    return "R-hat {max_rhat:.3f}, {n_sweeps} sweeps".format(**fit["diagnostics"])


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


def simulated(n_courses, *sizes, **design):
    for seed in range(FIRST_SEED, FIRST_SEED + n_courses):
        yield tf.datasets.simulated_count_course(*sizes, **design, rng=seed)


def stall(course):
    """Let a tenth of the cells be captured one or two days after their time."""
    hour, rng = course.obs["hour"].to_numpy(), np.random.default_rng(0)
    course.obs["stalled"] = (hour <= 24) & (rng.random(len(hour)) < 1 / 6)
    course.obs["hour"] = np.where(
        course.obs["stalled"], rng.uniform(hour.clip(max=24) + 24, 60) // 12 * 12, hour
    )
    return course


def linger(course):
    """Let 30% of each later capture be cells of the first."""
    hour, rng = course.obs["hour"].to_numpy(), np.random.default_rng(0)
    moved = (hour == 0) & (rng.random(len(hour)) < 1.2 / 2.2)
    course.obs["hour"] = np.where(moved, 12 * rng.integers(1, 5, len(hour)), hour)
    return course[(hour == 0) | (rng.random(len(hour)) < 0.7 / 2.2)].copy()


def persist(course):
    """Let each capture hold cells of its own time and of all earlier ones, in equal parts."""
    stage, rng = course.obs["hour"].to_numpy() // 12, np.random.default_rng(0)
    capture = rng.integers(5, size=len(stage))
    course.obs["hour"] = 12 * capture
    return course[(stage <= capture) & (rng.random(len(stage)) < 1 / (capture + 1))].copy()


def coverage():
    """Count the true times that lie in their 90% intervals."""
    designs = {
        "24 cells": simulated(40, 24),
        "100 cells": simulated(20, 100),
        "2 lineages": simulated(10, 900, 600, depth=3_000, n_lineages=2),
        "3 lineages": simulated(10, 900, 1_500, depth=3_000, n_lineages=3),
        "a spread of 10 h": simulated(10, 1_000, spread=10),
        "a tenth stalled": map(stall, simulated(10, 1_000)),
        "30% stay progenitors": map(linger, simulated(10, 2_500)),
        "all stages persist": map(persist, simulated(10, 5_000)),
        "the paper's model, 24 cells": (
            tf.datasets.simulated_time_course(24, rng=FIRST_SEED + run) for run in range(40)
        ),
        "the paper's model, 10,000 cells": (
            tf.datasets.simulated_time_course(10_000, rng=FIRST_SEED + run) for run in range(5)
        ),
    }
    for name, courses in designs.items():
        rows = []
        for course in courses:
            tf.tl.delorean(course, "hour")
            obs = course.obs
            row = {"covered": covered(obs), "width": (obs[f"{TIME}_upper"] - obs[f"{TIME}_lower"]).mean()}
            row["Spearman"] = spearmanr(obs[TIME], obs["true_time"]).statistic
            if "stalled" in obs:
                stalled, status = obs[obs["stalled"]], tf.metrics.precocity(course)["status"]
                row["stalled covered"] = covered(stalled)
                row["called lagging"] = (status.reindex(stalled.index) == "lagging").mean()
            rows.append(row)
        table = pd.DataFrame(rows)
        print(f"{name}: {table.mean().round(3).to_dict()}; least {table['covered'].min():.2f}", flush=True)


def lineages():
    """Count the lineages that are found, and how often their number is doubted."""
    for n_lineages in (1, 2, 3):
        found = Counter()
        for course in simulated(20, 900, 600, depth=3_000, n_lineages=n_lineages):
            tf.tl.delorean(course, "hour")
            doubted = "number of lineages" in set(tf.get.doubts(course)["kind"])
            found[len(course.uns["delorean"]["course"]["shares"]), "doubted" * doubted] += 1
        print(f"{n_lineages} true: {dict(sorted(found.items()))}", flush=True)


def counts():
    """Compare errors, in hours, on simulated UMI counts."""
    for name, design in COUNT_DESIGNS.items():
        rows = []
        for course in simulated(5, **design):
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
    """Count the 95% intervals of speed and lag that hold the truth."""
    for speed, n_runs in ((0.5, 20), (1, 20), (1.2, 20), (2, 20)):
        rows = []
        for course in simulated(n_runs, 1_000, 500, speeds={"WT": 1, "KO": speed}):
            tf.tl.delorean(course, "hour", condition_key="condition")
            rows.append(tf.get.conditions(course))
        table = pd.concat(rows).dropna(subset="speed")
        print(
            f"speed {speed}: {len(table)} of {n_runs} estimated, {table['speed'].min():.2f} to "
            f"{table['speed'].max():.2f}; speed covered",
            ((table["speed_lower"] < speed) & (speed < table["speed_upper"])).sum(),
            "and lag",
            ((table["lag_lower"] < 0) & (table["lag_upper"] > 0)).sum(),
            flush=True,
        )


def genes():
    """Halve 25 of 500 genes in a slower condition from 24 h on, and count the discoveries at a rate of 5%."""
    for n_changed in (25, 0):
        rows = []
        for course in simulated(20, 1_000, 500, speeds={"WT": 1, "KO": 0.7}):
            values, obs = course.X.toarray(), course.obs
            block = np.ix_((obs["condition"] == "KO") & (obs["hour"] >= 24), range(n_changed))
            values[block] = np.random.default_rng(0).binomial(values[block].astype(int), 0.5)
            course.X = values
            tf.tl.delorean(course, "hour", condition_key="condition")
            found = tf.get.conditions(course, genes=True).query("p_adjusted < 0.05")["gene"]
            true, pace = found.isin(course.var_names[:n_changed]), tf.get.conditions(course).iloc[0]
            rows.append(
                [true.sum(), (~true).sum() / max(len(true), 1), pace.speed_lower < 0.7 < pace.speed_upper]
            )
        line = "{} changed: {:.1f} found, {:.1%} false; speed covered in {:.0%}"
        print(line.format(n_changed, *np.mean(rows, axis=0)), flush=True)


def stimuli():
    """Add a second stimulus to the course of dendritic cells under LPS."""
    both = load("dendritic_stimuli", "courses")
    alone = tf.tl.delorean(both[both.obs["condition"] == "LPS"], "time", copy=True)
    tf.tl.delorean(both, "time", condition_key="condition", control="LPS")
    print("peaks move by at most", (both.var["delorean_peak"] - alone.var["delorean_peak"]).abs().max())
    table = tf.get.conditions(both, genes=True)
    print(table[table["gene"] == "TNF"], (table["p_adjusted"] < 0.05).sum(), "of", len(table), "differ")


def courses():
    """Fit the real courses with no settings."""
    keys = CAPTURE_KEYS | dict.fromkeys(PAPER_SETTINGS, "capture")
    for name, key in keys.items():
        course, start = load(name), time.perf_counter()
        tf.tl.delorean(course, key)
        print(f"{name}: {time.perf_counter() - start:.1f} s; {inference_of(course)}")
        if name == "windram":
            obs = course.obs.rename(columns={"true_hour": "true_time"})
            print(
                f"  Spearman {obs[TIME].corr(obs['true_time'], 'spearman'):.3f}, {covered(obs):.0%} covered"
            )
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
    for name in LATER:
        course = load(name, "courses")
        yield name, course, np.unique(course.obs["time"], return_inverse=True)[1]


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
    for name, part in (("first ten", means[: -len(LATER)]), ("last three", means[-len(LATER) :])):
        print("{}: {:.3f}, ridge {:.3f}".format(name, *np.mean(part, axis=0)))


if __name__ == "__main__":
    logging.getLogger("timeflow").setLevel(logging.ERROR)
    parts = {
        part.__name__: part
        for part in (withheld, counts, coverage, lineages, conditions, genes, stimuli, courses, paper)
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
