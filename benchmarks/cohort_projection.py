"""Measure references. Name any of: halves, transfer, novelty, speed, throughput, memory, cohort."""

import subprocess
import sys
import tempfile
import warnings
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from tasks import ordering_tasks, timed

import timeflow as tf
from timeflow.stats.scores import auc

TIME = "timeflow_pseudotime"


def marrow_halves(seed=0):
    ((_, marrow),) = ordering_tasks(["marrow"])
    first = (np.random.default_rng(seed).random(marrow.n_obs) < 0.5) | (
        marrow.obs_names == marrow.uns["root"]
    )
    return marrow, first


def reference_of(cells):
    return tf.Reference.from_adata(tf.tl.pseudotime(cells, cells.uns["root"], copy=True))


def halves():
    """Project half of the marrow. The reference is the other half, with its own times or the joint fit's."""
    joint, _ = marrow_halves()
    tf.tl.pseudotime(joint, joint.uns["root"])
    attached = ~tf.tl.lineages(joint, copy=True).obs["timeflow_weakly_attached"]

    def agreement(cells, reference):
        placed = tf.tl.project(cells, reference, max_novelty=np.inf, copy=True).obs[TIME]
        return [placed.corr(times, "spearman") for times in (joint.obs[TIME], joint.obs[TIME][attached])]

    rows = []
    for seed in range(5):
        marrow, first = marrow_halves(seed)
        references = reference_of(marrow[first]), tf.Reference.from_adata(joint[first])
        rows.append([score for reference in references for score in agreement(marrow[~first], reference)])
    names = [["fitted alone", "cut from the joint fit"], ["all", f"attached ({attached.mean():.0%})"]]
    print("Spearman's correlation of the projected half with the joint fit, for five splits")
    print(pd.DataFrame(rows, columns=pd.MultiIndex.from_product(names)).round(3).to_string())


def transfer():
    for n_cells in (10_000, 50_000):
        transfer_between(n_cells)


def transfer_between(n_cells):
    """Repeat sections 3.6 and 3.7 of Liarou et al. (2025) on three simulated patients."""

    def scores(adata, donor, own):
        adata = tf.tl.density(adata, reference=donor, copy=True)
        theirs, ours = (cells.obs["timeflow_log_density"] for cells in (adata, own))
        seen = adata.obs["stage"].isin(donor.obs["stage"])
        row = {"density": theirs.corr(ours), "in seen stages": theirs[seen].corr(ours)}
        for method in ("consensus", "paper"):
            tf.tl.pseudotime(adata, adata.uns["root"], method=method)
            lineages = adata.uns["lineages"].values()
            row[method] = np.mean(
                [tf.metrics.ordering(adata, "stage", stages=s)["cell_stage_consistency"] for s in lineages]
            )
        return row

    results = {}
    for shape, n_lineages in {"branching": 4, "linear": 1}.items():
        patients = [
            tf.datasets.simulated_marrow(n_cells, n_lineages=n_lineages, patient=i, rng=i) for i in (1, 2, 3)
        ]
        fitted = [tf.tl.density(adata, copy=True) for adata in patients]
        pairs = permutations(range(3), 2)
        results[f"another patient, {shape}"] = [scores(patients[i], fitted[j], fitted[i]) for i, j in pairs]
    results["a stage missing, linear"] = [
        scores(adata, tf.tl.density(adata[adata.obs["stage"] != stage], copy=True), own)
        for adata, own in zip(patients, fitted, strict=True)
        for stage in adata.obs["stage"].cat.categories
    ]
    print(f"{n_cells:,} cells: correlation with the own log density, and cell stage consistency by method")
    table = pd.concat({name: pd.DataFrame(rows) for name, rows in results.items()})
    print(table.groupby(level=0).agg(["mean", "min"]).round(3).to_string())


def novelty():
    """Leave a population out of one half of the marrow, and look for it in the other."""
    marrow, first = marrow_halves()
    for population in ("NK", "Plasma cell", "Monocyte"):
        absent = marrow.obs["stage"].str.contains(population).to_numpy()
        placed = tf.tl.project(marrow[~first], reference_of(marrow[first & ~absent]), copy=True).obs
        new, known = placed[absent[~first]], placed[~absent[~first]]
        print(
            f"{population}: AUROC {auc(known['timeflow_novelty'], new['timeflow_novelty']):.3f}; flagged "
            f"{new['timeflow_novel'].mean():.0%} and {known['timeflow_novel'].mean():.1%} of the rest; "
            f"kept off {new['timeflow_foreign'].mean():.0%} and {known['timeflow_foreign'].mean():.2%}"
        )


