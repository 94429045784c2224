import numpy as np
import pytest
import scanpy as sc
from anndata import AnnData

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
