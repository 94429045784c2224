"""What everything.py times. A case's parameters name its inputs, and ``out`` is an empty folder."""

import io

import numpy as np
from everything_inputs import FCS_ROOT, command

import timeflow as tf


def drawn(name, adata, *arguments, **options):
    import matplotlib.pyplot as plt

    getattr(tf.pl, name)(adata, *arguments, show=False, **options)
    plt.savefig(io.BytesIO(), format="png")
    plt.close()


def stages(adata):
    return {"stage_key": "stage", "stages": adata.uns["lineages"]}


def rename_one(ordered):
    tf.tl.rename_lineages(ordered, {ordered.obsm["timeflow_fate_probabilities"].columns[0]: "First"})


def write_fcs(fcs, projected, out):
    tf.io.write_fcs(tf.read(projected / "cells" / "P0.h5ad"), fcs / "P0.fcs", out)


CASES = {
    "datasets.simulated_marrow": lambda shape: tf.datasets.simulated_marrow(shape.n_cells, shape.n_features),
    "datasets.simulated_time_course": lambda shape: tf.datasets.simulated_time_course(
        shape.n_cells, shape.n_features
    ),
    "datasets.simulated_count_course": lambda shape: tf.datasets.simulated_count_course(
        shape.n_cells, shape.n_features
    ),
    "datasets.thymus": lambda: tf.datasets.thymus(),
    "datasets.arabidopsis": lambda: tf.datasets.arabidopsis(),
    "datasets.mouse_embryo": lambda: tf.datasets.mouse_embryo(),
    "datasets.worm_embryo": lambda: tf.datasets.worm_embryo(),
    "datasets.simulated_counts": lambda shape: tf.datasets.simulated_counts(shape.n_cells, shape.n_features),
    "io.read": lambda fcs: tf.read(fcs),
    "io.list_files": lambda fcs: tf.io.list_files(fcs),
    "io.panel_table": lambda raw: tf.io.panel_table(raw),
    "io.is_fcs": lambda fcs: tf.io.is_fcs(fcs / "P0.fcs"),
    "io.add_sample_sheet": lambda raw: tf.io.add_sample_sheet(raw, tf.get.files(raw)[["file"]].assign(day=1)),
    "io.read_conditions": lambda raw: tf.io.read_conditions(FCS_ROOT, raw),
    "io.write_fcs": write_fcs,
    "io.write_h5ad": lambda ordered, out: tf.io.write_h5ad(ordered, out / "cells.h5ad"),
    "io.read_spillover": lambda spillover: tf.io.read_spillover(spillover),
    "io.read_summaries": lambda projected: tf.io.read_summaries(projected),
    "io.extend_fcs": lambda fcs, raw, out: tf.io.extend_fcs(
        fcs / "P0.fcs", out / "P0.fcs", {"copy": np.abs(raw.X[raw.obs["sample"] == "P0", 0])}
    ),
    "io.write_table": lambda ordered, out: tf.io.write_table(ordered.obs, out / "cells.csv"),
    "pp.gate": lambda cells: tf.pp.gate(cells, keep={cells.var_names[0]: "low"}),
    "pp.clean": lambda raw: tf.pp.clean(raw),
    "pp.compensate": lambda raw: tf.pp.compensate(raw),
    "pp.transform": lambda raw: tf.pp.transform(raw),
    "pp.align": lambda cells: tf.pp.align(cells, "condition"),
    "pp.align_genes": lambda cells: tf.pp.align_genes(cells, "condition"),
    "pp.scale": lambda cells: tf.pp.scale(cells),
    "pp.replay": lambda raw, preprocessed: tf.pp.replay(raw, preprocessed),
    "pp.cell_sizes": lambda course: tf.pp.cell_sizes(course, "hour"),
    "tl.density": lambda cells: tf.tl.density(cells),
    "tl.pseudotime": lambda cells: tf.tl.pseudotime(cells),
    "tl.pseudotime, all features": lambda cells: tf.tl.pseudotime(cells, markers=cells.var_names[:2_000]),
    "tl.lineages": lambda ordered: tf.tl.lineages(ordered),
    "tl.rename_lineages": rename_one,
    "tl.embed": lambda ordered: tf.tl.embed(ordered),
    "tl.trends": lambda ordered: tf.tl.trends(ordered),
    "tl.drivers": lambda ordered: tf.tl.drivers(ordered),
    "tl.modules": lambda explained: tf.tl.modules(explained),
    "tl.delorean": lambda course: tf.tl.delorean(course, "hour"),
    "tl.delorean_to_arviz": lambda fitted: tf.tl.delorean_to_arviz(fitted),
    "tl.project": lambda cells, reference: tf.tl.project(cells, reference),
    "tl.project_files": lambda fcs, fcs_reference, out: tf.tl.project_files(fcs, fcs_reference, out),
    "tl.compare": lambda ordered: tf.tl.compare(ordered, "sample", "condition"),
    "Reference.from_adata": lambda ordered: tf.Reference.from_adata(ordered),
    "Reference.load, save": lambda reference, out: tf.Reference.load(reference).save(out / "copy.tfref"),
    "get.files": lambda raw: tf.get.files(raw),
    "get.channels": lambda raw: tf.get.channels(raw),
    "get.form": lambda cells: tf.get.form(cells),
    "get.names": lambda cells: tf.get.names(cells, cells.var_names[:2]),
    "get.short_names": lambda raw: tf.get.short_names(raw.var_names),
    "get.doubts": lambda ordered: tf.get.doubts(ordered),
    "get.cuts": lambda raw: tf.get.cuts(tf.pp.clean(raw, copy=True)),
    "get.cleaning": lambda raw: tf.get.cleaning(tf.pp.clean(raw, copy=True)),
    "get.batches": lambda aligned: tf.get.batches(aligned),
    "get.pseudotime": lambda ordered: tf.get.pseudotime(ordered),
    "get.density": lambda ordered: tf.get.density(ordered),
    "get.training": lambda ordered: tf.get.training(ordered),
    "get.markers": lambda ordered: tf.get.markers(ordered),
    "get.lineage_counts": lambda ordered: tf.get.lineage_counts(ordered),
    "get.lineages": lambda ordered: tf.get.lineages(ordered),
    "get.links": lambda ordered: tf.get.links(ordered),
    "get.tree": lambda ordered: tf.get.tree(ordered),
    "get.fates": lambda ordered: tf.get.fates(ordered),
    "get.populations": lambda ordered: tf.get.populations(ordered),
    "get.trends": lambda ordered: tf.get.trends(ordered),
    "get.ranking": lambda ordered: tf.get.ranking(ordered),
    "get.drivers": lambda explained: tf.get.drivers(explained),
    "get.modules": lambda explained: tf.get.modules(explained),
    "get.compare": lambda compared: tf.get.compare(compared),
    "get.delorean": lambda fitted: tf.get.delorean(fitted),
    "get.conditions": lambda paced: tf.get.conditions(paced),
    "get.genes": lambda fitted: tf.get.genes(fitted),
    "get.profiles": lambda fitted: tf.get.profiles(fitted),
    "get.projection": lambda projected: tf.get.projection(tf.read(projected / "cells" / "P0.h5ad")),
    "metrics.ordering": lambda ordered: tf.metrics.ordering(ordered, **stages(ordered)),
    "metrics.entropy": lambda ordered: tf.metrics.entropy(ordered),
    "metrics.marker_correlation": lambda ordered: tf.metrics.marker_correlation(ordered, ordered.var_names),
    "metrics.roughness": lambda fitted: tf.metrics.roughness(fitted, genes=fitted.var_names),
    "metrics.precocity": lambda fitted: tf.metrics.precocity(fitted),
    "pl.trends": lambda ordered: drawn("trends", ordered, color="stage"),
    "pl.drivers": lambda explained: drawn("drivers", explained),
    "pl.modules": lambda explained: drawn("modules", explained),
    "pl.heatmap": lambda ordered: drawn("heatmap", ordered, color="stage"),
    "pl.fates": lambda ordered: drawn("fates", ordered),
    "pl.lineages": lambda ordered: drawn("lineages", ordered, color="stage"),
    "pl.populations": lambda ordered: drawn("populations", ordered),
    "pl.cells": lambda ordered: drawn("cells", ordered, *ordered.var_names[:2], color="stage"),
    "pl.paths": lambda ordered: drawn("paths", ordered),
    "pl.qc": lambda raw: drawn("qc", tf.pp.clean(raw, copy=True)),
    "pl.kept": lambda raw: drawn("kept", tf.pp.gate(raw, keep=f"{raw.var_names[0]} > 100", copy=True)),
    "pl.density": lambda ordered: drawn("density", ordered),
    "pl.stages": lambda ordered: drawn("stages", ordered, **stages(ordered)),
    "pl.batches": lambda aligned: drawn("batches", aligned),
    "pl.distribution": lambda ordered: drawn("distribution", ordered, color="stage"),
    "pl.methods": lambda ordered: drawn(
        "methods", ordered, ["timeflow_pseudotime", "true_time"], **stages(ordered)
    ),
    "pl.compare": lambda compared: drawn("compare", compared),
    "pl.profiles": lambda fitted: drawn("profiles", fitted),
    "pl.capture_times": lambda fitted: drawn("capture_times", fitted),
    "pl.conditions": lambda paced: drawn("conditions", paced),
    "pl.convergence": lambda fitted: drawn("convergence", fitted),
    "pl.roughness": lambda fitted: drawn("roughness", fitted, genes=fitted.var_names),
    "timeflow inspect": lambda fcs: command("inspect", fcs),
    "run": lambda fcs: tf.run(fcs, tf.Recipe(root=FCS_ROOT)),
    "timeflow run": lambda fcs, out: command("run", fcs, "--root", FCS_ROOT, "--out", out),
    "timeflow demo": lambda shape, out: command("demo", "--cells", shape.n_cells, "--out", out),
    "timeflow delorean": lambda course_folder, out: command(
        "delorean", course_folder, "--capture-key", "hour", "--out", out
    ),
    "timeflow reference": lambda fcs, out: command("reference", fcs, "--root", FCS_ROOT, "--out", out),
    "timeflow project": lambda fcs, fcs_reference, out: command(
        "project", fcs, "--reference", fcs_reference, "--out", out
    ),
    "timeflow compare": lambda projected, out: command("compare", projected, "--out", out),
}
DOWNLOADS = {"datasets.thymus", "datasets.arabidopsis", "datasets.mouse_embryo", "datasets.worm_embryo"}


