import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from forks import SPLIT, fork
from simulated_rna import counts, found, principal_components

import timeflow as tf

TIME = "timeflow_pseudotime"


def truth(adata, table):
    return adata.var.loc[table["marker"]].set_axis(table.index)


@pytest.mark.parametrize("settings", [{}, {"depth_spread": 0.9}, {"n_batches": 3}])
def test_drivers_are_true_although_one_branch_runs_ahead(settings):
    adata = counts(**settings)
    past = np.maximum(adata.obs[TIME] - 0.3, 0) / 0.7
    adata.obs[TIME] += np.where(adata.obs["fate"] == "A", 0.7 * (1.5 * past**0.7 - past), 0)
    tf.tl.drivers(adata, covariates="batch")
    table = found(tf.get.drivers(adata))
    assert truth(adata, table)["lineage"].notna().mean() > 0.92
    assert table["marker"].nunique() > 0.6 * adata.var["lineage"].notna().sum()


def test_onsets_follow_the_truth_and_survive_a_file(tmp_path):
    adata = counts(depth=5_000)
    tf.tl.drivers(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    table = found(tf.get.drivers(ad.read_h5ad(tmp_path / "cells.h5ad"), "A"))
    own = truth(adata, table).query("lineage == 'A' and kind == 'driver'")
    assert table["onset"].corr(own["onset"]) > 0.8
    assert (np.sign(table["effect"][own.index]) == np.sign(own["log2_fold_change"])).all()


def test_primed_genes_lean_towards_their_fate():
    adata = counts(n_cells=2_500, n_genes=700, changing=0.6, depth=5_000, n_lineages=2)
    noise = np.random.default_rng(0).uniform(0.05, 0.55, adata.n_obs)
    to_a = np.where(
        adata.obs["lineage"].isna(), noise + 0.4 * (adata.obs["fate"] == "A"), adata.obs["fate"] == "A"
    )
    adata.obsm["timeflow_fate_probabilities"] = pd.DataFrame({"A": to_a, "B": 1 - to_a}, adata.obs_names)
    tf.tl.drivers(adata)
    leaning = found(tf.get.drivers(adata), "lean_p_adjusted").query("lean > 0")
    genes = truth(adata, leaning)
    assert len(genes) >= 2
    assert ((genes["kind"] == "primed") & (genes["lineage"] == leaning["lineage"])).mean() > 0.7


def test_lineages_that_were_cut_from_noise_have_no_drivers():
    adata = counts(changing=0)
    side, trunk = principal_components(adata)[:, 1] > 0, adata.obs[TIME] < 0.3
    adata.obsm["cut"] = pd.DataFrame({"up": side | trunk, "down": ~side | trunk})
    for cross_fit, allowed in [(False, range(2, 600)), (True, [0])]:
        tf.tl.drivers(adata, fate_key="cut", cross_fit=cross_fit)
        assert len(found(tf.get.drivers(adata))) in allowed


def test_a_panel_has_drivers_that_go_stale_with_its_values():
    adata = fork()
    tf.tl.drivers(adata, cross_fit=False)
    table = found(tf.get.drivers(adata, "Mono")).set_index("marker")
    assert list(table.index) == ["CD14"]
    assert table.loc["CD14", "onset"] == pytest.approx(SPLIT + 0.25 * (1 - SPLIT), abs=0.05)
    assert np.isnan(table.loc["CD14", "lean"])
    with pytest.raises(KeyError, match="no drivers of 'T'"):
        tf.get.drivers(adata, "T")
    adata.X[:, 0] += 1
    with pytest.raises(ValueError, match="stale"):
        tf.get.drivers(adata)


def test_one_lineage_or_no_cells_of_their_own_are_refused():
    with pytest.raises(ValueError, match="two lineages"):
        tf.tl.drivers(fork(100, fates=False))
    with pytest.raises(ValueError, match="lack 10 cells"):
        tf.tl.drivers(fork(20))


def test_a_lineage_without_cells_of_its_own_is_doubted():
    adata = fork()
    masks = adata.obsm["timeflow_branch_masks"]
    adata.obsm["three"] = masks.assign(stub=masks.all(axis=1))
    tf.tl.drivers(adata, fate_key="three", cross_fit=False)
    assert tf.get.doubts(adata)[["kind", "lineage"]].to_numpy().tolist() == [["no drivers", "stub"]]
    assert "stub" not in set(tf.get.drivers(adata)["lineage"])


@pytest.fixture(scope="module")
def forked():
    """A leaves the trunk first, and B and C part later."""
    return tf.tl.drivers(counts(), copy=True)


def test_a_lineage_opens_with_its_own_fork_and_shares_the_earlier_one(forked):
    table = tf.get.drivers(forked, "B")
    assert list(table["fork"].unique()) == ["B vs C", "B, C vs A"]
    assert set(truth(forked, table[:5])["lineage"]) <= {"B", "C"}
    earlier = [tf.get.drivers(forked, name).query("fork == 'B, C vs A'")["p_adjusted"] for name in "BC"]
    np.testing.assert_array_equal(*earlier)


def test_any_group_is_set_against_another():
    adata = counts()
    tf.tl.drivers(adata, lineages=[["A", "B"], "C"])
    assert set(tf.get.drivers(adata)["fork"]) == {"A, B vs C", "C vs A, B"}
    assert truth(adata, tf.get.drivers(adata, "C")[:3])["lineage"].notna().all()
    for groups in [["A", "B"]], [["A", "B"], "B"], [[], "A", "B"]:
        with pytest.raises(ValueError, match="two groups, and each lineage once"):
            tf.tl.drivers(adata, lineages=groups)


def test_the_heat_map_shows_the_genes_of_each_side_of_a_fork(forked):
    axes = tf.pl.drivers(forked, "B", n_top=3, show=False)
    assert [panel.get_title() for panel in axes] == ["B", "C"]
    one, other = (np.nanmean(panel.images[0].get_array()[:, -20:], axis=1) for panel in axes)
    assert (one > other).tolist() == [True] * 3 + [False] * 3
    assert len(tf.pl.drivers(forked, fork="A vs B, C", show=False)) == 3
    plt.close("all")
    with pytest.raises(KeyError, match="no fork 'A vs B'"):
        tf.pl.drivers(forked, fork="A vs B")
