"""Measure the errors and the power of tf.tl.compare: python benchmarks/cohort_tests.py [simulated] [mice]."""

import sys

import anndata
import numpy as np
import pandas as pd
from tasks import data_folder

import timeflow as tf
from timeflow.access.summaries import summaries_to_adata, summarise_cells
from timeflow.core.cohort.summary import Summary

N_PATIENTS, N_CELLS = 240, 5_000
BLOCKED = "Neutrophil intermediate"
DESIGNS = {
    "6 against 6": (6, 6),
    "3 against 3": (3, 3),
    "3 against 12": (3, 12),
    "1 against 6": (1, 6),
    "6 pairs": (6, 6),
}


def patient(number, reference, rng, blocked=False):
    """Project a simulated patient. A block doubles one stage's share of the cells."""
    pool = tf.datasets.simulated_marrow(4 * N_CELLS, patient=number, rng=rng)
    inside = (pool.obs["stage"] == BLOCKED).to_numpy()
    n_inside = rng.binomial(N_CELLS, inside.mean() * (1 + blocked))
    rows = [*np.flatnonzero(inside)[:n_inside], *np.flatnonzero(~inside)[: N_CELLS - n_inside]]
    adata = pool[rows].copy()
    tf.tl.project(adata, reference)
    return adata


def summaries(patients):
    """Reduce each patient to a row, as a projection of files does, so that each run is quick."""
    parts = [summarise_cells(a, np.zeros(a.n_obs, int), "timeflow_pseudotime")[0] for a in patients]
    names = [f"P{i}" for i in range(len(parts))]
    return summaries_to_adata(Summary.stack(parts), pd.DataFrame({"sample": names}, index=names), "")


def run(samples, cases, controls, seed, paired=False):
    chosen = samples[[*cases, *controls]].copy()
    chosen.obs["group"] = ["case"] * len(cases) + ["control"] * len(controls)
    chosen.obs["pair"] = [*range(len(cases)), *range(len(controls))]
    tf.tl.compare(chosen, "sample", "group", control="control", pair_key="pair" if paired else None, rng=seed)
    return chosen.uns["timeflow_compare"]


def simulated(n_runs=100):
    rng = np.random.default_rng(0)
    healthy = anndata.concat(
        [tf.datasets.simulated_marrow(5_000, patient=1_000 + i, rng=i) for i in range(4)], index_unique=":"
    )
    tf.tl.pseudotime(healthy, {"stage": "HSC"})
    tf.tl.lineages(healthy)
    reference = tf.Reference.from_adata(healthy)
    n_blocked = N_PATIENTS // 4
    samples = summaries(
        patient(i + 1, reference, rng, i >= N_PATIENTS) for i in range(N_PATIENTS + n_blocked)
    )

    print(f"Without a difference, {n_runs} runs: tests with p ≤ 0.05, and runs with any finding")
    for name, (n_cases, n_controls) in DESIGNS.items():
        rejected, found = [], []
        for seed in range(n_runs):
            drawn = rng.permutation(N_PATIENTS)
            result = run(samples, drawn[:n_cases], drawn[-n_controls:], seed, "pairs" in name)
            rejected.append((result["tests"]["p_value"] <= 0.05).mean())
            found.append(len(result["findings"]) > 0)
        print(f"  {name}: {np.mean(rejected):.1%}, {np.mean(found):.1%}", flush=True)

    stage = healthy.obs[healthy.obs["stage"] == BLOCKED]
    start, end = stage["timeflow_pseudotime"].quantile([0.025, 0.975])
    lineages = ["all cells", stage["timeflow_lineage"].mode()[0]]
    print(f"A block at {start:.2f} to {end:.2f}, {n_runs} runs: the clearest accumulation lies within it")
    for name in ("6 against 6", "3 against 3", "1 against 6"):
        (n_cases, n_controls), located = DESIGNS[name], []
        for seed in range(n_runs):
            cases = N_PATIENTS + rng.permutation(n_blocked)[:n_cases]
            findings = run(samples, cases, rng.permutation(N_PATIENTS)[:n_controls], seed)["findings"]
            best = findings.query("measure == 'abundance' and direction == 'up'").head(1)
            located.append((best["time"].between(start, end) & best["lineage"].isin(lineages)).any())
        print(f"  {name}: {np.mean(located):.1%}", flush=True)


def mice(n_runs=200):
    """Compare infected with mock-infected mice, and then mice that differ in nothing but chance."""
    adata = tf.read(data_folder() / "cohort")
    adata.obs["group"] = np.where(adata.obs["sample"].str.contains("Mock"), "mock", "infected")
    tf.pp.scale(adata)
    tf.tl.pseudotime(adata, {"CD117": "high"})
    tf.tl.lineages(adata)
    tf.tl.compare(adata, "sample", "group", control="mock")
    tests = adata.uns["timeflow_compare"]["tests"]
    print("CD80, infected against mock")
    print(
        tests[tests["marker"].str.endswith("CD80")].drop(columns=["contrast", "measure"]).round(3).to_string()
    )

    # Each mouse keeps its deviation from its own group: in its share of the cells of each bin of time,
    # and in its markers' means there.
    summary, _ = summarise_cells(adata, adata.obs["sample"].cat.codes.to_numpy(), "timeflow_pseudotime")
    names = adata.obs["sample"].cat.categories
    counts, totals, cells = summary.counts, summary.totals, summary.counts[..., None]
    usual_count, usual_mean = counts.mean(axis=0), totals.sum(axis=0) / cells.sum(axis=0).clip(1e-9)
    for group in (names.str.contains("Mock"), ~names.str.contains("Mock")):
        own_mean = totals[group].sum(axis=0) / cells[group].sum(axis=0).clip(1e-9)
        factor = usual_count / counts[group].mean(axis=0).clip(1e-9)
        totals[group] = (totals[group] + cells[group] * (usual_mean - own_mean)) * factor[..., None]
        counts[group] *= factor
    summary.cells[:] = counts[:, 0].sum(axis=1)
    samples = summaries_to_adata(summary, pd.DataFrame({"sample": names}, index=names), "")
    rng = np.random.default_rng(0)
    found = [
        len(run(samples, *np.split(rng.permutation(12), 2), seed)["findings"]) > 0 for seed in range(n_runs)
    ]
    print(f"Without the effect and permuted, {np.mean(found):.1%} of {n_runs} runs find anything")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["simulated", "mice"]:
        {"simulated": simulated, "mice": mice}[part]()
