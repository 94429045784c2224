"""The default ordering: its accuracy, and what must not change it."""

import anndata
import numpy as np
import pytest
from anndata import AnnData
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

import timeflow as tf
from timeflow.trajectory.model import Prior, Trajectory

TIME = "timeflow_pseudotime"


def ordered(adata, root=None, **options):
    return tf.tl.pseudotime(adata, adata.uns["root"] if root is None else root, copy=True, **options).obs


def accuracy(obs):
    return obs[TIME].corr(obs["true_time"], method="spearman")


@pytest.fixture(scope="module")
def marrow():
    return tf.datasets.simulated_marrow(3_000, noise=0.08)


@pytest.fixture(scope="module")
def obs(marrow):
    return ordered(marrow)


def test_it_recovers_true_time_better_than_the_papers_method(marrow, obs):
    assert accuracy(obs) > max(0.9, accuracy(ordered(marrow, method="paper")))
    assert (obs[TIME].min(), obs[TIME].max()) == (0, 1)
    np.testing.assert_allclose(obs[TIME], obs["timeflow_path_length"] / obs["timeflow_path_length"].max())


def test_two_seeds_agree(marrow, obs):
    assert obs[TIME].corr(ordered(marrow, rng=1)[TIME], method="spearman") > 0.99


def test_the_interval_covers_the_true_time_of_nine_cells_in_ten():
    rng = np.random.default_rng(0)
    time = rng.random(2_000)
    # Waves out of phase move at one speed, so true time is pseudotime but for its origin and unit.
    values = np.cos(np.pi * (time[:, None] + np.arange(12) / 6)) + rng.normal(0, 0.25, (2_000, 12))
    obs = ordered(AnnData(values), int(time.argmin()))
    true_time = obs[TIME].mean() + obs[TIME].std() * stats.zscore(time)
    assert 0.85 < np.mean(np.abs(obs[TIME] - true_time) <= 1.645 * obs["timeflow_pseudotime_sd"]) < 0.95


def test_the_stored_trajectory_places_the_cells_at_their_times(marrow, tmp_path):
    tf.tl.pseudotime(marrow, marrow.uns["root"], copy=True).write_h5ad(tmp_path / "ordered.h5ad")
    adata = tf.read(tmp_path / "ordered.h5ad")
    trajectory = Trajectory.of_record(adata.uns["timeflow"]["trajectory"])
    open_fates = np.ones((adata.n_obs, trajectory.topology.n_lineages))
    prior = Prior(np.zeros(adata.n_obs), np.full(adata.n_obs, np.inf), open_fates, 3)
    errors = trajectory.place(adata[:, adata.uns["timeflow"]["features"]].X, prior).time - adata.obs[TIME]
    assert abs(errors.median()) < 0.005
    assert errors.abs().median() < 0.02


def test_doublets_and_debris_do_not_short_circuit_lineages(obs):
    dirty = tf.datasets.simulated_marrow(3_000, noise=0.08, doublets=0.02, debris=0.005)
    assert accuracy(ordered(dirty)) > accuracy(obs) - 0.02


def test_a_few_cells_between_the_ends_of_a_horseshoe_do_not_fold_it():
    rng = np.random.default_rng(0)
    angle = np.sort(rng.uniform(0, 1.6 * np.pi, 2_000))
    arc = np.column_stack([np.cos(angle), np.sin(angle), np.zeros((2_000, 4))])
    values = np.vstack([arc, np.linspace(arc[0], arc[-1], 8)]) + rng.normal(0, 0.05, (2_008, 6))
    assert stats.spearmanr(ordered(AnnData(values), 0)[TIME].iloc[:2_000], angle).statistic > 0.98


@pytest.mark.parametrize("n_far", [1, 30])
def test_a_small_far_group_does_not_own_the_range(marrow, n_far):
    adata = marrow.copy()
    far = adata.obs["true_time"].rank(ascending=False).to_numpy() <= n_far
    adata.X[far] += 20
    assert ordered(adata)[TIME][~far].max() > 0.9