def readfcs(fcs):
    import anndata
    from readfcs import read

    anndata.concat([read(path) for path in sorted(fcs.iterdir())], index_unique=":")


def flowutils_compensate(raw, spillover):
    from flowutils.compensate import compensate

    compensate(raw.X, tf.io.read_spillover(spillover).to_numpy())


def flowutils_logicle(raw):
    from flowutils.transforms import logicle

    logicle(raw.X, None)


def dpt(cells):
    import peers

    peers.dpt(cells.X, cells.uns["iroot"])


def pygam(ordered):
    from pygam import LinearGAM, s

    time = ordered.obs["timeflow_pseudotime"].to_numpy()
    for mask in ordered.obsm["timeflow_branch_masks"].to_numpy().T:
        for values in np.transpose(ordered.X[mask]):
            LinearGAM(s(0)).fit(time[mask], values)


def ingest(cells, scanpy_reference):
    import scanpy as sc

    sc.tl.ingest(cells, scanpy_reference, obs="stage", embedding_method="pca")


# Each case's peer: its name, its call, and the most cells on which it ends within minutes.
PEERS = {
    "io.read": ("readfcs", readfcs, 10_000_000),
    "pp.compensate": ("FlowUtils", flowutils_compensate, 10_000_000),
    "pp.transform": ("FlowUtils", flowutils_logicle, 10_000_000),
    "tl.pseudotime": ("scanpy's DPT", dpt, 1_000_000),
    "tl.trends": ("pyGAM", pygam, 100_000),
    "tl.project": ("scanpy's ingest", ingest, 100_000),
}
