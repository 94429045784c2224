"""What scanpy's users expect of every tool and plot."""

import anndata
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from simulated_rna import counts

import timeflow as tf
from timeflow.numerics.counts import log_normalised, recovered_counts, totals
from timeflow.numerics.pca import signal_rank

TIME = "timeflow_pseudotime"
QUICK = {"weights": "euclidean"}


@pytest.fixture(scope="module")
def _logged():
    adata = tf.datasets.simulated_counts(500, 400, n_lineages=2, changing=0.5)
    adata.var["symbol"] = [f"Sym{i}" for i in range(adata.n_vars)]
    adata.uns["iroot"] = adata.obs["true_time"].argmin()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return adata


@pytest.fixture
def logged(_logged):
    yield _logged.copy()
    plt.close("all")


def n_features(adata):
    return len(adata.uns["timeflow"]["features"])


def test_genes_are_ordered_by_the_components_with_signal_however_many_are_stored(logged):
    logged.X = logged.X.toarray()
    sc.pp.scale(logged)
    times = []
    for n_stored in (15, 50):
        sc.pp.pca(logged, n_stored)
        tf.tl.pseudotime(logged, **QUICK)
        times.append(logged.obs[TIME])
        assert 2 <= n_features(logged) < 10
    assert times[0].corr(times[1]) > 0.999
    assert times[0].corr(logged.obs["true_time"]) > 0.93
    for options, expected in [({"n_pcs": 12}, 12), ({"use_rep": "X_pca"}, 50), ({"n_pcs": 0}, 400)]:
        tf.tl.pseudotime(logged, **options, **QUICK)
        assert n_features(logged) == expected
    with pytest.raises(ValueError, match="50 columns, and 60 are needed"):
        tf.tl.pseudotime(logged, n_pcs=60)


def test_missing_components_are_computed_and_kept_unless_the_call_fails(logged):
    with pytest.raises(KeyError):
        tf.tl.pseudotime(logged, {"absent": "high"})
    ordered = tf.tl.pseudotime(logged, copy=True, **QUICK)
    assert "X_pca" not in logged.obsm
    tf.tl.lineages(ordered)
    logged.obsm["X_pca"] = ordered.obsm["X_pca"]
    tf.tl.project(logged, tf.Reference.from_adata(ordered), use_rep="X_pca")
    assert logged.obs[TIME].corr(ordered.obs[TIME]) > 0.95
    tf.tl.pseudotime(ordered, **QUICK)
    assert ordered.obsm["X_pca"].shape == (500, 50)
    assert ordered.varm["PCs"].shape == (400, 50)


@pytest.mark.filterwarnings("ignore:The argument use_rep is deprecated")  # scanpy 1.11 has no other.
@pytest.mark.parametrize(("noted", "expected"), [({}, 20), ({"n_pcs": 7}, 7), ({"use_rep": "X"}, 400)])
def test_a_stored_graph_is_read_in_its_own_space(logged, noted, expected):
    sc.pp.pca(logged, 20)
    sc.pp.neighbors(logged, method="gauss", **noted)
    tf.tl.pseudotime(logged, neighbors_key="neighbors", **QUICK)
    assert n_features(logged) == expected


def test_a_graph_of_a_layer_is_read_there_although_there_are_components(logged):
    sc.pp.pca(logged, 20)
    sc.pp.neighbors(logged, method="gauss")
    logged.layers["logs"] = logged.X
    logged.uns["neighbors"]["params"]["layer"] = "logs"  # As scanpy notes it, from 1.13 on.
    tf.tl.pseudotime(logged, neighbors_key="neighbors", **QUICK)
    assert n_features(logged) == 400


def test_a_panel_is_used_as_it_is_although_it_has_components():
    adata = tf.datasets.simulated_marrow(300)
    sc.pp.pca(adata, 5)
    tf.tl.pseudotime(adata, adata.uns["root"], **QUICK)
    assert n_features(adata) == 20


@pytest.mark.parametrize("shape", [(400, 1_000), (2_000, 200)])
def test_planted_components_are_counted(shape):
    rng = np.random.default_rng(0)
    values = rng.normal(size=shape) + 0.4 * rng.normal(size=(shape[0], 4)) @ rng.normal(size=(4, shape[1]))
    variance = np.linalg.svd(values, compute_uv=False) ** 2
    assert [signal_rank(variance[:n] / variance.sum(), *shape) for n in (3, 15, 50)] == [3, 4, 4]


def test_counts_come_back_from_log_values_and_other_values_give_none():
    umis = counts(n_cells=300).X
    values = log_normalised(umis, totals(umis))
    assert (recovered_counts(values, np.e) != umis).nnz == 0
    values.data *= np.random.default_rng(0).uniform(1, 2, values.nnz).astype(np.float32)
    assert recovered_counts(values, np.e) is None


