"""Write the golden files of format version 2, from simulated cells.

This ran once, with commit bcf0c3e on the path. Later code must open these files, and never writes them again.
"""

import os
import shutil
import sys
from pathlib import Path

import anndata
import matplotlib
import numpy as np
import scanpy as sc
from sklearn.mixture import GaussianMixture

import timeflow as tf

HERE = Path(__file__).resolve().parent
ROOT = "CD34 high, CD38 low"


def ordered_cells():
    from golden.write_version_1 import write_files
    from workspaces import population, sample, write_workspace

    sheet = write_files("healthy", range(11, 17), 150).assign(batch=["a", "a", "b", "b", "c", "c"])
    adata = tf.read("healthy", sample_sheet=sheet)
    cells = population("Cells", {"FSC-A": (0, 1e6)}, population("Large", {"FSC-A": (53_000, 1e6)}))
    workspace = write_workspace(Path("healthy/gates.wsp"), sample("S11.fcs", cells))
    tf.pp.gate(adata, workspace, keep="Cells", template="S11.fcs")
    shutil.rmtree("healthy")
    tf.pp.compensate(adata)
    tf.pp.clean(adata)
    tf.pp.transform(adata)
    tf.pp.align(adata, "batch")
    tf.pp.scale(adata)
    tf.tl.pseudotime(adata, ROOT, n_neighbors=8)
    tf.tl.lineages(adata)
    tf.tl.embed(adata)
    tf.tl.trends(adata, [*adata.var_names, "FSC-A"])
    tf.tl.trends(adata, "CD34", groupby="group", lineages=False, key_added="grouped")
    tf.tl.compare(adata, "sample", "group", control="well", markers=["CD34"])
    for model in ("maf", "nsf"):
        tf.tl.density(adata, model=model, markers=adata.var_names[:3], key_added=model)
    tf.tl.density(adata, model=GaussianMixture(2, random_state=0), key_added="mixture")
    tf.tl.density(adata, density_key="mixture_log_density", key_added="given")
    tf.tl.pseudotime(adata, ROOT, method="paper", key_added="paper")
    return adata


def projected_cells(sheet):
    adata = tf.read("patients", sample_sheet=sheet)
    tf.tl.project(adata, "reference.tfref")
    tf.tl.trends(adata, ["CD34", "CD38"])
    tf.tl.compare(adata, "sample", "group", control="well", markers=["CD38"])
    tf.tl.density(adata, reference="reference.tfref", key_added="transferred")
    return adata


def genes():
    adata = tf.datasets.simulated_counts(300, 110, n_lineages=2, changing=0.6)
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, n_comps=10)
    tf.tl.pseudotime(adata, adata.obs["true_time"].idxmin(), n_neighbors=8)
    tf.tl.lineages(adata, n_lineages=2)
    tf.tl.trends(adata, adata.var_names[:40])
    tf.tl.drivers(adata)
    tf.tl.modules(adata)
    tf.tl.density(adata, use_rep="X", key_added="wide")  # A flow on a subspace.
    return adata


def branching_course():
    """Give a fitted course, and other cells of it."""
    speeds = {"control": 1, "slow": 0.6}
    cells = tf.datasets.simulated_count_course(700, 300, n_lineages=2, n_batches=2, speeds=speeds)
    cells = cells[:, np.argsort(-cells.X.log1p().toarray().var(axis=0), kind="stable")[:120]]
    new = np.arange(cells.n_obs) % 7 == 0
    course = cells[~new].copy()
    tf.tl.delorean(course, "hour", batch_key="batch", condition_key="condition", n_lineages=2)
    return course, cells[new].copy()


def small_course():
    course = tf.datasets.simulated_time_course(n_cells=40, n_genes=6, cell_size=0.5)
    tf.pp.cell_sizes(course, "hour")
    tf.tl.delorean(course, "hour", n_sweeps=40, n_chains=2, inference="mcmc")
    return course


def main():
    sys.path.insert(0, str(HERE.parent))
    from golden.figures import PLOTS_2, TABLES, drawn, table
    from golden.write_version_1 import write_files

    matplotlib.use("Agg")
    (HERE / "version_2").mkdir()
    os.chdir(HERE / "version_2")

    files = {"ordered": ordered_cells(), "genes": genes(), "course": small_course()}
    tf.Reference.from_adata(files["ordered"]).save("reference.tfref")
    sheet = write_files("patients", range(1, 7), 250)
    files["projected"] = projected_cells(sheet)

    files["branching"], files["placed"] = branching_course()
    tf.Reference.from_adata(files["branching"], key="delorean").save("course.tfref")
    tf.tl.project(files["placed"], "course.tfref")

    tf.tl.project_files("patients", "reference.tfref", "results")
    for path in ("results/cells", "results/fcs"):
        shutil.rmtree(path)
    Path("results/reference.tfref").unlink()
    files["compared"] = tf.io.read_summaries("results", sample_sheet=sheet)
    tf.tl.compare(files["compared"], "sample", "group", control="well", markers=["CD34"])

    for name, adata in files.items():
        adata.write_h5ad(f"{name}.h5ad")
    files = {name: anndata.read_h5ad(f"{name}.h5ad") for name in files}
    plots = {
        f"{name}: {i}": array
        for name, (file, function, arguments) in PLOTS_2.items()
        for i, array in enumerate(drawn(getattr(tf.pl, function)(files[file], **arguments, show=False)))
    }
    np.savez_compressed("plots.npz", **plots)
    tables = {
        f"{name}: {column}": values
        for name, (file, function, arguments) in TABLES.items()
        for column, values in table(getattr(tf.get, function)(files[file], **arguments)).items()
    }
    np.savez_compressed("tables.npz", **tables)


if __name__ == "__main__":
    main()
