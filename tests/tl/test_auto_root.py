import numpy as np
import pytest
from anndata import AnnData
from scipy import sparse
from scipy.sparse.linalg import svds

import timeflow as tf


@pytest.fixture
def adata():
    return tf.datasets.simulated_marrow(3_000)


def choose(adata, **options):
    tf.tl.pseudotime(adata, "auto", weights="euclidean", **options)
    return adata.obs["true_time"][adata.uns["timeflow"]["roots"][0]], adata.uns["timeflow"]["auto_root"]


@pytest.mark.parametrize("spelling", ["CD34", "148Nd-cd34", "cKit", "c-Kit BV421", "Prom1"])
def test_a_stem_marker_is_found_under_its_usual_spellings(adata, spelling):
    adata.var_names = [spelling, *adata.var_names[1:]]
    true_time, record = choose(adata)
    assert true_time < 0.1
    assert "low CD38" in record["evidence"]
    assert record["candidates"]["score"].is_monotonic_decreasing
    assert len(record["candidates"]) == 5


def test_capture_times_outrank_markers(adata):
    adata.obs["day"] = np.where(adata.obs["stage"] == "B mature", "D0", "D2")
    true_time, record = choose(adata)
    assert true_time > 0.7
    assert "day" in record["evidence"]


@pytest.mark.parametrize("shift", [0, 0.08])
def test_days_that_are_mere_batches_do_not_outrank_markers(adata, shift):
    adata.obs["day"] = np.random.default_rng(0).choice([1, 2, 3], adata.n_obs)
    adata.X += shift * adata.obs[["day"]].to_numpy(np.float32)
    assert choose(adata)[0] < 0.15


def test_rna_starts_where_most_genes_are_expressed():
    marrow, rng = tf.datasets.simulated_marrow(800, n_lineages=1), np.random.default_rng(0)
    detected = rng.random((800, 1_200)) < 0.3 - 0.2 * marrow.obs[["true_time"]].to_numpy()
    adata = AnnData(sparse.csr_matrix(detected * 0.7), obs=marrow.obs, obsm={"X_pca": marrow.X})
    true_time, record = choose(adata, use_rep="X_pca")
    assert true_time < 0.2
    assert "genes" in record["evidence"]


def test_without_evidence_it_lists_the_ends_and_stops(adata):
    adata.var_names = [f"M{i}" for i in range(20)]
    adata.obs["Time"] = np.arange(3_000.0)
    with pytest.raises(ValueError, match=r"(?s)too weak.*ends of the data.*cell_\d+"):
        choose(adata)
    assert "timeflow" not in adata.uns


def test_a_stem_marker_that_no_population_has_is_not_trusted(adata):
    adata.X[:, 0] = np.random.default_rng(0).normal(0.2, 0.05, 3_000)
    with pytest.raises(ValueError, match="clearly positive for CD34"):
        choose(adata)


@pytest.mark.parametrize(("share", "seed"), [(1, 0), (0.3, 4)])
def test_the_worm_starts_at_a_cell_of_the_first_time(data_dir, share, seed):
    adata = tf.read(data_dir / "counts" / "worm.h5ad")
    adata.X = np.log1p(1_000 * adata.to_df().div(adata.obs["total_counts"], axis=0)).to_numpy(np.float32)
    centred = adata.X - adata.X.mean(axis=0)
    adata.obsm["X_pca"] = centred @ svds(centred, 30, v0=np.ones(adata.n_obs))[2].T
    adata = adata[np.random.default_rng(seed).random(adata.n_obs) < share].copy()
    tf.tl.pseudotime(adata, "auto", use_rep="X_pca", weights="euclidean")
    assert "obs['time']" in adata.uns["timeflow"]["auto_root"]["evidence"]
    assert adata.obs["time"][adata.uns["timeflow"]["roots"][0]] == 300


def test_among_stem_cells_one_of_the_first_capture_is_taken(adata):
    adata.obs["day"] = np.random.default_rng(0).choice([1, 2, 3], adata.n_obs)
    assert choose(adata)[0] < 0.15
    assert adata.obs["day"][adata.uns["timeflow"]["roots"][0]] == 1
