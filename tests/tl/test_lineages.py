import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import stats

import timeflow as tf

LABEL, FATES, MASKS = "timeflow_lineage", "timeflow_fate_probabilities", "timeflow_branch_masks"


def with_lineages(adata, root=None):
    tf.tl.pseudotime(adata, adata.uns["root"] if root is None else root)
    tf.tl.lineages(adata)
    return adata


@pytest.fixture(scope="module")
def fitted():
    return with_lineages(tf.datasets.simulated_marrow(5_000))


@pytest.fixture
def adata(fitted):
    return fitted.copy()


def test_it_finds_the_four_lineages_and_names_them_by_their_markers(adata):
    table = pd.crosstab(adata.obs["lineage"], adata.obs[LABEL], normalize="index")
    assert adata.obsm[FATES].shape[1] == 4
    for lineage, markers in [("Neutrophil", "CD15|CD16"), ("Erythroid", "CD71|CD235a"), ("B", "CD19|CD20")]:
        assert table.loc[lineage].filter(regex=markers).sum() > 0.85


def test_early_cells_are_shared_and_late_ones_are_decided(adata):
    fates, masks, stage = adata.obsm[FATES], adata.obsm[MASKS], adata.obs["stage"]
    np.testing.assert_allclose(fates.sum(axis=1), 1)
    assert (adata.obs[LABEL][stage == "HSC"] == "shared").all()
    assert masks[stage == "HSC"].all(axis=None)
    assert fates[stage == "HSC"].max(axis=None) < 0.9
    mature = stage.str.endswith("mature")
    assert fates[mature].max(axis=1).mean() > 0.99
    assert (fates[mature].idxmax(axis=1) == adata.obs[LABEL][mature].astype(str)).all()
    assert not adata.obs["timeflow_weakly_attached"].any()


def test_every_lineage_is_supported_and_every_joint_is_true(adata):
    lineages, tree = tf.get.lineages(adata), tf.get.tree(adata)
    assert (lineages["support"] >= 0.8).all()
    truth = dict(zip(lineages["lineage"], adata.obs["lineage"][lineages["cell"]], strict=True))
    clades = [{truth[name] for name in names} for names in tree["lineages"] if len(names) > 1]
    true = [set(truth.values()), {"Neutrophil", "Monocyte", "B"}, {"Neutrophil", "Monocyte"}]
    assert len(clades) >= 2
    assert all(clade in true for clade in clades)


def test_three_branches_from_one_point_make_an_unresolved_joint():
    rng = np.random.default_rng(0)
    time, arm = np.sort(rng.random(1_500)), rng.integers(1, 4, 1_500)
    values = rng.normal(0, 0.04, (1_500, 10))
    values[:, 0] += np.minimum(time, 0.4)
    values[np.arange(1_500), arm] += np.maximum(time - 0.4, 0)
    tree = tf.get.tree(with_lineages(AnnData(values), 0))
    assert tree["lineages"].map(len).max() == 3
    assert not tree["resolved"][0]


def test_entropy_falls_as_cells_commit(adata):
    entropy = adata.obs["timeflow_fate_entropy"]
    np.testing.assert_allclose(entropy, stats.entropy(adata.obsm[FATES], axis=1), atol=1e-6)
    by_stage = entropy.groupby(adata.obs["stage"], observed=True).mean()
    assert by_stage[["HSC", "NeMo progenitor", "Monocyte early", "Monocyte mature"]].is_monotonic_decreasing
    assert by_stage["HSC"] == pytest.approx(np.log(4), abs=0.05)


def test_the_number_of_lineages_can_be_set_up_to_the_ends_that_there_are(adata):
    tf.tl.lineages(adata, n_lineages=2)
    assert tf.get.lineages(adata).shape[0] == 2
    mature = adata.obs[adata.obs["stage"].str.endswith("mature")]
    labelled = pd.crosstab(mature["lineage"], mature[LABEL])
    assert labelled.shape == (2, 2)
    assert np.count_nonzero(labelled) == 2
    with pytest.raises(ValueError, match="distinct ends"):
        tf.tl.lineages(adata, n_lineages=30)


