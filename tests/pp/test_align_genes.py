import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from scipy import sparse
from threadpoolctl import threadpool_limits

import timeflow as tf


def test_offsets_go_and_development_stays_though_batches_differ_in_age():
    rng = np.random.default_rng(0)
    time = rng.random(900)
    batch = (3 * (0.5 * time + 0.5 * rng.random(900))).astype(int)
    true = np.outer(time, rng.normal(0, 2, 80)) + rng.normal(0, 0.3, (900, 80))
    adata = AnnData(true + rng.normal(0, 1, (3, 80))[batch], {"batch": batch.astype(str)})
    error = tf.pp.align_genes(adata, "batch", copy=True).X - true
    centred = adata.X - adata.to_df().groupby(batch).transform("mean").to_numpy()
    # The part of an offset that lies along this straight path cannot be known.
    assert error.std(axis=0).mean() < 0.7 * (centred - true).std(axis=0).mean()


def test_batches_that_follow_time_make_no_false_lineage_or_drivers():
    adata = tf.datasets.simulated_counts(2_000, 1_000, depth=1_500, n_batches=3, rng=4)
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    tf.pp.align_genes(adata, "batch")
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, 15)
    tf.tl.pseudotime(adata, adata.uns["root"])
    tf.tl.lineages(adata)
    tf.tl.drivers(adata, covariates="batch")
    found = tf.get.drivers(adata).query("p_adjusted <= 0.05")["marker"]
    assert len(tf.get.lineages(adata)) == 3
    assert len(found) > 300
    assert adata.var["lineage"][found].isna().mean() < 0.05


def test_one_batch_stays_and_counts_and_gaps_are_refused():
    adata = tf.datasets.simulated_counts(60, 120)
    assert (tf.pp.align_genes(adata, "batch", copy=True).X != adata.X).nnz == 0
    adata.obs["batch"] = ["a", "b"] * 30
    with pytest.raises(ValueError, match="raw counts"):
        tf.pp.align_genes(adata, "batch")
    adata.X.data[0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        tf.pp.align_genes(adata, "batch")


@pytest.fixture
def logs():
    adata = tf.datasets.simulated_counts(400, 200, n_batches=2)
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    adata.X = adata.X.toarray()
    return adata


def test_a_views_parent_and_a_backed_file_stay_as_they_are(logs, tmp_path):
    measured, view = logs.X.copy(), logs[:300]
    tf.pp.align_genes(view)
    assert not np.allclose(view.X, measured[:300])
    np.testing.assert_array_equal(logs.X, measured)
    assert "timeflow_pp" not in logs.uns

    logs.write_h5ad(path := tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(path, backed="r+")
    with pytest.raises(ValueError, match="copy=True"):
        tf.pp.align_genes(backed)
    np.testing.assert_array_equal(
        tf.pp.align_genes(backed, copy=True).X, tf.pp.align_genes(logs, copy=True).X
    )
    backed.file.close()
    np.testing.assert_array_equal(anndata.read_h5ad(path).X, measured)


def test_the_saved_record_undoes_the_step_and_stops_a_second(logs, tmp_path):
    tf.pp.align_genes(logs, copy=True).write_h5ad(tmp_path / "cells.h5ad")
    aligned = anndata.read_h5ad(tmp_path / "cells.h5ad")
    record = aligned.uns["timeflow_pp"]["align_genes"]
    offsets = pd.DataFrame(record["offsets"], record["markers"], record["batches"])
    undone = aligned.X + offsets.loc[aligned.var_names, aligned.obs[record["batch_key"]]].to_numpy().T
    np.testing.assert_allclose(undone, logs.X, atol=1e-5)

    np.testing.assert_array_equal(tf.pp.align_genes(aligned, copy=True).X, aligned.X)
    aligned.obs["donor"] = ["a", "b"] * 200
    with pytest.raises(ValueError, match="aligned already"):
        tf.pp.align_genes(aligned, "donor")


def test_values_that_were_put_back_are_aligned_again(logs):
    aligned = tf.pp.align_genes(logs, copy=True)
    first, aligned.X = aligned.X, sparse.csr_matrix(logs.X)
    tf.pp.align_genes(aligned)
    np.testing.assert_array_equal(aligned.X, first)


def test_earlier_components_and_their_results_are_outdated(logs, caplog):
    fresh = tf.pp.align_genes(logs, copy=True)
    sc.pp.pca(logs)
    tf.tl.pseudotime(logs, logs.uns["root"])
    tf.pp.align_genes(logs)
    assert "obsm['X_pca']" in caplog.text
    assert "timeflow_pseudotime" not in logs.obs
    for adata in (logs, fresh):
        tf.tl.pseudotime(adata, adata.uns["root"])
    np.testing.assert_array_equal(logs.obs["timeflow_pseudotime"], fresh.obs["timeflow_pseudotime"])


def test_the_number_of_threads_changes_nothing(logs):
    results = []
    for n_threads in (1, 2):
        with threadpool_limits(n_threads, "blas"):
            results.append(tf.pp.align_genes(logs, copy=True).X)
    np.testing.assert_array_equal(*results)


def test_replay_moves_known_batches_of_a_subset_of_genes_and_no_others(logs):
    source = tf.pp.align_genes(logs, copy=True)
    sc.pp.highly_variable_genes(source, n_top_genes=120, subset=True)
    expected, measured = source.X.copy(), logs[:, source.var_names].X.copy()
    sc.pp.scale(source)
    logs.obs["batch"] = ["new"] * 100 + list(logs.obs["batch"][100:])
    replayed = tf.pp.replay(logs, source)
    np.testing.assert_array_equal(replayed.X, np.concatenate([measured[:100], expected[100:]]))
    np.testing.assert_array_equal(tf.pp.replay(replayed, source).X, replayed.X)

    sc.pp.scale(logs)
    with pytest.raises(ValueError, match="before you scale"):
        tf.pp.replay(logs, source)
    logs.X = logs.layers["counts"]
    with pytest.raises(ValueError, match="raw counts"):
        tf.pp.replay(logs, source)


def test_a_reference_of_genes_gives_known_batches_their_offsets(logs):
    aligned = tf.pp.align_genes(logs, copy=True)
    tf.tl.pseudotime(aligned, aligned.uns["root"], markers=aligned.var_names[:30])
    reference = tf.Reference.from_adata(aligned)
    one, other = (tf.tl.project(cells, reference, align=False, copy=True) for cells in (logs, aligned))
    np.testing.assert_array_equal(one.obs["timeflow_pseudotime"], other.obs["timeflow_pseudotime"])
