"""The simulated inputs of everything.py. Each is a file or a folder, made when it is first needed."""

import array
from dataclasses import dataclass
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

import timeflow as tf

FCS_ROOT = "P0:0"
GENES_PER_COMPONENT = 4


@dataclass(frozen=True)
class Shape:
    n_cells: int
    n_features: int = 20
    kind: str = "plain"
    n_samples: int = 6

    def simulate(self, simulator):
        if self.kind == "components":
            adata = simulator(self.n_cells, GENES_PER_COMPONENT * self.n_features)
            centred = adata.X - adata.X.mean(axis=0)
            axes = np.linalg.eigh(centred.T @ centred).eigenvectors[:, ::-1]
            return ad.AnnData(centred @ axes[:, : self.n_features], obs=adata.obs, uns=adata.uns)
        adata = simulator(self.n_cells, self.n_features)
        if self.kind == "ties":
            # Half of all values become 0, and the rest fall on a few levels.
            step = adata.X.std() / 2
            adata.X = np.rint(np.maximum(adata.X - np.median(adata.X), 0) / step) * step
        return adata


SHAPES = {
    "small": Shape(5_000),
    "medium": Shape(100_000),
    "large": Shape(1_000_000),
    "huge": Shape(10_000_000),
    "markers": Shape(100_000, 50),
    "components": Shape(100_000, 50, "components"),
    "ties": Shape(100_000, kind="ties"),
    "files": Shape(200_000, n_samples=200),
    "wide": Shape(20_000, 200),
    "widest": Shape(20_000, 2_000),
    "genes": Shape(20_000, 5_000, "counts"),
}


def command(*arguments):
    from timeflow.cli import main

    if main([*map(str, arguments), "--quiet"]):
        raise RuntimeError(f"timeflow {arguments[0]} failed")


class Inputs:
    """``inputs["ordered"]`` makes that input if it is missing, and gives its AnnData, or else its path."""

    def __init__(self, shape, folder):
        self.shape, self.folder = shape, folder

    def find(self, name):
        return next(filter(Path.exists, [self.folder / name, self.folder / f"{name}.h5ad"]), None)

    def make(self, name):
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{name}.draft"
        adata = getattr(self, name)(draft)
        if adata is not None:
            adata.write_h5ad(draft)
        draft.rename(draft.with_suffix("" if adata is None else ".h5ad"))

    def __getitem__(self, name):
        if not self.find(name):
            self.make(name)
        path = self.find(name)
        return ad.read_h5ad(path) if path.suffix == ".h5ad" else path

    def cells(self, _):
        if self.shape.kind == "counts":
            adata = tf.datasets.simulated_counts(self.shape.n_cells, self.shape.n_features, depth=1_000)
            adata.obs["stage"] = pd.qcut(adata.obs["true_time"], 3, stages := ["early", "middle", "late"])
            adata.uns["lineages"] = {"all": stages}
            adata.layers["counts"] = adata.X.copy()
            adata.X = adata.X.multiply(1_000 / adata.X.sum(axis=1)).log1p().tocsr().astype(np.float32)
        else:
            adata = self.shape.simulate(tf.datasets.simulated_marrow)
        donor = np.arange(adata.n_obs) % self.shape.n_samples
        adata.obs["sample"] = pd.Categorical.from_codes(donor, [f"P{i}" for i in range(self.shape.n_samples)])
        adata.obs["condition"] = pd.Categorical.from_codes(donor % 2, ["control", "case"])
        adata.uns["iroot"] = adata.obs["true_time"].argmin()
        return adata

    def aligned(self, _):
        return tf.pp.align(self["cells"], "condition", copy=True)

    def ordered(self, _):
        adata = tf.tl.pseudotime(self["cells"], copy=True)
        tf.tl.lineages(adata)
        return adata

    def explained(self, _):
        adata = tf.tl.trends(self["ordered"], copy=True)
        tf.tl.drivers(adata)
        tf.tl.modules(adata)
        return adata

    def compared(self, _):
        return tf.tl.compare(self["ordered"], "sample", "condition", copy=True)

    def reference(self, path):
        tf.Reference.from_adata(self["ordered"]).save(path)

    def scanpy_reference(self, _):
        """Prepare for sc.tl.ingest as many cells as a Reference keeps."""
        import scanpy as sc

        adata = self["cells"][:50_000].copy()
        del adata.uns["iroot"]
        sc.pp.pca(adata)
        sc.pp.neighbors(adata)
        return adata

    def course(self, _):
        return self.shape.simulate(tf.datasets.simulated_time_course)

    def course_folder(self, path):
        path.mkdir(exist_ok=True)
        self["course"].write_h5ad(path / "course.h5ad")

    def fitted(self, _):
        return tf.tl.delorean(self["course"], "hour", copy=True)

    def paced(self, _):
        course = self["course"].copy()
        course.obs["condition"] = np.array(["WT", "KO"])[np.arange(course.n_obs) % 2]
        return tf.tl.delorean(course, "hour", condition_key="condition", control="WT", copy=True)

    def spillover(self, path):
        size = self.shape.n_features
        detectors = [f"B{500 + 10 * n}-A" for n in range(size)]
        pd.DataFrame(np.eye(size) + 0.1 * np.eye(size, k=1), detectors, detectors).to_csv(path)

    def fcs(self, path):
        """Write the cells as raw flow cytometry, with spillover. The root comes first."""
        import flowio

        cells, matrix = self["cells"], pd.read_csv(self["spillover"], index_col=0)
        values = np.roll(cells.X, -cells.uns["iroot"], axis=0)
        values = 150 * np.sinh(7 * values / np.abs(values).max()) @ matrix.to_numpy(np.float32)
        keywords = {"spillover": ",".join(map(str, [len(matrix), *matrix, *matrix.to_numpy().ravel()]))}
        path.mkdir(exist_ok=True)
        for i, part in enumerate(np.array_split(values, self.shape.n_samples)):
            with (path / f"P{i}.fcs").open("wb") as file:
                events = array.array("f", part.tobytes())
                flowio.create_fcs(file, events, list(matrix), list(cells.var_names), keywords)

    def raw(self, _):
        return tf.read(self["fcs"])

    def preprocessed(self, _):
        adata = self["raw"]
        for step in (tf.pp.compensate, tf.pp.transform, tf.pp.scale):
            step(adata)
        return adata

    def fcs_reference(self, path):
        adata = tf.tl.pseudotime(self["preprocessed"], FCS_ROOT, copy=True)
        tf.tl.lineages(adata)
        tf.Reference.from_adata(adata).save(path)

    def projected(self, path):
        tf.tl.project_files(self["fcs"], self["fcs_reference"], path)
