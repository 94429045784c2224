"""Draw the manual's images: python docs/figures.py [PART ...], with TIMEFLOW_DATA naming the real data.

More are drawn by the part `figure` of benchmarks/cleaning.py, gating.py and alignment.py,
and by explorer.py --figure.
"""

import os
import sys
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc
from PIL import Image

import timeflow as tf

IMAGES = Path(__file__).parent / "images"
TIME, LINEAGE = "timeflow_pseudotime", "timeflow_lineage"


def data(path: str) -> Path:
    """Give the path of some real data."""
    return Path(os.environ["TIMEFLOW_DATA"], path)


def save(name: str, dpi: int = 100) -> None:
    """Save and close the open figure. A palette makes the file a third as large."""
    path = IMAGES / f"{name}.png"
    plt.savefig(path, dpi=dpi)
    plt.close()
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def panels(n: int, width: float, height: float = 3.3) -> np.ndarray:
    """Open a figure with a row of panels."""
    return plt.subplots(1, n, figsize=(width, height), layout="constrained")[1]


def name_lineages(adata: ad.AnnData, markers: dict[str, str]) -> None:
    """Give each name to the lineage that is brightest in its marker."""
    medians = adata.to_df().groupby(adata.obs[LINEAGE], observed=True).median().drop("shared")
    tf.tl.rename_lineages(adata, {medians[marker].idxmax(): name for name, marker in markers.items()})


def files() -> None:
    """Draw mouse lymphocytes after each step of preprocessing."""
    cells = tf.read(data("gates/68983.fcs"))
    steps = {"As read": None, "Compensated and transformed": [tf.pp.compensate, tf.pp.transform]}
    for ax, (title, functions) in zip(panels(2, 7.5), steps.items(), strict=True):
        for step in functions or []:
            step(cells)
        x, y = cells.obs_vector("CD3"), cells.obs_vector("CD19")
        ax.scatter(x, y, s=1, linewidths=0, alpha=0.4)
        ax.set(title=title, xlabel="CD3", ylabel="CD19")
        ax.locator_params(nbins=4)
    save("preprocessing")


def thymus() -> None:
    """Draw mouse thymocytes, from the right root and from a wrong one."""
    cells = tf.datasets.thymus()
    tf.pp.scale(cells)
    tf.tl.density(cells)
    tf.tl.pseudotime(cells, root="CD117 high, CD4 low, CD8 low")
    tf.tl.lineages(cells)
    name_lineages(cells, {"CD4 T": "CD4", "CD8 T": "CD8"})

    figure = plt.figure(figsize=(11, 3.7), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[1, 1.5], wspace=0.03)
    tf.pl.cells(cells, "CD4", "CD8", color=TIME, ax=left.subplots())
    curves = right.subplots(2, 3, sharex=True)
    tf.pl.trends(cells, ["CD44", "CD25", "CD4", "CD8", "CD3", "CD69"], ax=curves)
    left.suptitle("25,000 cells of a mouse thymus", fontweight="bold", fontsize=11)
    right.suptitle("Markers along the two lineages", fontweight="bold", fontsize=11)
    save("overview", dpi=120)

    axes = panels(2, 8.5, 3.5)
    tf.pl.cells(cells, "CD117", "CD44", color=TIME, ax=axes[0])
    tf.pl.paths(cells, markers=["CD4", "CD8"], ax=axes[1])
    save("ordering")
    tf.pl.fates(cells, markers=["CD4", "CD8"], show=False)
    save("fates")
    tf.pl.density(cells, markers=["CD4", "CD8"], show=False)
    save("density")

    wrong = tf.tl.pseudotime(cells, root="CD4 high, CD8 low, CD3 high", key_added="wrong", copy=True)
    tf.tl.lineages(wrong, key_added="wrong")
    rows = plt.figure(figsize=(10, 5.2), layout="constrained").subfigures(2)
    titles = {"timeflow": "From the progenitors", "wrong": "From mature CD4 T cells, by mistake"}
    for row, (key, title) in zip(rows, titles.items(), strict=True):
        axes = row.subplots(1, 3, width_ratios=[1.5, 1, 1])
        tf.pl.lineages(wrong, key=key, ax=axes[0])
        tf.pl.trends(wrong, ["CD117", "CD3"], key=key, ax=axes[1:])
        row.suptitle(title, fontweight="bold", fontsize=11)
    save("wrong_root")


def task(name: str) -> ad.AnnData:
    """Order cells with known stages."""
    cells = ad.read_h5ad(data(f"ordering/{name}.h5ad"))
    tf.tl.pseudotime(cells, root=cells.uns["root"])
    return cells


def marrow() -> None:
    """Draw a human marrow, its monocytes, and the B cells of another."""
    cells = task("marrow")
    tf.tl.lineages(cells)
    tf.pl.lineages(cells, show=False)
    save("lineages")
    tf.pl.populations(cells, show=False)
    save("populations")

    cells = task("marrow_mono")
    stages = list(cells.uns["lineages"]["monocyte"])
    tf.pl.trends(cells, ["CD34", "CD33", "CD11b"], color="stage", stages=stages, show=False)
    save("trends")
    tf.pl.stages(cells, "stage", stages=stages, show=False)
    save("stages")
    tf.pl.distribution(cells, color="stage", stages=stages, show=False)
    save("distribution")
    tf.pl.methods(cells, markers="CD11b", stage_key="stage", stages=stages, show=False)
    save("methods", dpi=90)

    tf.pl.heatmap(task("bcell_cytof"), show=False)
    save("heatmap")


