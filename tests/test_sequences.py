"""Random sequences of public calls, checked against a plain ledger of what each result was computed from."""

import io
import re
from contextlib import suppress
from functools import cache

import anndata
import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from cohorts import write_raw

import timeflow as tf

KEYS = ("timeflow", "other")
# The errors by which a call says that something it needs is missing or stale.
REFUSAL = r"stale|Run tf\.tl\.|has no|no lineages|need two|Read the (files|cells) again|already|lack"


def raw_cells(seed, folder):
    """Simulated cells as a cytometer's file gives them, with samples, batches and capture times."""
    cells = tf.datasets.simulated_marrow(560, 6, n_lineages=2, shares=[1, 1], rng=seed)
    adata = tf.read(write_raw(folder / "cells.fcs", cells))
    for column in ("true_time", "stage"):
        adata.obs[column] = cells.obs[column].array
    adata.obs["sample"] = pd.Categorical(np.arange(560) % 6)
    adata.obs["ill"] = np.arange(560) % 2 == 1
    adata.obs["batch"] = np.arange(560) % 6 // 3
    adata.obs["day"] = pd.qcut(adata.obs["true_time"], 3, labels=False)
    adata.obsm["X_pca"], adata.uns["lineages"] = cells.X[:, :4].copy(), cells.uns["lineages"]
    return adata


@cache
def reference():
    adata = tf.datasets.simulated_marrow(420, 6, n_lineages=2, shares=[1, 1], rng=99)
    tf.tl.density(adata, steps=1)
    tf.tl.pseudotime(adata, adata.uns["root"], weights="euclidean")
    tf.tl.lineages(adata)
    return tf.Reference.from_adata(adata)


def state(adata):
    """Sum up all that a call could change."""
    names = [
        sorted(map(str, getattr(adata, place).keys())) for place in ("obs", "var", "obsm", "layers", "uns")
    ]
    return np.asarray(adata.X).tobytes(), names