def test_the_tree_joins_the_users_clusters(adata):
    tf.tl.lineages(adata, groups="stage")
    assert set(adata.obs["stage"][tf.get.lineages(adata)["cell"]].str.split().str[1]) == {"mature"}
    assert adata.obsm[FATES].shape[1] == 4
    # What the user calls one cluster is not split.
    adata.obs["coarse"] = adata.obs["stage"].astype(str).str.replace("Monocyte", "Neutrophil")
    tf.tl.lineages(adata, groups="coarse")
    assert adata.obsm[FATES].shape[1] == 3


def test_sister_clusters_that_are_nearer_to_each_other_than_to_their_parent_stay_ends():
    rng = np.random.default_rng(0)
    time, arm = np.sort(rng.random(3_000)), rng.integers(1, 4, 3_000)
    values = rng.normal(0, 0.03, (3_000, 10))
    values[:, 0] += 2 * np.minimum(time, 0.7)
    values[np.arange(3_000), arm] += 2 * np.maximum(time - 0.7, 0)
    adata = with_lineages(AnnData(values), 0)
    adata.obs["cluster"] = np.where(time < 0.75, "trunk", arm.astype(str))
    tf.tl.lineages(adata, groups="cluster")
    assert sorted(adata.obs["cluster"][tf.get.lineages(adata)["cell"]]) == ["1", "2", "3"]
    assert (adata.obs[LABEL][time < 0.6] == "shared").all()


def test_labels_that_are_no_clusters_are_refused(adata):
    adata.obs["dealt"] = np.random.default_rng(0).choice(list("abcdef"), adata.n_obs)
    with pytest.raises(ValueError, match="no clusters"):
        tf.tl.lineages(adata, groups="dealt")


@pytest.mark.parametrize(
    ("option", "stage", "support"),
    [
        ("via", "B early", 1),
        ("via", "Erythroid intermediate", 0),
        ("avoid", "Erythroid early", 1),
        ("avoid", "B early", 0),
    ],
)
def test_a_route_has_support_only_if_the_cells_take_it(adata, option, stage, support):
    tf.tl.lineages(adata, {"B": {"stage": "B mature"}}, **{option: {"B": {"stage": stage}}})
    assert tf.get.lineages(adata)["support"].item() == pytest.approx(support, abs=0.2)


def test_separate_clusters_are_not_joined(caplog):
    rng, cluster = np.random.default_rng(5), np.repeat(np.arange(4), 150)
    adata = with_lineages(AnnData(rng.normal(0, 4, (4, 20))[cluster] + rng.normal(size=(600, 20))), 0)
    assert np.count_nonzero(pd.crosstab(cluster, adata.obs[LABEL])) == 4
    assert tf.get.lineages(adata)["support"].tolist() == [0] * 4
    np.testing.assert_array_equal(adata.obs["timeflow_weakly_attached"], cluster > 0)
    assert "4 separate clusters" in caplog.text


def test_the_rims_of_a_ribbon_are_no_lineages():
    rng = np.random.default_rng(0)
    values = rng.normal(0, 1, (2_000, 4)) * [1, 1, 3, 1]
    angle = np.sort(rng.uniform(0, np.pi, 2_000))
    values[:, :2] += 8 * np.column_stack([np.cos(angle), np.sin(angle)])
    assert with_lineages(AnnData(values), 0).obsm[FATES].shape[1] == 1