@pytest.mark.parametrize("value", [-999, 3e38])
def test_one_wild_value_changes_neither_the_order_nor_the_lineages(marrow, obs, value):
    adata = marrow.copy()
    adata.obsm["wild"] = adata.X.copy()
    adata.obsm["wild"][7, 3] = value
    tf.tl.pseudotime(adata, adata.uns["root"], use_rep="wild")
    tf.tl.lineages(adata)
    assert adata.obs[TIME].corr(obs[TIME]) > 0.99
    assert adata.obsm["timeflow_fate_probabilities"].shape[1] == 4


def test_mislabelled_cells_in_a_root_population_start_no_false_origin(marrow):
    stem = (marrow.obs["stage"] == "HSC").to_numpy()
    strays = marrow.obs["true_time"].rank(ascending=False).to_numpy() <= 3
    obs = ordered(marrow, stem | strays)
    assert (obs[TIME][stem | strays] == 0).all()
    assert accuracy(obs[~strays]) > 0.9


def test_one_mislabelled_root_among_nineteen_starts_no_false_origin():
    adata = tf.datasets.simulated_marrow(1_500, n_lineages=1)
    rank = adata.obs["true_time"].rank().to_numpy()
    roots = (rank <= 18) | (rank == 1_400)
    assert accuracy(ordered(adata, roots, weights="euclidean")[~roots]) > 0.95


def test_a_small_group_of_roots_starts_paths_beside_a_large_one():
    adata = tf.datasets.simulated_marrow(4_000, n_lineages=1)
    rank = adata.obs["true_time"].rank().to_numpy()
    time = ordered(adata, (rank <= 604) | (rank > 4_000 - 63), weights="euclidean")[TIME]
    middle = time[(rank > 1_800) & (rank < 2_400)].median()
    assert stats.spearmanr(time[rank < 1_400], rank[rank < 1_400]).statistic > 0.8
    assert time[(rank > 3_800) & (rank <= 4_000 - 63)].median() < middle / 2


def test_an_island_of_roots_is_the_origin_and_no_lineage():
    adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    first = (adata.obs["true_time"].rank() <= 60).to_numpy()
    adata.X[first, 0] += 3
    roots = first | (adata.obs["true_time"].rank() == 900)
    tf.tl.pseudotime(adata, roots)
    tf.tl.lineages(adata)
    assert accuracy(adata.obs[~roots]) > 0.95
    assert (adata.uns["timeflow_lineages"]["terminals"]["pseudotime"] > 0.5).all()


@pytest.mark.parametrize("n_cells", [10, 40, 200])
def test_few_cells_are_ordered(n_cells):
    assert accuracy(ordered(tf.datasets.simulated_marrow(n_cells, n_lineages=1))) > 0.8


@settings(max_examples=4)
@given(
    st.integers(0, 99),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([np.array, sparse.csr_matrix]),
)
def test_layout_does_not_change_the_result(seed, dtype, container):
    adata, rng = tf.datasets.simulated_marrow(500, 10, n_lineages=2, rng=seed), np.random.default_rng(seed)
    expected = ordered(adata)[TIME]
    other = adata[rng.permutation(500)].copy()
    other.X = container(other.X.astype(dtype))
    np.testing.assert_allclose(ordered(other)[TIME][expected.index], expected, atol=1e-5)
    assert ordered(other[:, rng.permutation(10)])[TIME].corr(expected, method="spearman") > 0.99


@pytest.mark.parametrize("task", ["marrow_mono", "mouse_mono", "endoderm_rna"])
def test_it_beats_both_peers_on_real_data(data_dir, task):
    adata = anndata.read_h5ad(data_dir / "ordering" / f"{task}.h5ad")
    tf.tl.pseudotime(adata, adata.uns["root"])
    ours, *peers = (
        tf.metrics.ordering(adata, "stage", stages=adata.uns["lineages"], pseudotime_key=f"{tool}_pseudotime")
        for tool in ("timeflow", "dpt", "palantir")
    )
    assert all(ours["concordance"] > peer["concordance"] for peer in peers)