def speed():
    """Time projection and sc.tl.ingest, both warm. ingest maps one label, and no embedding but the PCA."""
    import scanpy as sc

    marrow, first = marrow_halves()
    reference, query = reference_of(marrow[first]), marrow[~first].copy()
    ours = min(timed(tf.tl.project, query, reference)[0] for _ in range(3))
    known, new = (
        AnnData(part.X.copy(), obs=part.obs[["stage"]], var=part.var) for part in (marrow[first], query)
    )
    with warnings.catch_warnings(action="ignore"):
        sc.pp.pca(known)
        sc.pp.neighbors(known)
        theirs = [
            timed(sc.tl.ingest, new.copy(), known, obs="stage", embedding_method="pca")[0] for _ in range(2)
        ]
    print(
        f"marrow, {query.n_obs:,} cells: {ours:.2f} s; ingest {theirs[1]:.1f} s ({theirs[0]:.1f} s at first)"
    )


def throughput():
    """Time the projection of simulated patients, with scaling and four lineages."""
    reference = simulated_reference()
    for n_cells in (10_000, 100_000, 1_000_000):
        patient = tf.datasets.simulated_marrow(n_cells, patient=1, rng=1)
        seconds = min(timed(tf.tl.project, patient, reference)[0] for _ in range(2))
        print(f"{n_cells:,} simulated cells: {seconds:.2f} s, {n_cells / seconds:,.0f} a second")


def cohort(n_files=200):
    """Time the projection of files of 10,000 cells, and their comparison."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from fcs_files import write_fcs

    reference = simulated_reference()
    with tempfile.TemporaryDirectory() as name:
        files = [Path(name, f"P{i}.fcs") for i in range(n_files)]
        for i, file in enumerate(files):
            patient = tf.datasets.simulated_marrow(10_000, patient=i + 1, rng=i)
            write_fcs(file, patient.X, {f"D{j}-A": marker for j, marker in enumerate(patient.var_names)})
        projecting, _ = timed(tf.tl.project_files, files, reference, Path(name, "out"), scale="transformed")
        reading, samples = timed(tf.io.read_summaries, Path(name, "out"))
    number = np.arange(n_files)
    samples.obs = samples.obs.assign(group=number % 2, batch=number // 20, age=20.0 + number % 57)
    comparing, _ = timed(tf.tl.compare, samples, "sample", "group", control="0", covariates=["batch", "age"])
    print(f"{n_files}: projecting {projecting:.1f} s, reading {reading:.2f} s, comparing {comparing:.2f} s")
    samples.obs["healthy"] = number < 12
    scoring, _ = timed(tf.tl.compare, samples, "sample", "healthy", control="True", each_sample=True)
    print(f"Scoring {n_files - 12} of them one by one against 12: {scoring:.1f} s")


def simulated_reference():
    healthy = tf.pp.scale(tf.datasets.simulated_marrow(50_000), copy=True)
    tf.tl.pseudotime(healthy, healthy.uns["root"])
    tf.tl.lineages(healthy)
    return tf.Reference.from_adata(healthy)


def memory():
    """Give the peak memory of timeflow project, in a new process, for FCS files of a million events."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from fcs_files import write_fcs

    # VmHWM starts anew in each program, which ru_maxrss does not.
    peak = "print(*[line for line in open('/proc/self/status') if 'VmHWM' in line], end='')"
    script = f"from timeflow.cli import main; main(); {peak}"
    with tempfile.TemporaryDirectory() as name:
        folder, patient = Path(name), tf.datasets.simulated_marrow(1_000_000, patient=1, rng=1)
        simulated_reference().save(folder / "healthy.tfref")
        files = [folder / f"{i}.fcs" for i in range(30)]
        write_fcs(files[0], patient.X, {f"D{i}-A": marker for i, marker in enumerate(patient.var_names)})
        for file in files[1:]:
            file.hardlink_to(files[0])
        for n_files in (3, 12, 30):
            with tempfile.TemporaryDirectory() as out:
                options = [
                    "--reference",
                    folder / "healthy.tfref",
                    "--out",
                    out,
                    "--scale",
                    "transformed",
                    "--quiet",
                ]
                command = [sys.executable, "-c", script, "project", *files[:n_files], *options]
                seconds, done = timed(subprocess.run, command, check=True, stdout=subprocess.PIPE, text=True)
            print(
                f"{n_files} files: {seconds:.0f} s, peak {int(done.stdout.split()[1]) / 1024:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (halves, transfer, novelty, speed, throughput, memory, cohort)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
