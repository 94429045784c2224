"""Large roots, roots that converge, and the one forest that the ordering and the lineages share."""

from unittest import mock

import anndata
import numpy as np
import pytest
import scanpy as sc
from scipy.stats import spearmanr

import timeflow as tf
from timeflow.ordering.tree.forest import Forest

TIME = "timeflow_pseudotime"


def test_a_large_root_is_ordered_within_itself():
    adata = tf.datasets.simulated_marrow(3_000, n_lineages=2)
    root = (adata.obs["true_time"].rank() <= 750).to_numpy()
    tf.tl.pseudotime(adata, root)
    tf.tl.lineages(adata)
    obs = adata.obs[root]
    assert (obs[TIME] == 0).mean() < 0.05
    assert (obs["timeflow_pseudotime_sd"][obs[TIME] > 0] > 0).all()
    assert spearmanr(obs[TIME], obs["true_time"])[0] > 0.8
    assert len(adata.uns["timeflow"]["roots"]) == 750
    assert adata.obsm["timeflow_branch_masks"][root].shape[1] == 2


@pytest.mark.parametrize("seed", [2, 7])
def test_no_lineage_of_the_pancreas_ends_in_its_ducts_or_lacks_cells(data_dir, seed):
    adata = anndata.read_h5ad(data_dir / "counts" / "pancreas.h5ad")
    adata = adata[np.random.default_rng(seed).random(adata.n_obs) < 0.8].copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=1_000, subset=True)
    adata.obsm["X_pca"] = sc.pp.pca(sc.pp.scale(adata.X.toarray(), max_value=10), 50, svd_solver="randomized")
    tf.tl.pseudotime(adata, {"clusters": "Ductal"})
    tf.tl.lineages(adata)
    lineages = tf.get.lineages(adata)
    assert (adata.obs[TIME] == 0).mean() < 0.02
    assert set(adata.obs["clusters"][lineages["cell"]]) <= {"Alpha", "Beta", "Delta", "Epsilon"}
    assert (lineages["n_cells"] > 0).all()


@pytest.mark.parametrize("lengths", [(1, 1), (0.6, 1.5)])
def test_two_roots_converge_on_one_lineage(lengths):
    rng = np.random.default_rng(0)
    arm = np.repeat([0, 1, 2], [int(1_000 * length) for length in (*lengths, 1)])
    along, values = rng.random(len(arm)), rng.normal(0, 0.05, (len(arm), 10))
    values[np.arange(len(arm)), arm] += np.where(arm == 2, along, (1 - along) * np.r_[lengths, 0][arm])
    adata = anndata.AnnData(values)
    tf.tl.pseudotime(adata, (arm < 2) & (along < 0.05))
    tf.tl.lineages(adata)
    time = adata.obs[TIME].to_numpy()
    assert adata.obs["timeflow_lineage"].value_counts().tolist() == [adata.n_obs]
    assert min(spearmanr(along[arm == own], time[arm == own])[0] for own in range(3)) > 0.9
    starts, joins = (
        [np.median(time[(arm == own) & at]) for own in (0, 1)] for at in (along < 0.15, along > 0.9)
    )
    assert max(starts) < 0.2
    assert joins[0] == pytest.approx(joins[1], abs=0.05)

    milestones = [(arm == 2) & (abs(along - place) < 0.05) for place in (0.2, 0.95)]
    tf.tl.pseudotime(adata, (arm < 2) & (along < 0.05), milestones=milestones)
    assert min(spearmanr(along[arm == own], adata.obs[TIME][arm == own])[0] for own in range(3)) > 0.9


def test_a_root_of_their_own_for_t_cells_leaves_the_marrow_as_it_was(data_dir):
    adata = anndata.read_h5ad(data_dir / "ordering" / "marrow.h5ad")
    adata = adata[(np.arange(adata.n_obs) % 5 == 0) | (adata.obs_names == adata.uns["root"])].copy()
    is_t, stage = adata.obs["stage"].str.endswith(" T"), adata.obs["stage"]
    before = tf.tl.pseudotime(adata, adata.uns["root"], copy=True).obs[TIME]
    tf.tl.pseudotime(adata, [adata.uns["root"], adata.obs_names[stage == "Naive CD4+ T"][0]])
    assert spearmanr(before[~is_t], adata.obs[TIME][~is_t])[0] > 0.9
    assert adata.obs[TIME][stage.isin(["HSC", "Naive CD4+ T"])].quantile(0.75) < 0.3


def test_a_large_root_on_a_loop_comes_first():
    rng = np.random.default_rng(0)
    turn, values = rng.random(1_500), rng.normal(0, 0.04, (1_500, 8))
    values[:, :2] += np.column_stack([np.cos(2 * np.pi * turn), np.sin(2 * np.pi * turn)]) / 2
    adata = anndata.AnnData(values)
    tf.tl.pseudotime(adata, turn < 0.3, milestones=[abs(turn - 0.45) < 0.02], loop=True)
    assert spearmanr(adata.obs[TIME], turn)[0] > 0.95


def test_the_lineages_are_those_of_the_orderings_forest():
    adata = tf.datasets.simulated_marrow(2_000)
    tf.tl.pseudotime(adata, adata.uns["root"])
    with mock.patch.object(Forest, "grow", side_effect=AssertionError("A second forest was grown.")):
        read = tf.tl.lineages(adata, copy=True)
    # Asking for as many lineages as there are grows the same trees again.
    tf.tl.lineages(adata, n_lineages=4)
    assert read.obsm["timeflow_branch_masks"].equals(adata.obsm["timeflow_branch_masks"])
    assert tf.get.lineages(read).equals(tf.get.lineages(adata))
    np.testing.assert_array_equal(
        adata.uns["timeflow"]["trajectory"]["leads_to"], read.uns["timeflow_lineages"]["leads_to"]
    )
