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

import timeflow as tf

KEYS = ("timeflow", "other")
# The errors by which a call says that something it needs is missing or stale.
REFUSAL = r"stale|Run tf\.tl\.|has no|no lineages"


def cells(seed):
    adata = tf.datasets.simulated_marrow(420, 6, n_lineages=2, shares=[1, 1], rng=seed)
    adata.obs["sample"] = pd.Categorical(np.arange(420) % 6)
    adata.obs["ill"] = np.arange(420) % 2 == 1
    adata.obsm["X_pca"] = adata.X[:, :4].copy()
    return adata


@cache
def reference():
    adata = cells(99)
    tf.tl.pseudotime(adata, adata.uns["root"], weights="euclidean")
    tf.tl.lineages(adata)
    return tf.Reference.from_adata(adata)


class Study:
    """Cells, and for each result a copy of the tables that it read."""

    def __init__(self, seed):
        self.rng, self.adata, self.ledger = np.random.default_rng(seed), cells(seed), {}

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

    def order(self, key):
        use_rep = self.rng.choice(["X", "X_pca"])
        root = int(self.adata.obs["true_time"].argsort().iloc[self.rng.integers(2)])
        tf.tl.pseudotime(self.adata, root, use_rep=use_rep, weights="euclidean", key_added=key)
        self.note(f"{key}_pseudotime", use_rep)

    def project(self, key):
        tf.tl.project(self.adata, reference(), max_novelty=np.inf, key_added=key)
        self.note(f"{key}_pseudotime", "X")
        self.note(f"{key}_fate_probabilities", f"{key}_pseudotime")

    def density(self, key):
        tf.tl.density(self.adata, steps=1, key_added=key)
        self.note(f"{key}_log_density", "X")

    def lineages(self, key):
        tf.tl.lineages(self.adata, key_added=key)
        self.note(f"{key}_fate_probabilities", f"{key}_pseudotime")

    def rename(self, key):
        first = tf.get.lineages(self.adata, key=key)["lineage"][0]
        tf.tl.rename_lineages(self.adata, {first: f"{first}!"}, key=key)

    def trends(self, key):
        tf.tl.trends(
            self.adata, pseudotime_key=self.rng.choice([f"{key}_pseudotime", "true_time"]), key_added=key
        )

    def compare(self, key):
        time = f"{key}_pseudotime"
        tf.tl.compare(self.adata, "sample", "ill", pseudotime_key=time, markers="CD34", key_added=key)
        fates = next((k for k in (key, "timeflow") if f"{k}_fate_probabilities" in self.adata.obsm), key)
        self.note(f"{key}_compare", "X", time, f"{fates}_fate_probabilities")

    def scale(self, _):
        tf.pp.scale(self.adata)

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
            if self.holds(result, whole=name == "compare"):
                use()
            else:
                with pytest.raises(ValueError, match="stale"):
                    use()
        if (stored := adata.uns.get(f"{key}_trends")) and self.holds(stored["params"]["pseudotime_key"]):
            with suppress(ValueError):  # The lineages may be stale.
                shown = tf.get.trends(adata, key=key)
                fresh = tf.tl.trends(adata, **stored["params"], key_added="fresh", copy=True)
                pd.testing.assert_frame_equal(shown, tf.get.trends(fresh, key="fresh"), atol=1e-4)


ACTIONS = {"order": 3, "project": 1, "density": 1, "lineages": 3, "rename": 1, "trends": 3, "compare": 2}
ACTIONS |= {"scale": 0.5, "edit": 0.7, "subset": 1.5, "reorder": 1, "reload": 0.7}


@pytest.mark.filterwarnings("ignore:These lineages or groups lack")
@pytest.mark.parametrize("seed", range(8))
def test_each_result_follows_from_the_present_values_or_is_refused(seed):
    study, weights = Study(seed), np.array(list(ACTIONS.values()))
    for action in ["order", "lineages", *study.rng.choice(list(ACTIONS), 16, p=weights / weights.sum())]:
        try:
            getattr(study, action)(str(study.rng.choice(KEYS, p=[0.7, 0.3])))
        except (KeyError, ValueError) as error:
            if not re.search(REFUSAL, str(error)):
                raise
        for key in KEYS:
            study.check(key)


def test_times_and_lineages_of_a_subset_still_serve():
    study = Study(0)
    for action in ("order", "lineages", "trends", "subset", "reorder", "reload"):
        getattr(study, action)("timeflow")
    adata = study.adata[:, 1:].copy()
    tf.tl.trends(adata)
    tf.tl.compare(adata, "sample", "ill")
    assert set(tf.get.ranking(adata)["lineage"]) == set(adata.obsm["timeflow_fate_probabilities"])
    assert tf.metrics.ordering(adata, "stage", stages=adata.uns["lineages"])["concordance"] > 0.9
    for plot in (tf.pl.trends, tf.pl.lineages, tf.pl.distribution, tf.pl.compare):
        assert np.ravel(plot(adata, show=False))[0].has_data()
        plt.close("all")
