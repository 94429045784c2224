import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from forks import fork
from pygam import LinearGAM, s
from scipy import sparse

import timeflow as tf
from timeflow.trajectory import trends as trend_fit

TIME = "timeflow_pseudotime"


def grid(table):
    return table.columns.astype(float).to_numpy()


def test_one_lineage_gives_curves_and_a_ranking():
    adata = fork(fates=False)
    assert tf.tl.trends(adata) is None
    curves = adata.varm["timeflow_trends"]
    np.testing.assert_allclose(curves.loc["148-CD34"], 1 - grid(curves), atol=0.01)
    assert adata.varm["timeflow_trends_se"].shape == curves.shape
    ranking = adata.uns["timeflow_trends"]["ranking"].set_index("marker")
    assert list(ranking.index[2:]) == ["pERK1/2", "CD3"]
    assert ranking.loc["pERK1/2", "peak_time"] == pytest.approx(0.5, abs=0.02)
    assert ranking.loc["148-CD34", "switch_time"] == pytest.approx(0.5, abs=0.02)
    assert ranking.loc["148-CD34", "direction"] == "down"


def test_lineages_are_the_default_and_equal_weighted_pygam():
    adata = fork()
    tf.tl.trends(adata, "CD14", smoothness=0.6)
    for name, weights in adata.obsm["timeflow_fate_probabilities"].items():
        curves, on = adata.varm[f"timeflow_trends_{name}"], weights.to_numpy() > 0
        gam = LinearGAM(s(0, lam=0.6)).fit(adata.obs[TIME][on], adata.X[on, 1], weights[on])
        np.testing.assert_allclose(curves.loc["CD14"], gam.predict(grid(curves)), atol=1e-3)
        assert curves.loc["CD3"].isna().all()
    change = adata.uns["timeflow_trends"]["ranking"].set_index("lineage")["change"]
    assert change["Mono"] > 1.3 > 0.05 > change["Ery"]


def test_a_shared_trunk_has_one_curve_whichever_lineages_are_chosen():
    adata = tf.datasets.simulated_marrow(1_500, n_lineages=2)
    tf.tl.pseudotime(adata, adata.uns["root"])
    tf.tl.lineages(adata)
    parting, names = tf.get.tree(adata)["end"].iloc[0], list(adata.obsm["timeflow_fate_probabilities"])
    curves = tf.get.trends(adata)
    trunk = np.linspace(0.02, parting - 0.02)
    for _, marker in curves.groupby("marker", observed=True):
        for column in ("mean", "se"):
            one, other = (
                np.interp(trunk, c["pseudotime"], c[column])
                for _, c in marker.groupby("lineage", observed=True)
            )
            np.testing.assert_allclose(one, other, atol=1e-3)
    alone = tf.get.trends(adata, lineages=names[1])
    np.testing.assert_allclose(
        alone[["mean", "se"]], curves.loc[curves["lineage"] == names[1], ["mean", "se"]]
    )


def test_a_second_call_replaces_its_own_slots_only():
    adata = fork()
    adata.varm["gene_trends_Mono"] = np.zeros((4, 3))
    tf.tl.trends(adata, key_added="other", lineages="Ery")
    tf.tl.trends(adata)
    tf.tl.trends(adata, lineages=False)
    assert {key for key in adata.varm if not key.endswith("_se")} == {
        "gene_trends_Mono",
        "other_trends_Ery",
        "timeflow_trends",
    }


def test_groups_share_a_grid_and_stop_where_their_cells_do():
    adata = fork()
    adata = adata[(adata.obs["sample"] == "P1") | (adata.obs[TIME] < 0.5)].copy()
    adata.X[(adata.obs["sample"] == "P2").to_numpy(), 0] += 1
    tf.tl.trends(adata, groupby="sample", lineages="Mono")
    first, second = (adata.varm[f"timeflow_trends_Mono_{name}"] for name in ("P1", "P2"))
    assert first.columns.equals(second.columns)
    shift = (second - first).loc["148-CD34"]
    np.testing.assert_allclose(shift[grid(first) < 0.48], 1, atol=0.03)
    assert shift[grid(first) > 0.52].isna().all()


def test_a_tiny_group_is_named_and_skipped():
    adata = fork(fates=False)
    adata.obs["sample"] = ["tiny"] * 3 + ["a/b"] * (adata.n_obs - 3)
    with pytest.warns(UserWarning, match="tiny"):
        tf.tl.trends(adata, groupby="sample")
    assert set(adata.varm) == {"timeflow_trends_a_b", "timeflow_trends_a_b_se"}


def test_obs_columns_with_missing_values():
    adata = fork(fates=False)
    adata.obs["score"] = (5 * adata.obs[TIME]).mask(np.arange(adata.n_obs) % 7 == 1)
    tf.tl.trends(adata, ["score", "cd34"])
    result = adata.uns["timeflow_trends"]
    curves = result["obs"]["timeflow_trends"]
    np.testing.assert_allclose(curves.loc["score"], 5 * grid(curves), atol=1e-6)
    assert list(result["ranking"]["marker"]) == ["score", "148-CD34"]


