"""Write the golden files of format version 1, from simulated cells.

This ran once, with commit ceeaea7 on the path, changed only so that summaries keep the relative paths that
they are given. Later code must open these files, and never writes them again.
"""

import os
import shutil
import sys
from pathlib import Path

import anndata
import matplotlib
import numpy as np
import pandas as pd

import timeflow as tf

HERE = Path(__file__).resolve().parent
ROOT = {"CD34": "high", "CD38": "low"}


def write_files(folder, numbers, n_cells):
    from cohorts import write_raw

    Path(folder).mkdir()
    for number in numbers:
        cells = tf.datasets.simulated_marrow(n_cells, 8, n_lineages=2, patient=number, rng=number)
        write_raw(Path(folder, f"S{number}.fcs"), cells)
    return pd.DataFrame({"file": [f"S{n}" for n in numbers], "group": ["well", "ill"] * (len(numbers) // 2)})


def ordered_cells():
    adata = tf.read("healthy", sample_sheet=write_files("healthy", range(11, 17), 150))
    shutil.rmtree("healthy")
    tf.pp.compensate(adata)
    tf.pp.transform(adata)
    tf.pp.scale(adata)
    tf.tl.pseudotime(adata, ROOT, n_neighbors=8)
    tf.tl.lineages(adata)
    tf.tl.trends(adata, [*adata.var_names, "FSC-A"])
    tf.tl.trends(adata, "CD34", groupby="group", lineages=False, key_added="grouped")
    tf.tl.compare(adata, "sample", "group", control="well", markers=["CD34"])
    for model in ("maf", "nsf"):
        tf.tl.density(adata, model=model, markers=adata.var_names[:3], key_added=model)
    tf.tl.pseudotime(adata, ROOT, method="paper", key_added="paper")
    return adata


def projected_cells(sheet):
    adata = tf.read("patients", sample_sheet=sheet)
    tf.tl.project(adata, "reference.tfref")
    tf.tl.trends(adata)
    tf.tl.compare(adata, "sample", "group", control="well", markers=["CD38"])
    tf.tl.density(adata, reference="reference.tfref", key_added="transferred")
    return adata


def time_course():
    course = tf.datasets.simulated_time_course(n_cells=40, n_genes=6, cell_size=0.5)
    tf.pp.cell_sizes(course, "hour")
    tf.tl.delorean(course, "hour", n_sweeps=40, n_chains=2)
    tf.tl.delorean(course, "hour", inference="variational", key_added="variational")
    return course


def main():
    sys.path.insert(0, str(HERE.parent))
    from golden.figures import PLOTS, drawn

    matplotlib.use("Agg")
    (HERE / "version_1").mkdir()
    os.chdir(HERE / "version_1")

    files = {"ordered": ordered_cells()}
    tf.Reference.from_adata(files["ordered"]).save("reference.tfref")
    sheet = write_files("patients", range(1, 7), 250)
    files |= {"projected": projected_cells(sheet), "course": time_course()}

    tf.tl.project_files("patients", "reference.tfref", "results")
    for path in ("results/cells", "results/fcs"):
        shutil.rmtree(path)
    Path("results/reference.tfref").unlink()
    files["compared"] = tf.io.read_summaries("results", sample_sheet=sheet)
    tf.tl.compare(files["compared"], "sample", "group", control="well", markers=["CD34"])

    for name, adata in files.items():
        adata.write_h5ad(f"{name}.h5ad")
    files = {name: anndata.read_h5ad(f"{name}.h5ad") for name in files}
    expected = {
        f"{name}: {i}": array
        for name, (file, function, arguments) in PLOTS.items()
        for i, array in enumerate(drawn(getattr(tf.pl, function)(files[file], **arguments, show=False)))
    }
    np.savez_compressed("plots.npz", **expected)


if __name__ == "__main__":
    main()