def test_a_lineage_takes_the_side_of_a_loop_that_it_is_told_to():
    rng = np.random.default_rng(0)
    angle = rng.uniform(-np.pi, np.pi, 1_500)
    adata = AnnData(rng.normal(0, 0.05, (1_500, 6)))
    adata.X[:, :2] += np.column_stack([np.cos(angle), np.sin(angle)])
    tf.tl.pseudotime(adata, np.abs(angle).argmin(), weights="euclidean")
    end = {"End": np.abs(angle) > 3}
    for side in (1, -1):
        this, other = np.abs(side * angle - 1.5) < 0.2, np.abs(side * angle + 1.5) < 0.2
        for guide in ({"via": {"End": this}}, {"avoid": {"End": other}}):
            tf.tl.lineages(adata, end, **guide)
            on_it = adata.obsm[MASKS]["End"]
            assert on_it[side * angle > 0].mean() > 0.95
            assert on_it[np.abs(side * angle + 1.5) < 0.1].mean() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terminals": 3}, "n_lineages=3"),
        ({"n_lineages": 0}, "whole number"),
        ({"n_lineages": 2, "terminals": "cell_9"}, "not both"),
        ({"n_lineages": 6, "groups": "event"}, "from 2 to 200"),
        ({"groups": "lineage"}, "no cluster"),
        ({"via": {"B": "cell_9"}}, "lineages' names"),
        ({"terminals": {"B": "cell_9"}, "avoid": {"T": "cell_1"}}, "which terminals= does not"),
        ({"terminals": {"B": "cell_9"}, "avoid": {"B": "cell_9"}}, "reach and avoid"),
    ],
)
def test_contradictory_guidance_is_refused(adata, options, message):
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        tf.tl.lineages(adata, **options)


def test_a_cluster_named_as_a_terminal_keeps_a_gradient(adata):
    tf.tl.lineages(adata, {"lineage": ["Neutrophil", "Monocyte"]})
    monocytes = adata.obs["lineage"] == "Monocyte"
    fate = adata.obsm[FATES]["Monocyte"][monocytes].iloc[adata.obs["true_time"][monocytes].argsort()]
    assert fate.iloc[:50].mean() < 0.7
    assert fate.iloc[-50:].mean() > 0.99


def test_noise_gets_times_a_flag_a_warning_and_no_support(caplog):
    adata = with_lineages(AnnData(np.random.default_rng(0).normal(size=(600, 25))), 0)
    assert np.isfinite(adata.obs["timeflow_pseudotime"]).all()
    assert not adata.uns["timeflow"]["has_trajectory"]
    assert "no trajectory" in caplog.text
    assert tf.get.lineages(adata)["support"].tolist() == [0]


def test_six_islands_in_a_row_are_one_lineage():
    island = np.repeat(np.arange(6), 150)
    values = np.random.default_rng(0).normal(0, 0.05, (900, 10))
    values[:, 0] += island
    adata = with_lineages(AnnData(values), 0)
    assert adata.obs[LABEL].value_counts().tolist() == [900]
    assert (np.diff(adata.obs["timeflow_pseudotime"].groupby(island).median()) > 0.1).all()


def test_a_population_without_intermediates_is_not_routed_through_another_mature_type():
    adata = tf.datasets.simulated_marrow(3_000)
    adata = with_lineages(adata[~adata.obs["stage"].isin(["Monocyte early", "Monocyte intermediate"])].copy())
    share = adata.obsm[MASKS].groupby(adata.obs["stage"], observed=True).mean()
    assert share.shape[1] == 4
    assert share.loc["Neutrophil mature", share.loc["Monocyte mature"].idxmax()] == 0


@pytest.mark.parametrize("doublets", [0, 0.02])
def test_linear_data_gives_one_lineage(doublets):
    adata = with_lineages(tf.datasets.simulated_marrow(4_000, n_lineages=1, doublets=doublets))
    assert adata.obs[LABEL].value_counts().tolist() == [4_000]
    assert (adata.obsm[FATES] == 1).all(axis=None)


@pytest.mark.parametrize("n_features", [2, 3, 5, 10])
def test_a_horseshoe_is_one_lineage_and_a_fork_is_two(n_features):
    rng = np.random.default_rng(0)
    time, side = np.sort(rng.random(3_000)), rng.choice([-1, 1], 3_000)
    shapes = {
        1: (np.cos(5.5 * time), np.sin(5.5 * time)),
        2: (2 * time, side * np.maximum(2 * time - 0.8, 0)),
    }
    for n_lineages, shape in shapes.items():
        values = rng.normal(0, 0.06, (3_000, n_features))
        values[:, :2] += np.column_stack(shape)
        assert with_lineages(AnnData(values), 0).obsm[FATES].shape[1] == n_lineages


