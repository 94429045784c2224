"""Draw the images of gallery.md from simulated cells: python docs/gallery.py."""

from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import pandas as pd
import scanpy as sc

import timeflow as tf

IMAGES = Path(__file__).parent / "images"


def save(name: str) -> None:
    """Save and close the open figure."""
    plt.savefig(IMAGES / f"gallery_{name}.png", dpi=90, pil_kwargs={"optimize": True})
    plt.close()


def one_lineage() -> None:
    """Draw the neutrophils of three simulated patients, one of whom has less CD16."""
    patients = {
        f"P{i + 1}": tf.datasets.simulated_marrow(3_000, n_lineages=1, patient=i, rng=i) for i in range(3)
    }
    stages = patients["P1"].uns["lineages"]["Neutrophil"]
    patients["P3"].X[:, patients["P3"].var_names == "CD16"] *= 0.7
    cells = ad.concat(patients, label="sample", index_unique="-")
    cells.uns["iroot"] = cells.obs["true_time"].argmin()
    tf.tl.pseudotime(cells)
    tf.tl.pseudotime(cells, method="paper", key_added="paper")
    sc.tl.diffmap(cells, neighbors_key="timeflow")
    sc.tl.dpt(cells, neighbors_key="timeflow")

    tf.pl.trends(cells, ["CD34", "CD15", "CD16"], color="stage", stages=stages, show=False)
    save("trends")
    tf.pl.trends(cells, ["CD34", "CD15", "CD16"], groupby="sample", show=False)
    save("trends_samples")
    tf.pl.distribution(cells, color="stage", show=False)
    save("distribution")
    tf.pl.methods(cells, markers="CD15", stage_key="stage", stages=stages, show=False)
    save("methods")


def three_lineages() -> None:
    """Draw a branching marrow."""
    marrow = tf.datasets.simulated_marrow(60_000, n_lineages=3)
    lineages = marrow.uns["lineages"]
    tf.tl.pseudotime(marrow, root=marrow.uns["root"])

    tf.pl.trends(marrow, ["CD15", "CD71", "CD19"], color="stage", stages=lineages, show=False)
    save("trends_lineages")
    tf.pl.stages(marrow, "stage", stages=lineages, show=False)
    save("stages")
    tf.pl.heatmap(marrow, color="stage", stages=lineages, show=False)
    save("heatmap")
    tf.pl.paths(marrow, color="stage", show=False)
    save("paths")
    tf.pl.density(marrow, show=False)
    save("density")
    tf.tl.lineages(marrow)
    tf.pl.lineages(marrow, color="stage", show=False)
    save("lineages")


def overview() -> None:
    """Draw the README's figure. Lineages are found without labels, and then named after their cells."""
    marrow = tf.datasets.simulated_marrow(100_000)
    tf.tl.pseudotime(marrow, root={"CD34": "high", "CD38": "low"})
    tf.tl.lineages(marrow)
    names = pd.crosstab(marrow.obs["timeflow_lineage"], marrow.obs["lineage"]).idxmax(axis=1).drop("shared")
    tf.tl.rename_lineages(marrow, names.to_dict())

    markers = ["CD34", "CD38", "CD15", "CD71", "CD19", "CD14"]
    figure = plt.figure(figsize=(11, 3.6), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[1, 1.45], wspace=0.03)
    tree, curves = left.subplots(), right.subplots(2, 3, sharex=True, sharey=True)
    tf.pl.lineages(marrow, ax=tree)
    tf.pl.trends(marrow, markers, ax=curves)
    for panel, marker in zip(curves.flat, markers, strict=True):
        panel.set(xlabel="", ylabel="", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        panel.set_title(marker, fontsize=10, pad=3)
        if panel.get_legend():
            panel.get_legend().remove()
    for panel in (tree, curves[1, 1]):
        panel.set_xlabel("pseudotime", fontsize=10)
    left.suptitle("Lineages of 100,000 simulated marrow cells", fontweight="bold", fontsize=11)
    right.suptitle("Markers along each lineage", fontweight="bold", fontsize=11)
    figure.savefig(IMAGES / "overview.png", dpi=150, pil_kwargs={"optimize": True})
    plt.close()


def time_course() -> None:
    """Draw DeLorean's results."""
    course = tf.datasets.simulated_time_course(n_cells=150)
    tf.tl.delorean(course, "hour", n_genes=30)

    tf.pl.profiles(course, ["gene_1", "gene_2", "gene_3"], show=False)
    save("profiles")
    tf.pl.capture_times(course, show=False)
    save("capture_times")
    tf.pl.convergence(course, show=False)
    save("convergence")
    tf.pl.roughness(course, show=False)
    save("roughness")


def cohort() -> None:
    """Draw six patients whose neutrophils stall, against six healthy donors."""
    parts = {}
    for i in range(12):
        pool = tf.datasets.simulated_marrow(8_000, n_lineages=1, patient=i + 1, rng=i)
        stalled = (pool.obs["stage"] == "Neutrophil intermediate") & (i >= 6)
        parts[f"P{i}"] = pool[stalled | pool.obs_names.isin(pool.obs_names[:4_000])].copy()
        parts[f"P{i}"].obs["diagnosis"] = "stalled" if i >= 6 else "healthy"
        parts[f"P{i}"].X[:, pool.var_names == "CD16"] *= 0.85 if i >= 6 else 1
    cells = ad.concat(parts, label="sample", index_unique="-")
    tf.tl.pseudotime(cells, {"stage": "HSC"})
    tf.tl.compare(cells, "sample", "diagnosis")
    tf.pl.compare(cells, ["CD16", "CD34"], show=False)
    save("compare")
    tf.tl.compare(cells, "sample", "diagnosis", each_sample=True)
    tf.pl.compare(cells, ["CD16", "CD34"], contrast="P7", show=False)
    save("compare_patient")


if __name__ == "__main__":
    plt.switch_backend("agg")
    overview()
    one_lineage()
    three_lineages()
    time_course()
    cohort()