class Study:
    """Cells, and for each result a copy of the tables that it read."""

    def __init__(self, seed, folder):
        self.rng, self.adata, self.ledger = np.random.default_rng(seed), raw_cells(seed, folder), {}
        self.folder, self.succeeded = folder, set()

    def call(self, tool, *arguments, **options):
        """Run a tool on the cells, on a view of them or on their file. Only its own object may change."""
        kind, path = self.rng.choice(["own", "view", "file"], p=[0.5, 0.3, 0.2]), self.folder / "backed.h5ad"
        parent = given = self.adata
        if kind == "view":
            given = parent[:]
        elif kind == "file":
            parent.write_h5ad(path)
            given = anndata.read_h5ad(path, backed="r+")
        before = state(parent)
        try:
            if tool is tf.pp.replay:
                self.adata = tool(given, *arguments)
            elif kind == "file" and tool.__module__.startswith("timeflow.pp"):
                self.adata = tool(given, *arguments, **options, copy=True)
            else:
                tool(given, *arguments, **options)
                self.adata = given.to_memory() if given.isbacked else given.copy() if given.is_view else given
        except (KeyError, ValueError):
            assert state(given) == before
            raise
        finally:
            if kind == "file":
                given.file.close()
                assert state(anndata.read_h5ad(path)) == before
        assert kind == "own" or state(parent) == before
        self.succeeded.add(tool.__name__)

    def read(self, name):
        adata = self.adata
        if name == "X":
            return adata.to_df().copy()
        table = adata.obs[[name]] if name in adata.obs else adata.obsm.get(name)
        return None if table is None else pd.DataFrame(table, adata.obs_names).copy()

    def note(self, result, *names):
        self.ledger[result] = {name: table for name in names if (table := self.read(name)) is not None}

    def holds(self, result, *, whole=False):
        """Whether these cells still have the values that the result, and those behind it, read."""
        for name, then in self.ledger.get(result, {}).items():
            now = self.read(name)
            if now is None or (whole and len(now) != len(then)) or not self.holds(name):
                return False
            if not now.equals(then.loc[now.index]):
                return False
        return True

    def pseudotime(self, key):
        use_rep = self.rng.choice(["X", "X_pca"]) if "X_pca" in self.adata.obsm else "X"
        root = int(self.adata.obs["true_time"].argsort().iloc[self.rng.integers(2)])
        self.call(tf.tl.pseudotime, root, use_rep=use_rep, weights="euclidean", key_added=key)
        self.note(f"{key}_pseudotime", use_rep)

    def project(self, key):
        self.call(tf.tl.project, reference(), max_novelty=np.inf, key_added=key)
        self.note(f"{key}_pseudotime", "X")
        self.note(f"{key}_fate_probabilities", f"{key}_pseudotime")

    def density(self, key):
        self.call(tf.tl.density, steps=1, key_added=key)
        self.note(f"{key}_log_density", "X")

    def lineages(self, key):
        self.call(tf.tl.lineages, key_added=key)
        self.note(f"{key}_fate_probabilities", f"{key}_pseudotime")

    def rename_lineages(self, key):
        first = tf.get.lineages(self.adata, key=key)["lineage"][0]
        self.call(tf.tl.rename_lineages, {first: f"{first}!"}, key=key)

    def trends(self, key):
        self.call(
            tf.tl.trends, pseudotime_key=self.rng.choice([f"{key}_pseudotime", "true_time"]), key_added=key
        )

    def compare(self, key):
        time = f"{key}_pseudotime"
        self.call(tf.tl.compare, "sample", "ill", pseudotime_key=time, markers="CD34", key_added=key)
        fates = next((k for k in (key, "timeflow") if f"{k}_fate_probabilities" in self.adata.obsm), key)
        self.note(f"{key}_compare", "X", time, f"{fates}_fate_probabilities")

    def scale(self, _):
        self.call(tf.pp.scale)

    def compensate(self, _):
        self.call(tf.pp.compensate)

    def clean(self, _):
        self.call(tf.pp.clean)

    def transform(self, _):
        self.call(tf.pp.transform)

    def gate(self, _):
        self.call(tf.pp.gate, keep=self.rng.random(self.adata.n_obs) < 0.97)

    def align(self, _):
        self.call(tf.pp.align)

    def align_genes(self, _):
        self.call(tf.pp.align_genes)

    def cell_sizes(self, _):
        self.call(tf.pp.cell_sizes, "day")

    def replay(self, _):
        self.call(tf.pp.replay, self.adata.copy())

    def embed(self, key):
        self.call(tf.tl.embed, key_added=key)

    def drivers(self, key):
        self.call(tf.tl.drivers, key_added=key)

    def modules(self, key):
        self.call(tf.tl.modules, key_added=key)

    def delorean(self, _):
        self.call(tf.tl.delorean, "day", inference="variational", n_lineages=1, sigma_tau=0.5, length_scale=1)
        self.note("delorean_pseudotime", "X", "day")

    def delorean_to_arviz(self, _):
        self.call(tf.tl.delorean_to_arviz)

    def project_files(self, _):
        """A file's cells get the times that they get in memory."""
        self.adata.write_h5ad(path := self.folder / "file.h5ad")
        tf.tl.project_files(path, reference(), self.folder / "out", max_novelty=np.inf, overwrite=True)
        (written,) = map(anndata.read_h5ad, (self.folder / "out" / "cells").iterdir())
        expected = tf.tl.project(self.adata, reference(), max_novelty=np.inf, copy=True)
        np.testing.assert_allclose(written.obs["timeflow_pseudotime"], expected.obs["timeflow_pseudotime"])
        self.succeeded.add("project_files")

    def edit(self, _):
        self.adata.X[self.rng.integers(self.adata.n_obs), 0] *= 0.9

    def subset(self, _):
        self.adata = self.adata[self.rng.random(self.adata.n_obs) < 0.95].copy()

    def reorder(self, _):
        self.adata = self.adata[self.rng.permutation(self.adata.n_obs)].copy()

    def reload(self, _):
        self.adata.strings_to_categoricals()
        with h5py.File(io.BytesIO(), "w") as file:
            anndata.io.write_elem(file, "cells", self.adata)
            self.adata = anndata.io.read_elem(file["cells"])

    def require(self, holds, use):
        if holds:
            use()
        else:
            with pytest.raises(ValueError, match="stale"):
                use()

    def require_renewable(self, name, key):
        """A table that is still served is what the tool would give now."""
        try:
            shown = getattr(tf.get, name)(self.adata, key=key)
        except ValueError as error:
            assert "stale" in str(error)  # noqa: PT017
            return
        params = self.adata.uns[f"{key}_{name}"]["params"] if name == "drivers" else {}
        again = getattr(tf.tl, name)(self.adata, **params, key_added=key, copy=True)
        assert set(shown["marker"]) == set(getattr(tf.get, name)(again, key=key)["marker"])
        if name == "drivers":
            np.testing.assert_allclose(
                np.sort(shown["effect"]), np.sort(tf.get.drivers(again, key=key)["effect"]), atol=1e-3
            )

    def check(self, key):
        adata = self.adata
        uses = {
            "log_density": lambda: tf.get.density(adata, key=key),
            "pseudotime": lambda: tf.metrics.entropy(adata, pseudotime_key=f"{key}_pseudotime"),
            "fate_probabilities": lambda: tf.get.fates(adata, key=key),
            "compare": lambda: tf.get.compare(adata, key=key),
        }
        for name, use in uses.items():
            result = f"{key}_{name}"
            if result not in {*adata.obs, *adata.obsm, *adata.uns}:
                continue
            self.require(self.holds(result, whole=name == "compare"), use)
        if "delorean" in adata.uns:
            self.require(self.holds("delorean_pseudotime"), lambda: tf.get.delorean(adata))
        for name in ("drivers", "modules"):
            if f"{key}_{name}" in adata.uns:
                self.require_renewable(name, key)
        if (stored := adata.uns.get(f"{key}_trends")) and self.holds(stored["params"]["pseudotime_key"]):
            with suppress(ValueError):  # The lineages may be stale.
                shown = tf.get.trends(adata, key=key)
                fresh = tf.tl.trends(adata, **stored["params"], key_added="fresh", copy=True)
                pd.testing.assert_frame_equal(shown, tf.get.trends(fresh, key="fresh"), atol=1e-4)