def test_a_genes_name_matches_only_that_gene(logged):
    logged.var_names = ["SOX2-OT", *logged.var_names[1:]]
    assert set(tf.get.trends(logged, "sox2-ot", pseudotime_key="true_time")["marker"]) == {"SOX2-OT"}
    with pytest.raises(KeyError, match="no marker 'SOX2'"):
        tf.get.trends(logged, "SOX2", pseudotime_key="true_time")


def test_a_gene_without_a_symbol_goes_by_its_name(logged):
    name = logged.var_names[0]
    logged.var["symbol"] = logged.var["symbol"].where(logged.var_names != name)
    by_symbol = {"gene_symbols": "symbol", "pseudotime_key": "true_time"}
    axes = tf.pl.trends(logged, [name, "sym1"], show=False, **by_symbol)
    assert [panel.get_ylabel() for panel in axes] == [name, "Sym1"]


def test_genes_that_only_raw_has_are_found_by_name_or_symbol(logged, tmp_path):
    falling = logged.var.query("kind == 'shared' and onset < 0.1")["log2_fold_change"].idxmin()
    symbol = logged.var.loc[falling, "symbol"]
    expected = tf.get.trends(logged, falling, pseudotime_key="true_time")["mean"]
    logged.raw = logged
    adata = logged[:, logged.var_names != falling].copy()
    curve = tf.get.trends(adata, symbol, gene_symbols="symbol", pseudotime_key="true_time")
    np.testing.assert_allclose(curve["mean"], expected)
    assert set(curve["symbol"]) == {symbol}
    with pytest.raises(KeyError, match="no marker"):
        tf.get.trends(adata, falling, use_raw=False, pseudotime_key="true_time")

    tf.tl.pseudotime(adata, {symbol: "high"}, gene_symbols="symbol", **QUICK)
    assert adata.obs[TIME].corr(adata.obs["true_time"]) > 0.8
    tf.tl.trends(adata, use_raw=True)
    tf.tl.modules(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad")
    assert tf.get.ranking(adata).set_index("marker").loc[falling, "direction"] == "down"
    assert symbol in set(tf.get.modules(adata, gene_symbols="symbol")["symbol"])
    axes = tf.pl.trends(adata, [symbol, "Sym0"], color=symbol, gene_symbols="symbol", show=False)
    assert [panel.get_ylabel() for panel in axes] == [symbol, "Sym0"]

    by_symbol = {"gene_symbols": "symbol", "use_raw": True}
    tf.tl.lineages(adata, **by_symbol)
    assert tf.get.lineages(adata)["lineage"].str.startswith("Sym").all()
    rising = logged.var.query("lineage == 'B'").nlargest(1, "log2_fold_change")["symbol"].item()
    tf.tl.lineages(adata, {"B": {rising: "high"}}, **by_symbol)
    assert adata.obs["fate"][tf.get.lineages(adata)["cell"]].item() == "B"
    assert tf.pl.lineages(adata, color=symbol, show=False, **by_symbol).figure.axes[1].get_ylabel() == symbol
    assert tf.pl.cells(adata, symbol, "Sym0", color=rising, show=False, **by_symbol).get_xlabel() == symbol


def test_a_sparse_dask_matrix_gives_the_same_results(logged):
    lazy = logged.copy()
    lazy.X = da.from_array(logged.X, chunks=(200, -1), asarray=False)
    for adata in (logged, lazy):
        tf.tl.pseudotime(adata, **QUICK)
        tf.tl.trends(adata, ["gene_0", "gene_1"])
    pd.testing.assert_frame_equal(tf.get.ranking(lazy), tf.get.ranking(logged))


@pytest.mark.parametrize(
    ("save", "name"), [(True, "trends.pdf"), ("_a.png", "trends_a.png"), ("_1.5", "trends_1.5.pdf")]
)
def test_plots_are_saved_where_scanpy_saves_its_own(logged, save, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tf.pl.trends(logged, "gene_0", pseudotime_key="true_time", save=save, show=False)
    assert [path.name for path in (tmp_path / "figures").iterdir()] == [name]


def test_the_neutrophils_drivers_and_the_curves_of_sparse_genes_in_real_counts(data_dir):
    adata = anndata.read_h5ad(data_dir / "counts/larry.h5ad")
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    adata.X = adata.X.toarray()
    sc.pp.scale(adata, max_value=10)
    tf.tl.pseudotime(adata, {"time": 2})
    tf.tl.lineages(adata, {"cell_type": ["Neutrophil", "Monocyte", "Baso", "Meg"]})
    tf.tl.drivers(adata)
    assert {"Elane", "Mpo", "Ngp"} <= set(tf.get.drivers(adata, "Neutrophil")["marker"][:25])
    curve = tf.get.trends(adata, "Ngp", lineages="Meg")["mean"]
    assert np.abs(np.diff(curve)).sum() < 1.1 * np.ptp(curve) < 1
    with pytest.raises(KeyError, match="no marker 'Slfn10'"):
        tf.get.trends(adata, "Slfn10")