def prepared(cells: ad.AnnData, min_cells: int) -> ad.AnnData:
    """Take the first steps of guides/genes.md."""
    sc.pp.filter_genes(cells, min_cells=min_cells)
    cells.layers["counts"] = cells.X.copy()
    sc.pp.normalize_total(cells)
    sc.pp.log1p(cells)
    cells.raw = cells
    sc.pp.highly_variable_genes(cells, n_top_genes=1_000)
    sc.pp.scale(cells, max_value=10)
    sc.pp.pca(cells)
    return cells


def worm() -> None:
    """Draw the neurons of the worm embryo, by the steps of guides/genes.md."""
    cells = prepared(tf.datasets.worm_embryo(), 50)
    tf.tl.pseudotime(cells, root="embryo_time <= 260")
    tf.tl.lineages(cells)
    tf.pl.lineages(cells, color="cell_type", show=False)
    save("worm_lineages")

    types = cells.obs.groupby(LINEAGE, observed=True)["cell_type"].agg(lambda own: own.mode()[0])
    tf.tl.rename_lineages(cells, types.drop("shared").to_dict())
    tf.tl.trends(cells, covariates="batch")
    tf.pl.trends(cells, ["hlh-4", "odr-7", "lim-4", "ceh-36"], show=False)
    save("drivers", dpi=90)
    tf.tl.modules(cells)
    tf.pl.modules(cells, show=False)
    save("modules", dpi=90)


def pancreas() -> None:
    """Draw the pancreas with the cell cycle left in, and set aside."""
    cells = prepared(ad.read_h5ad(data("counts") / "pancreas.h5ad"), 20)
    resting = cells.obs.query("clusters == 'Ductal'").eval("S_score + G2M_score").idxmin()
    axes = plt.subplots(2, figsize=(8.5, 6.4), layout="constrained")[1]
    for ax, root, ignore in zip(axes, [resting, {"clusters": "Ductal"}], [None, "cell cycle"], strict=True):
        tf.tl.pseudotime(cells, root, ignore=ignore)
        tf.tl.lineages(cells)
        tf.pl.lineages(cells, color="clusters", ax=ax)
    save("pancreas_cycle", dpi=90)
    tf.tl.drivers(cells)
    tf.pl.drivers(cells, n_top=6, show=False)
    save("pancreas_drivers", dpi=90)


def mice() -> None:
    """Draw the marrow of six mice with West Nile virus, and of six mock-infected ones."""
    measured = tf.read(data("cohort"))
    measured.var_names = measured.var["short_name"].replace({"SCA.1": "Sca-1"}).astype(str).to_numpy()
    is_mock = measured.obs["sample"].str.contains("Mock")
    measured.obs["group"] = np.where(is_mock, "mock", "infected")
    mouse = measured.obs["sample"].str.extract(r" (\d)_")[0]
    measured.obs["sample"] = (measured.obs["group"] + " " + mouse).astype("category")
    names = {"Monocyte": "CD115", "Neutrophil": "SA.Bio.Ly6G", "B": "B220", "T and NK": "CD3e"}

    def ordered(cells: ad.AnnData) -> ad.AnnData:
        cells = tf.pp.scale(cells, copy=True)
        tf.tl.pseudotime(cells, root="CD117 high")
        tf.tl.lineages(cells)
        name_lineages(cells, names | {"Eosinophil": "Siglec.F"})
        return cells

    cells = ordered(measured)
    tf.tl.compare(cells, "sample", "group", control="mock")
    tf.pl.compare(cells, kind="shares", show=False)
    save("compare_shares")
    tf.pl.compare(cells, ["Sca-1", "Ly6C"], lineages=["Monocyte"], show=False)
    save("compare")
    tf.pl.compare(cells, kind="map", lineages=["Monocyte", "B"], show=False)
    save("compare_map")

    reference = tf.Reference.from_adata(ordered(measured[is_mock]))
    patient = tf.tl.project(measured[measured.obs["sample"] == "infected 1"], reference, copy=True)
    axes = panels(2, 8.5)
    tf.pl.cells(patient, "Ly6C", "Sca-1", color=LINEAGE, ax=axes[0])
    tf.pl.cells(patient, "Ly6C", "Sca-1", color="timeflow_novel", ax=axes[1])
    save("projection")
    tf.tl.compare(patient, reference=reference)
    tf.pl.compare(patient, ["Sca-1", "Ly6C"], lineages=["Monocyte"], show=False)
    save("compare_patient")


def time_course() -> None:
    """Draw DeLorean's results on the mouse embryo, and on a simulated course."""
    embryo = tf.datasets.mouse_embryo()
    tf.tl.delorean(embryo, "capture")
    axes = plt.figure(figsize=(9.5, 5.6), layout="constrained").subplot_mosaic("tt.;abc")
    tf.pl.lineages(embryo, key="delorean", color="stage", ax=axes["t"])
    tf.pl.profiles(embryo, ["Id2", "Gata4", "Sox2"], ax=[axes[name] for name in "abc"])
    save("delorean_embryo")

    course = tf.datasets.simulated_time_course(n_cells=150)
    tf.tl.delorean(course, "hour", n_genes=30, inference="mcmc")
    tf.pl.capture_times(course, show=False)
    save("gallery_capture_times")
    tf.pl.convergence(course, show=False)
    save("gallery_convergence")
    tf.pl.roughness(course, show=False)
    save("gallery_roughness")


if __name__ == "__main__":
    plt.switch_backend("agg")
    parts = {part.__name__: part for part in (files, thymus, marrow, worm, pancreas, mice, time_course)}
    for name in sys.argv[1:] or parts:
        parts[name]()