PREPARATION = ["compensate", "clean", "transform"]
RESULTS = [
    "pseudotime",
    "lineages",
    "rename_lineages",
    "trends",
    "modules",
    "drivers",
    "embed",
    "compare",
    "delorean",
]
TOOLS = [*tf.pp.__all__, *tf.tl.__all__]
OTHERS = ["edit", "subset", "subset", "reorder", "reload", "pseudotime", "lineages", "trends"]


@pytest.mark.filterwarnings("ignore:These lineages or groups lack", "ignore:The lineages .* lack")
@pytest.mark.slow
def test_each_result_follows_from_the_present_values_or_is_refused(tmp_path):
    succeeded = set()
    for seed in range(2):
        (folder := tmp_path / str(seed)).mkdir()
        study = Study(seed, folder)
        for action in [*PREPARATION, *RESULTS]:
            getattr(study, action)("timeflow")
        for action in study.rng.permutation([*TOOLS, *OTHERS]):
            try:
                getattr(study, action)(str(study.rng.choice(KEYS, p=[0.7, 0.3])))
            except (KeyError, ValueError) as error:
                if not re.search(REFUSAL, str(error)):
                    raise
            for key in KEYS:
                study.check(key)
        succeeded |= study.succeeded
    assert succeeded == set(TOOLS)


def test_times_and_lineages_of_a_subset_still_serve(tmp_path):
    study = Study(0, tmp_path)
    for action in (*PREPARATION, "pseudotime", "lineages", "trends", "subset", "reorder", "reload"):
        getattr(study, action)("timeflow")
    adata = study.adata[:, 1:].copy()
    tf.tl.trends(adata)
    tf.tl.compare(adata, "sample", "ill")
    assert set(tf.get.ranking(adata)["lineage"]) == set(adata.obsm["timeflow_fate_probabilities"])
    assert tf.metrics.ordering(adata, "stage", stages=adata.uns["lineages"])["concordance"] > 0.9
    for plot in (tf.pl.trends, tf.pl.lineages, tf.pl.distribution, tf.pl.compare):
        assert np.ravel(plot(adata, show=False))[0].has_data()
        plt.close("all")