@pytest.mark.parametrize("form", ["csr", "csc", "layer", "view", "backed", "backed csr", "untimed"])
def test_every_form_of_input_gives_the_same_curves(form, tmp_path):
    adata = fork(500)
    expected = tf.tl.trends(adata, copy=True).varm["timeflow_trends_Ery"]
    assert not adata.varm
    if form.endswith(("csr", "csc")):
        adata.X = sparse.csr_matrix(adata.X).asformat(form[-3:])
    if form.startswith("backed"):
        adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    elif form == "layer":
        adata.layers["own"], adata.X = adata.X, adata.X * 0
    elif form == "view":
        adata = adata[np.arange(500)[::-1]]
    elif form == "untimed":
        lost = adata[:2].copy()
        lost.obs[TIME] = [np.inf, np.nan]
        adata = ad.concat([adata, lost], index_unique="-")
    tf.tl.trends(adata, layer="own" if form == "layer" else None)
    pd.testing.assert_frame_equal(adata.varm["timeflow_trends_Ery"], expected, atol=1e-5)


def test_a_sparse_matrix_is_never_made_dense():
    adata = fork(50_000, fates=False)
    adata = ad.AnnData(
        sparse.random_array((50_000, 1_000), density=0.002, format="csr", dtype="f"), adata.obs
    )
    tracemalloc.start()
    tf.tl.trends(adata)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.4 * 4 * adata.n_obs * adata.n_vars


def spoil(adata, fault):
    if fault == "nan":
        adata.X[5, 1] = np.nan
    elif fault == "empty":
        adata.obsm["timeflow_branch_masks"]["Ery"] = False
    elif fault == "constant":
        adata.obs[TIME] = 0.5
    elif fault == "twins":
        adata.obs["sample"] = ["a/b", "a_b"] * (adata.n_obs // 2)


@pytest.mark.parametrize(
    ("fault", "arguments", "message"),
    [
        ("nan", {}, "NaN.*CD14"),
        ("empty", {"lineages": "Ery"}, "'Ery' has no cells"),
        ("constant", {}, "pseudotimes differ"),
        ("twins", {"groupby": "sample"}, "would share"),
        (None, {"markers": "CD99"}, "no marker 'CD99'"),
        (None, {"markers": []}, "no markers"),
        (None, {"markers": "stage"}, "column of numbers"),
        (None, {"lineages": "T"}, "no lineage 'T'"),
        (None, {"groupby": TIME}, "No group"),
        (None, {"smoothness": 0}, "positive"),
        (None, {"n_splines": 3}, "from 4"),
        (None, {"pseudotime_key": "dpt"}, "no 'dpt'"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(fault, arguments, message):
    adata = fork(300)
    spoil(adata, fault)
    with pytest.raises((KeyError, ValueError), match=message):
        tf.tl.trends(adata, **arguments)
    assert not adata.varm
    assert not adata.uns


def test_too_many_curves_are_refused(monkeypatch):
    monkeypatch.setattr(trend_fit, "MAX_CURVES", 7)
    for markers in (None, "CD14"):
        with pytest.raises(ValueError, match="limit of 7 curves"):
            tf.tl.trends(fork(300), markers)


@pytest.mark.parametrize("lineages", [False, "Ery", ("Ery",)])
def test_settings_survive_a_file(lineages, tmp_path):
    adata = fork(300)
    tf.tl.trends(adata, lineages=lineages, smoothness=2, n_splines=8)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    read = ad.read_h5ad(tmp_path / "cells.h5ad")
    again = tf.tl.trends(read, **read.uns["timeflow_trends"]["params"], copy=True)
    pd.testing.assert_frame_equal(*(cells.uns["timeflow_trends"]["ranking"] for cells in (again, adata)))


def test_a_marker_that_does_not_change_has_no_direction():
    adata = fork()
    tf.tl.trends(adata)
    ranking = adata.uns["timeflow_trends"]["ranking"]
    level = ranking["change"] == 0
    assert level.any()
    assert level.equals(ranking["direction"] == "flat")
    assert level.equals(ranking["switch_time"].isna())


def test_a_small_lineage_is_skipped_unless_it_was_named():
    adata = fork()
    adata.obsm["timeflow_branch_masks"].iloc[5:, 1] = False
    with pytest.warns(UserWarning, match=r"no curves: \['Ery'\]"):
        tf.tl.trends(adata)
    assert set(adata.uns["timeflow_trends"]["ranking"]["lineage"]) == {"Mono"}
    with pytest.raises(ValueError, match="Ery has 5"):
        tf.tl.trends(adata, lineages=["Mono", "Ery"])


def test_a_prefix_finds_its_own_pseudotime_and_raw_counts_are_refused():
    adata = fork(fates=False)
    adata.obs["back_pseudotime"] = 1 - adata.obs["timeflow_pseudotime"]
    tf.tl.trends(adata, "CD34", key_added="back")
    assert adata.uns["back_trends"]["ranking"]["direction"].tolist() == ["up"]
    adata.X = np.random.default_rng(0).poisson(1, adata.shape).astype(np.float32)
    with pytest.raises(ValueError, match="raw counts"):
        tf.tl.trends(adata)


def test_stray_cells_do_not_steer_a_curve_and_a_rare_first_stage_does():
    rng = np.random.default_rng(0)
    progenitors, crowd, strays = (
        rng.uniform(0, 0.05, 70),
        rng.uniform(0.1, 0.5, 16_000),
        rng.uniform(0.5, 1, 70),
    )
    time = np.r_[progenitors, crowd, strays]
    values = np.where(time < 0.5, 0.3 + time, -0.5) + rng.normal(0, 0.05, len(time))
    adata = ad.AnnData(values[:, None], obs={"timeflow_pseudotime": time})
    curve = tf.get.trends(adata)
    assert tf.get.ranking(adata)["direction"].tolist() == ["up"]
    assert curve["pseudotime"].iloc[[0, -1]].tolist() == pytest.approx([0, 0.5], abs=0.04)