def test_a_lineage_with_one_cell_in_a_hundred_is_found():
    adata = with_lineages(tf.datasets.simulated_marrow(10_000, n_lineages=2, shares=[99, 1]))
    found = adata.obs[LABEL][adata.obs["stage"] == "Erythroid mature"].mode()[0]
    assert adata.obsm[FATES].shape[1] == 2
    assert (adata.obs["lineage"][adata.obs[LABEL] == found] == "Erythroid").mean() > 0.95


def test_the_order_of_the_rows_does_not_matter(adata):
    shuffled = tf.tl.lineages(adata[np.random.default_rng(0).permutation(adata.n_obs)], copy=True)
    assert (shuffled.obs[LABEL][adata.obs_names].astype(str) == adata.obs[LABEL].astype(str)).mean() > 0.99


def test_named_terminal_states_leave_the_other_branches_unlabelled(adata):
    stage = adata.obs["stage"]
    tf.tl.lineages(adata, {"B/plasma": {"CD20": "high"}, "Red": stage == "Erythroid mature"})
    assert list(adata.obsm[FATES]) == ["B_plasma", "Red"]
    assert (adata.obs[LABEL][stage == "B intermediate"] == "B_plasma").all()
    assert (adata.obs[LABEL][stage == "Erythroid intermediate"] == "Red").all()
    assert adata.obs[LABEL][stage == "Neutrophil mature"].isna().all()
    tf.tl.lineages(adata, {"stage": ["B mature", "Monocyte mature"]})
    assert list(adata.obsm[MASKS]) == ["B mature", "Monocyte mature"]


@pytest.mark.parametrize("level", [0.9, 5])
def test_a_population_apart_is_weakly_attached_and_shares_no_cells(level):
    marrow = tf.datasets.simulated_marrow(3_000, n_lineages=2)
    apart = np.random.default_rng(0).normal(level, 0.05, (1_000, 20))
    adata = with_lineages(AnnData(np.vstack([marrow.X, apart])), marrow.obs["true_time"].argmin())
    np.testing.assert_array_equal(adata.obs["timeflow_weakly_attached"], np.arange(4_000) >= 3_000)
    (name,) = adata.uns["timeflow_lineages"]["terminals"].query("weakly_attached").index
    np.testing.assert_array_equal(adata.obsm[MASKS][name], np.arange(4_000) >= 3_000)


def test_each_origin_has_its_own_tree():
    part = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    root = part.obs["true_time"].argmin()
    adata = with_lineages(AnnData(np.vstack([part.X, part.X[:, ::-1] + 2])), [root, root + 1_000])
    assert adata.uns["timeflow_lineages"]["segments"]["parent"].tolist() == [-1, -1]
    assert sorted(pd.crosstab(adata.obs[LABEL], adata.obs["timeflow_origin"]).to_numpy().ravel()) == [
        0,
        0,
        1e3,
        1e3,
    ]
    assert not adata.obs["timeflow_weakly_attached"].any()


def test_renaming_reaches_every_slot_and_survives_a_file(adata, tmp_path):
    first, second = adata.obsm[FATES].columns[:2]
    with pytest.raises(ValueError, match="different names"):
        tf.tl.rename_lineages(adata, {first: second})
    tf.tl.rename_lineages(adata, {first: "Red"})
    adata.write_h5ad(tmp_path / "cells.h5ad")
    read = anndata.read_h5ad(tmp_path / "cells.h5ad")
    terminals = read.uns["timeflow_lineages"]["terminals"]
    for names in (
        read.obsm[FATES].columns,
        read.obsm[MASKS].columns,
        read.obs[LABEL].cat.categories,
        terminals.index,
    ):
        assert names[0] == "Red"


def test_stale_graphs_are_refused_and_stale_lineages_dropped(adata):
    with pytest.raises(ValueError, match="stale"):
        tf.tl.lineages(adata[:1_000])
    tf.tl.trends(adata, "CD34")
    tf.tl.pseudotime(adata, 5)
    assert not adata.varm
    assert FATES not in adata.obsm
    assert LABEL not in adata.obs
