"""The trees of real data whose biology is known."""

import anndata
import numpy as np
import pytest
import scanpy as sc
from scipy.sparse.csgraph import dijkstra

import timeflow as tf

MASKS = "timeflow_branch_masks"


def task(data_dir, name):
    return anndata.read_h5ad(data_dir / "ordering" / f"{name}.h5ad")


def shares(adata, column="stage", root=None, **options):
    """Order the cells, and give the share of each label's cells on each lineage."""
    tf.tl.pseudotime(adata, adata.uns["root"] if root is None else root, **options)
    tf.tl.lineages(adata)
    return adata.obsm[MASKS].groupby(adata.obs[column], observed=True).mean()


def assert_apart(share, labels):
    own = share.loc[labels].idxmax(axis=1)
    assert own.is_unique
    np.testing.assert_array_equal(share.loc[labels, own] > 0.5, np.eye(len(labels)))


@pytest.mark.parametrize("seed", [0, 1])
def test_marrow_without_t_cells_has_its_b_stages_on_one_path_and_nk_cells_off_it(data_dir, seed):
    adata = task(data_dir, "marrow")
    kept = ~adata.obs["stage"].str.endswith(" T") & (np.random.default_rng(seed).random(adata.n_obs) < 0.9)
    adata = adata[kept | (adata.obs_names == adata.uns["root"])].copy()
    share = shares(adata)
    b_cells = share[share.loc["Mature CD38lo B"].idxmax()]
    assert (b_cells[["HSC", "Pre-B I", "Pre-B II", "Mature CD38mid B"]] > 0.7).all()
    assert b_cells["NK"] < 0.1
    ends = ["Mature CD38lo B", "CD11bhi Monocyte", "NK", "Plasmacytoid DC"]
    assert_apart(share, ends)
    support, own = tf.get.lineages(adata).set_index("lineage")["support"], share.loc[ends].idxmax(axis=1)
    # From one subsample to the next, 23 to 30 of the 30 trees have the NK cells' lineage.
    assert (support[own[ends[:3]]] >= [0.8, 0.8, 0.7]).all()
    assert set(support.index[support >= 0.8]) <= set(own)


def test_t_cells_are_weakly_attached_in_a_small_sample_of_marrow_too(data_dir):
    adata = task(data_dir, "marrow")
    adata = adata[(np.arange(adata.n_obs) % 10 == 0) | (adata.obs_names == adata.uns["root"])].copy()
    shares(adata)
    weak = adata.obs.groupby("stage", observed=True)["timeflow_weakly_attached"].mean()
    np.testing.assert_array_equal(weak > 0.5, weak.index.str.endswith(" T"))


def test_thymocytes_are_selected_only_after_they_are_double_positive(data_dir, monkeypatch):
    monkeypatch.setenv("TIMEFLOW_CACHE", str(data_dir / "originals"))
    adata = tf.datasets.thymus()
    double, selected = map(adata.to_df().eval, ["CD4 > 2.5 and CD8 > 2.5", "CD69 > 2 and CD3 > 2.5"])
    tf.pp.scale(adata)
    tf.tl.pseudotime(adata, "CD117 high, CD4 low, CD8 low")
    roots = adata.obs_names.get_indexer(adata.uns["timeflow"]["roots"])
    along_tree = dijkstra(adata.obsp["timeflow_tree"], indices=roots, min_only=True)
    for time in (adata.obs["timeflow_pseudotime"], along_tree):
        assert np.mean(time[selected] < np.median(time[double])) < 0.015


def test_mouse_marrow_has_one_monocyte_lineage(data_dir):
    share = shares(adata := task(data_dir, "mouse_marrow"))
    assert_apart(share, ["IgDpos IgMpos B cells", "Classical Monocytes", "Eosinophils", "pDCs"])
    assert not adata.obs["timeflow_weakly_attached"][adata.obs["stage"].str.contains(" B")].any()
    monocytes = share[share.loc["Classical Monocytes"].idxmax()]
    assert (monocytes[["GMP", "Intermediate Monocytes", "Non-Classical Monocytes"]] > 0.8).all()


def test_mixtures_of_cell_lines_end_in_the_pure_lines(data_dir):
    assert_apart(shares(task(data_dir, "mixture_rna")), ["0-9-0", "0-0-9"])


def test_a_time_course_of_islands_is_one_lineage(data_dir):
    assert shares(task(data_dir, "endoderm_rna")).shape[1] == 1


def test_named_fates_are_kept_apart_where_the_data_show_one_sheet(data_dir):
    adata = task(data_dir, "myeloid_rna")
    assert_apart(shares(adata), ["Erythrocyte", "Monocytes"])
    tf.tl.lineages(adata, {"stage": ["Erythrocyte", "Monocytes", "Neutrophils"]})
    fates = adata.obsm["timeflow_fate_probabilities"].groupby(adata.obs["stage"], observed=True).mean()
    assert (fates.loc[list(fates)].idxmax(axis=1) == list(fates)).all()


@pytest.mark.parametrize(
    ("name", "fates"), [("worm", ["ASG", "AWA", "AWB"]), ("larry", ["Monocyte", "Neutrophil", "Baso"])]
)
def test_fates_stay_apart_with_15_and_with_50_components(data_dir, name, fates):
    adata = anndata.read_h5ad(data_dir / "counts" / f"{name}.h5ad")
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    components = sc.pp.pca(sc.pp.scale(adata.X.toarray(), max_value=10), 50, svd_solver="randomized")
    first = np.flatnonzero(adata.obs["time"] == np.min(adata.obs["time"].to_numpy()))
    root = first[np.linalg.norm(components[first] - np.median(components[first], axis=0), axis=1).argmin()]
    for n_components in (15, 50):
        adata.obsm["X_pca"] = components[:, :n_components]
        share = shares(adata, "cell_type", int(root), use_rep="X_pca")
        assert_apart(share, fates)
        for lineage in share:
            gene = lineage.split()[0].removesuffix("+")
            detected = adata[:, gene].to_df()[gene] > 0
            assert detected[adata.obs["timeflow_lineage"] == lineage].mean() > detected.mean()


def test_the_early_embryo_has_all_three_fates_open(data_dir):
    adata = anndata.read_h5ad(data_dir / "timecourse" / "guo.h5ad")
    share = shares(adata, "cell_type", {"stage": "1C"})
    assert_apart(share, ["TE", "EPI"])
    assert set(adata.obs["stage"][tf.get.lineages(adata)["cell"]]) == {"64C"}
    tf.tl.lineages(adata, {"cell_type": ["TE", "PE", "EPI"]})
    early = adata.obs["stage"].isin(["1C", "2C", "4C", "8C"])
    assert adata.obsm["timeflow_fate_probabilities"][early].min(axis=None) >= 0.1
