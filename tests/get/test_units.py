"""Trends and effects in the instrument's units, on simulated intensities whose true levels are known."""

from functools import cache

import anndata
import numpy as np
import pytest

import timeflow as tf

LEVELS = {"CD34": lambda time: 10 ** (4.5 - time), "CD38": lambda time: 10 ** (3 + 1.5 * time)}


def measured(n_cells=2_400):
    """The ill have three times as much CD38, and CD3 is noise."""
    rng = np.random.default_rng(0)
    time, sample = rng.random(n_cells), np.arange(n_cells) % 6
    levels = [LEVELS["CD34"](time), LEVELS["CD38"](time) * np.where(sample < 3, 3, 1), 0 * time]
    values = np.transpose(levels) * rng.lognormal(0, 0.1, (n_cells, 3)) + rng.normal(0, 30, (n_cells, 3))
    adata = anndata.AnnData(values.astype(np.float32))
    adata.var_names = [*LEVELS, "CD3"]
    adata.obs["time"], adata.obs["sample"] = time, sample.astype(str)
    adata.obs["group"] = np.where(sample < 3, "ill", "healthy")
    return adata


@cache
def compared(method):
    adata = measured()
    tf.pp.transform(adata, method, **{"cofactor": 150} if method == "arcsinh" else {"t": 262_144})
    tf.pp.scale(adata)
    return tf.tl.compare(adata, "sample", "group", pseudotime_key="time", copy=True)


def labels(panel):
    return [label.get_text() for label in panel.get_yticklabels()]


@pytest.mark.parametrize("method", ["arcsinh", "logicle"])
def test_trends_and_effects_have_the_true_intensities(method):
    adata = compared(method)
    curve = tf.get.trends(adata, "CD34", pseudotime_key="time", units="instrument")
    np.testing.assert_allclose(curve["mean"], LEVELS["CD34"](curve["pseudotime"]), rtol=0.05)
    assert ((curve["lower"] < curve["mean"]) & (curve["mean"] < curve["upper"])).all()

    tests = tf.get.compare(adata, "tests", units="instrument").set_index("marker")
    effect, level = tests.loc["CD38"], LEVELS["CD38"](tests.loc["CD38", "time"])
    np.testing.assert_allclose(
        effect[["control", "effect", "ratio"]].tolist(), [level, 2 * level, 3], rtol=0.1
    )
    assert effect["lower"] < effect["effect"] < effect["upper"]
    assert np.isnan(tests.loc["CD3", "ratio"])
    np.testing.assert_allclose(tests.loc["", "ratio"], 2 ** tests.loc["", "effect"])
    assert tests["p_adjusted"].tolist() == tf.get.compare(adata, "tests")["p_adjusted"].tolist()


def test_plots_use_the_instruments_units_by_default():
    adata = compared("logicle")
    for draw in (
        lambda **units: tf.pl.trends(adata, "CD38", pseudotime_key="time", show=False, **units),
        lambda **units: tf.pl.compare(adata, "CD38", show=False, **units)[1],
    ):
        assert "10⁴" in labels(draw())
        assert "10⁴" not in labels(draw(units="transformed"))
    assert tf.pl.compare(adata, "CD38", kind="effects", show=False)[1].get_ylim()[1] > 30_000
    with pytest.raises(ValueError, match="units must be"):
        tf.get.compare(adata, units="raw")


def test_the_units_reach_the_comparison_of_projected_cells(tmp_path):
    source = compared("arcsinh").copy()
    tf.tl.density(source, steps=5)
    tf.tl.pseudotime(source, "CD34 high", markers=["CD34", "CD38"], check_input=False)
    reference = tf.Reference.from_adata(source)
    assert reference.measured_trends["all cells"].loc["CD34"].iloc[0] > 10_000
    tf.tl.project(query := measured(), reference)
    tf.tl.compare(query, "sample", "group")
    query.write_h5ad(tmp_path / "cells.h5ad")
    curves = tf.get.compare(anndata.read_h5ad(tmp_path / "cells.h5ad"), "curves", units="instrument")
    assert curves.query("marker == 'CD34'")["control"].between(2_500, 40_000).all()
