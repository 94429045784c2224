import anndata as ad
import numpy as np
import pytest
from simulated_rna import dividing

import timeflow as tf

TIME = "timeflow_pseudotime"


def test_an_order_that_follows_the_cycle_is_doubted_and_the_cure_works(tmp_path):
    adata, root = dividing()
    tf.tl.pseudotime(adata, root)
    assert adata.obs[TIME].corr(adata.obs["phase"]) > 0.8
    assert "cell cycle" in set(tf.get.doubts(adata)["kind"])

    tf.tl.pseudotime(adata, root, ignore="cell cycle")
    adata.write_h5ad(tmp_path / "cells.h5ad")
    adata = tf.tl.lineages(ad.read_h5ad(tmp_path / "cells.h5ad"), copy=True)
    assert adata.obs[TIME].corr(adata.obs["true_time"]) > 0.9
    assert "cell cycle" not in set(tf.get.doubts(adata)["kind"])
    np.testing.assert_array_equal(adata.var["timeflow_ignored"], np.arange(200) < 60)


@pytest.mark.parametrize("space", [{}, {"use_rep": "X"}, {"use_rep": "X_integrated"}])
def test_any_programme_is_ignored_in_any_space(space):
    adata, root = dividing()
    logs = np.log(adata.X + 1)
    adata.obsm["X_integrated"] = (logs - logs.mean(axis=0)) @ np.linalg.svd(logs - logs.mean(axis=0)).Vh[:4].T
    tf.tl.pseudotime(adata, root, ignore=[f"G{i}" for i in range(20)], **space)
    assert adata.obs[TIME].corr(adata.obs["true_time"]) > 0.85


@pytest.mark.parametrize(
    ("ignore", "message"),
    [("cell cycle", "gene_symbols="), ([], "is empty"), ("Nosuch", "Nosuch")],
)
def test_what_cannot_be_ignored_is_named(ignore, message):
    adata, root = dividing()
    adata.var_names = [f"ENSG{i}" for i in range(200)]
    with pytest.raises((ValueError, KeyError), match=message):
        tf.tl.pseudotime(adata, root, ignore=ignore)
