"""Times, trees and fates follow what the user knows."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import timeflow as tf
from timeflow.cli._options import named_stages
from timeflow.ordering.paths import results

TIME, MASKS = "timeflow_pseudotime", "timeflow_branch_masks"


def along(curve, n_cells=1_500, noise=0.04, seed=0):
    rng = np.random.default_rng(seed)
    time = rng.random(n_cells)
    values, drawn = rng.normal(0, noise, (n_cells, 8)), np.column_stack(curve(time))
    values[:, : drawn.shape[1]] += drawn
    adata = anndata.AnnData(values.astype(np.float32))
    adata.obs["true_time"] = time
    return adata


def ring(time):
    return 0.5 * np.cos(2 * np.pi * time), 0.5 * np.sin(2 * np.pi * time)


def near(adata, time, n=10):
    return (adata.obs["true_time"] - time).abs().argsort().iloc[:n].tolist()


def agreement(adata, cells=slice(None)):
    return spearmanr(adata.obs[TIME][cells], adata.obs["true_time"][cells])[0]


@pytest.fixture(scope="module")
def marrow():
    return tf.datasets.simulated_marrow(3_000, n_lineages=3)


def stages(*names):
    return {name: [{"stage": f"{name} intermediate"}, {"stage": f"{name} mature"}] for name in names}


def test_milestones_turn_a_stretch_round_that_a_short_cut_reversed():
    adata = along(lambda time: ring(0.97 * time))
    root, middle = near(adata, 0.02), adata.obs["true_time"].between(0.05, 0.95)
    assert agreement(tf.tl.pseudotime(adata, root, copy=True), middle) < 0.5
    tf.tl.pseudotime(adata, root, milestones=[near(adata, time) for time in (0.3, 0.6, 0.9)])
    assert agreement(adata, middle) > 0.95
    (doubt,) = tf.get.doubts(adata).query("kind == 'contradicted milestone'").itertuples()
    assert "milestone 3 come before those of milestone 2" in doubt.message
    assert adata.obs[TIME].iloc[near(adata, 0.75)].between(doubt.start, doubt.end).all()


def test_markers_that_tell_the_stages_apart_count_most():
    adata = along(lambda time: (0.4 * time,), noise=0.03)
    adata.X[:, 1:4] += np.random.default_rng(1).normal(0, 0.2, (adata.n_obs, 1))  # Such as size.
    root, milestones = near(adata, 0.03), [near(adata, 0.5), near(adata, 0.97)]
    unguided = agreement(tf.tl.pseudotime(adata, root, copy=True))
    assert agreement(tf.tl.pseudotime(adata, root, milestones=milestones, copy=True)) > max(
        0.9, unguided + 0.1
    )
    milestones[0][0], milestones[1][0], root[0] = root[1], root[2], milestones[1][1]
    assert agreement(tf.tl.pseudotime(adata, root, milestones=milestones, copy=True)) > 0.88


def test_straight_lines_do_not_fold_a_spiral():
    adata = along(
        lambda time: [(0.2 + 0.6 * time) * turn(10 * time) for turn in (np.cos, np.sin)], 3_000, 0.02
    )
    tf.tl.pseudotime(adata, near(adata, 0), milestones=[near(adata, 0.5), near(adata, 1)])
    assert agreement(adata) > 0.99
    assert tf.get.doubts(adata).empty


def test_named_lineages_keep_their_names_and_others_are_still_found(marrow):
    first, *others = marrow.uns["lineages"]
    unguided = tf.tl.lineages(tf.tl.pseudotime(marrow, {"stage": "HSC"}, copy=True), copy=True)
    adata = tf.tl.pseudotime(marrow, {"stage": "HSC"}, milestones=stages(first), copy=True)
    before = adata.obs[TIME].copy()
    tf.tl.lineages(adata)
    assert adata.obs[TIME].equals(before)
    assert adata.obsm[MASKS].columns[0] == first
    assert adata.obsm[MASKS].shape[1] == 3
    assert tf.get.lineages(adata)["support"].max() <= tf.get.lineages(unguided)["support"].max()
    for name in (first, *others):
        assert agreement(adata, adata.obs["stage"].isin(marrow.uns["lineages"][name])) > 0.97
        mature = adata.obs["stage"] == f"{name} mature"
        assert adata.obsm[MASKS][first][mature].mean() == pytest.approx(float(name == first), abs=0.02)
    assert adata.obsm[MASKS][first][adata.obs["stage"] == "HSC"].mean() > 0.95


def test_a_bent_trunk_stays_shared_and_a_signature_names_a_population():
    adata = tf.datasets.simulated_marrow(5_000)
    milestones = stages("Neutrophil", "Monocyte")
    milestones["Monocyte"][1] = "CD14 high"
    tf.tl.pseudotime(adata, "CD34 high, CD38 low", milestones=milestones)
    tf.tl.lineages(adata)
    masks, stage = adata.obsm[MASKS], adata.obs["stage"]
    assert adata.obsm["timeflow_milestones"].iloc[:, -1].sum() > 100
    assert masks.shape[1] == 4
    assert masks[["Neutrophil", "Monocyte"]][stage.str.startswith("NeMo")].all(axis=1).mean() > 0.85
    assert masks["Monocyte"][stage == "Monocyte mature"].mean() > 0.98


@pytest.mark.parametrize("seed", range(4))
def test_a_thin_loop_is_found_from_one_cell(seed):
    adata = along(lambda time: [0.4 * np.cos(2 * np.pi * (time - k / 8)) for k in range(8)], seed=seed)
    tf.tl.pseudotime(adata, near(adata, 0, 1), milestones=[near(adata, 0.2)], loop=True)
    assert agreement(adata, adata.obs["true_time"].between(0.05, 0.95)) > 0.99


def test_a_loop_that_is_not_there_is_doubted(marrow):
    assert list(tf.get.doubts(tf.tl.pseudotime(marrow, {"stage": "HSC"}, loop=True, copy=True))["kind"]) == [
        "no loop"
    ]


def test_the_order_of_the_rows_does_not_count(marrow, tmp_path):
    milestones = stages(*list(marrow.uns["lineages"])[:2])
    adata = tf.tl.pseudotime(marrow, {"stage": "HSC"}, milestones=milestones, copy=True)
    shuffled = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    shuffled.write_h5ad(tmp_path / "a.h5ad")
    read = tf.tl.lineages(anndata.read_h5ad(tmp_path / "a.h5ad"), copy=True)[adata.obs_names]
    tf.tl.lineages(adata)
    assert (read.obsm[MASKS] == adata.obsm[MASKS]).to_numpy().mean() > 0.99
    tf.tl.pseudotime(shuffled, {"stage": "HSC"}, milestones=milestones)
    assert shuffled.obs[TIME].corr(adata.obs[TIME]) > 0.9999


def test_each_call_of_lineages_replaces_the_guides_of_the_last():
    adata = along(lambda time: ring(0.97 * time))
    tf.tl.pseudotime(adata, near(adata, 0.02))
    before, middle = adata.obs[TIME].copy(), adata.obs["true_time"].between(0.1, 0.75)
    tf.tl.trends(adata, lineages=False)
    end = {"A": near(adata, 0.8)}
    tf.tl.lineages(adata, end, via={"A": near(adata, 0.4)})
    assert agreement(adata, middle) > 0.95
    assert "timeflow_trends" not in adata.uns
    tf.tl.lineages(adata, end, avoid={"A": adata.obs["true_time"].between(0.86, 0.98).to_numpy()})
    assert agreement(adata, middle) > 0.95
    tf.tl.lineages(adata)
    assert adata.obs[TIME].equals(before)
    assert not {"timeflow_unguided", "timeflow_guides"} & set(adata.obsm)


def test_the_papers_times_stay():
    adata = along(lambda time: (time,), 400)
    tf.tl.pseudotime(adata, near(adata, 0), method="paper", weights="euclidean")
    before = adata.obs[TIME].copy()
    tf.tl.lineages(adata, {"A": near(adata, 1)}, via={"A": near(adata, 0.5)})
    assert adata.obs[TIME].equals(before)


@pytest.mark.parametrize("guide", ["milestones", "terminals"])
def test_a_reference_of_several_samples_keeps_their_guides(marrow, guide):
    names, parts = list(marrow.uns["lineages"])[:2], [marrow[half::2].copy() for half in (0, 1)]
    for part in parts:
        tf.tl.pseudotime(part, {"stage": "HSC"}, milestones=stages(*names) if guide == "milestones" else None)
        tf.tl.lineages(
            part, {name: own[-1] for name, own in stages(*names).items()} if guide == "terminals" else None
        )
        tf.tl.rename_lineages(part, {names[0]: "Renamed"})
    lineages = tf.Reference.from_adata(parts).lineages
    assert lineages[:2] == ["Renamed", names[1]]
    assert len(lineages) == {"milestones": 3, "terminals": 2}[guide]


@pytest.mark.parametrize("direction", [1, -1])
def test_a_loop_is_gone_round_once(direction):
    adata = along(lambda time: ring(direction * time), 3_000, 0.05)
    inner = adata.obs["true_time"].between(0.05, 0.95)
    tf.tl.pseudotime(adata, near(adata, 0), loop=True)
    assert abs(agreement(adata, inner)) > 0.99
    assert list(tf.get.doubts(adata)["kind"]) == ["direction of the loop"]
    tf.tl.pseudotime(adata, near(adata, 0), loop=True, milestones=[near(adata, 0.2)])
    tf.tl.lineages(adata)
    assert agreement(adata, inner) > 0.99
    assert adata.obsm[MASKS].shape[1] == 1
    assert adata.obsm[MASKS].all(axis=None)
    assert tf.get.doubts(adata).empty


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"milestones": "CD14 high"}, ValueError, "takes a list"),
        ({"milestones": {"stage": "HSC"}}, ValueError, "single stage in a list"),
        ({"milestones": {"B": []}}, ValueError, "takes a list"),
        ({"milestones": list(range(1, 200))}, ValueError, "outer list"),
        ({"milestones": [5, 5]}, ValueError, "same cells twice"),
        ({"milestones": {"B": [0]}}, ValueError, "or the root"),
        ({"milestones": {"B": [5, "nobody"]}}, KeyError, "nobody"),
        ({"milestones": {"shared": [5]}}, ValueError, "different names"),
        ({"milestones": {"A": [5], "B": [6]}, "loop": True}, ValueError, "one lineage"),
        ({"milestones": [5], "method": "paper"}, ValueError, "takes no guides"),
    ],
)
def test_bad_milestones_are_named(marrow, options, error, message):
    with pytest.raises(error, match=message):
        tf.tl.pseudotime(marrow, 0, **options)
    assert TIME not in marrow.obs


def test_the_command_line_tells_thresholds_from_the_next_stage():
    text = "CD34 > 0.5, CD38 >= 1e-1 > stage=HSC>CD14 > 1k"
    assert named_stages(text) == ("", ["CD34 > 0.5, CD38 >= 1e-1", "stage=HSC", "CD14 > 1k"])


def test_sister_ends_in_one_sheet_are_not_on_each_others_lineage(data_dir):
    adata = anndata.read_h5ad(data_dir / "ordering" / "myeloid_rna.h5ad")
    milestones = {end: [{"stage": "GMP"}, {"stage": end}] for end in ("Monocytes", "Neutrophils")}
    tf.tl.pseudotime(adata, adata.uns["root"], milestones=milestones)
    tf.tl.lineages(adata)
    shares = adata.obsm["timeflow_branch_masks"].groupby(adata.obs["stage"], observed=True).mean()
    np.testing.assert_array_equal(shares.loc[list(milestones), list(milestones)] > 0.5, np.eye(2))
    assert (shares.loc["GMP", list(milestones)] > 0.7).all()


def test_other_milestones_reuse_the_graph_and_give_what_a_first_call_would(marrow, monkeypatch):
    root, searches = marrow.uns["root"], []
    expected = tf.tl.pseudotime(marrow, root, milestones=stages("Erythroid"), copy=True)
    adata = tf.tl.pseudotime(marrow, root, milestones=stages("B", "Neutrophil"), copy=True)
    search = results.nearest_neighbors
    monkeypatch.setattr(results, "nearest_neighbors", lambda *args: searches.append(1) or search(*args))
    tf.tl.pseudotime(adata, root, milestones=stages("Erythroid"))
    assert not searches
    pd.testing.assert_frame_equal(adata.obs, expected.obs, check_like=True)
    assert adata.obsm["timeflow_milestones"].equals(expected.obsm["timeflow_milestones"])
    assert adata.uns["timeflow"].keys() == expected.uns["timeflow"].keys()

    for change in ({"root": 5}, {"n_neighbors": 10}, {"markers": list(adata.var_names[:15])}):
        tf.tl.pseudotime(adata, **{"root": root} | change, milestones=stages("Erythroid"), copy=True)
    adata.X[0, 0] += 0.1
    tf.tl.pseudotime(adata, root, milestones=stages("Erythroid"))
    assert len(searches) == 4
