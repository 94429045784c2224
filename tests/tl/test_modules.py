import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
from forks import fork
from simulated_rna import counts

import timeflow as tf
from timeflow.stats.genes import modules


@pytest.fixture
def planted():
    """Ten noisy copies of each marker of the fork. Those of the last one are flat."""
    adata = fork(600)
    noise = np.random.default_rng(0).normal(0, 0.1, (600, 40))
    adata.X[:, 3] = 0
    adata = ad.AnnData(adata.X.repeat(10, axis=1) + noise, adata.obs, obsm=adata.obsm)
    tf.tl.trends(adata)
    return adata


def test_planted_modules_are_found_in_the_order_of_their_peaks(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(modules, "_MOST_CLUSTERED", 25)
    tf.tl.modules(planted)
    planted.write_h5ad(tmp_path / "cells.h5ad")
    read = ad.read_h5ad(tmp_path / "cells.h5ad")
    assert read.var["timeflow_module"][:30].tolist() == ["1"] * 10 + ["3"] * 10 + ["2"] * 10
    assert read.var["timeflow_module"][30:].isna().mean() > 0.7
    assert tf.get.modules(read)["correlation"].median() > 0.98
    axes = tf.pl.modules(read, show=False)
    assert [len(panel.lines) for panel in axes] == [2, 2, 2]
    plt.close()


def test_bad_requests_are_named(planted):
    with pytest.raises(ValueError, match="from 1 to 2"):
        tf.tl.modules(planted, ["0", "11"], n_modules=3)
    with pytest.raises(ValueError, match="need two markers"):
        tf.tl.modules(planted, "0")
    with pytest.raises(KeyError, match=r"Run tf\.tl\.trends"):
        tf.tl.modules(fork(100))


def test_each_lineage_has_its_own_genes_in_the_heat_map():
    adata = counts()
    tf.tl.trends(adata)
    for panel in tf.pl.heatmap(adata, show=False):
        genes = [name.get_text() for name in panel.get_yticklabels()]
        assert adata.varm["true_changes"].loc[genes, panel.get_title()].mean() > 0.9
    plt.close()
