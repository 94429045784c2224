"""The genes of real cells, whose fates and markers are known."""

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from manual import run_printed

import timeflow as tf


def fates(adata):
    """Name the lineage whose own cells are mostly of each type."""
    types = pd.crosstab(adata.obs["timeflow_lineage"], adata.obs["clusters"]).drop("shared").idxmax(axis=1)
    return dict(zip(types, types.index, strict=True))


def top_ten(adata, fate):
    return set(tf.get.drivers(adata, fates(adata)[fate])["marker"][:10])


@pytest.fixture(scope="module")
def cycling(pancreas):
    """Start from a resting ductal cell, so that the dividing ones lead away from it."""
    ducts = pancreas.obs.query("clusters == 'Ductal'")
    adata = tf.tl.pseudotime(pancreas, ducts.eval("S_score + G2M_score").idxmin(), copy=True)
    tf.tl.lineages(adata)
    return adata


def test_cycling_cells_that_become_a_lineage_are_doubted_and_no_fate_is(cycling):
    doubts = tf.get.doubts(cycling).query("kind == 'cell cycle'")
    assert list(doubts["lineage"]) == [fates(cycling)["Ductal"]]
    assert doubts["message"].str.contains('ignore="cell cycle"').all()


def test_delta_cells_are_not_given_the_genes_of_the_trunk(cycling):
    adata = tf.tl.drivers(cycling, copy=True)
    assert top_ten(adata, "Delta") >= {"Sst", "Hhex"}
    assert "Neurog3" not in top_ten(adata, "Delta")


def test_without_the_cycle_all_four_fates_are_found_with_their_drivers(pancreas, monkeypatch):
    monkeypatch.setattr(plt, "show", plt.close)
    adata = run_printed("genes", 'ignore="cell cycle"', adata=pancreas.copy())["adata"]
    known = {"Alpha": {"Gcg"}, "Beta": {"Ins2"}, "Delta": {"Sst", "Hhex"}, "Epsilon": {"Ghrl"}}
    assert set(fates(adata)) == set(known)
    assert all(top_ten(adata, fate) >= genes for fate, genes in known.items())
    times = adata.obs.groupby("clusters", observed=True)["timeflow_pseudotime"].median()
    assert times[["Ductal", "Ngn3 high EP", "Pre-endocrine", "Beta"]].is_monotonic_increasing


def test_populations_are_shown_by_their_hormones_and_by_no_silent_gene(pancreas):
    genes = [name.get_text() for name in tf.pl.populations(pancreas, show=False).get_xticklabels()]
    plt.close()
    assert set(genes) >= {"Ins1", "Gcg", "Sst"}
    assert ((pancreas.raw[:, genes].X > 0).mean(axis=0) > 0.02).all()


def test_modules_are_named_by_genes_that_follow_them(pancreas):
    adata = tf.tl.trends(pancreas, copy=True)
    tf.tl.modules(adata)
    titles = [panel.get_title().split("\n")[1] for panel in tf.pl.modules(adata, show=False)]
    plt.close()
    named = tf.get.modules(adata).set_index("marker").loc[", ".join(titles).split(", ")]
    assert (named["correlation"] > 0.7).all()
    assert named["module"][["Ins1", "Gcg", "Sst"]].is_unique
