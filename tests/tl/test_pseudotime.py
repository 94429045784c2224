"""Inputs, roots, slots and errors of both methods, and the paper's method against a plain version."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from scipy import sparse
from scipy.spatial.distance import cdist

import timeflow as tf

TIME = "timeflow_pseudotime"
both_methods = pytest.mark.parametrize("method", ["consensus", "paper"])


@pytest.fixture
def adata():
    return tf.datasets.simulated_marrow(400, 8, n_lineages=2, noise=0.08)


def times(adata, root="cell_0", **options):
    return tf.tl.pseudotime(adata, root, copy=True, **options).obs[TIME]


def plain_timeflow(values, log_density, root, k):
    distance = cdist(values, values)
    linked = np.zeros(distance.shape, bool)
    np.put_along_axis(linked, np.argsort(distance)[:, 1 : k + 1], True, axis=1)
    weight = distance if log_density is None else np.abs(log_density[:, None] - log_density)
    weight = np.where(linked | linked.T, weight, np.inf)
    cost, length, waiting = np.full(len(values), np.inf), np.zeros(len(values)), set(range(len(values)))
    cost[root] = 0
    while waiting:
        cell = min(waiting, key=cost.__getitem__)
        waiting.remove(cell)
        better = cost[cell] + weight[cell] < cost
        cost[better], length[better] = (
            (cost[cell] + weight[cell])[better],
            (length[cell] + distance[cell])[better],
        )
    return length


@pytest.mark.parametrize("weights", ["density", "euclidean"])
def test_the_papers_method_equals_a_plain_version(adata, weights):
    # Sums of these are exact, so both versions see the same ties between paths.
    adata.obs["given"] = np.random.default_rng(0).permutation(400) / 64
    options = {"density_key": "given"} if weights == "density" else {"weights": weights}
    tf.tl.pseudotime(adata, 7, method="paper", **options)
    expected = plain_timeflow(adata.X, adata.obs["given"].to_numpy() if weights == "density" else None, 7, 5)
    np.testing.assert_allclose(adata.obs["timeflow_path_length"], expected, rtol=1e-5)
    np.testing.assert_allclose(adata.obs[TIME], expected / expected.max(), rtol=1e-5)


@both_methods
def test_the_stored_graphs_describe_the_cells(adata, method):
    tf.tl.pseudotime(adata, 3, method=method, n_neighbors=6)
    distance = cdist(adata.X, adata.X)
    distances, tree = adata.obsp["timeflow_distances"], adata.obsp["timeflow_tree"].tocoo()
    np.testing.assert_array_equal(
        np.sort(distances.indices.reshape(-1, 6)), np.sort(np.argsort(distance)[:, 1:7])
    )
    np.testing.assert_allclose(tree.data, distance[tree.row, tree.col], rtol=1e-5)
    assert sorted(tree.col) == [cell for cell in range(400) if cell != 3]
    for key in ("timeflow_connectivities", "timeflow_weights"):
        assert isinstance(adata.obsp[key], sparse.csr_matrix)
        assert (adata.obsp[key] != adata.obsp[key].T).nnz == 0
    weights = adata.obsp["timeflow_weights"]
    costs = sparse.csgraph.dijkstra(weights, indices=3)
    np.testing.assert_allclose(costs[tree.col], costs[tree.row] + weights[tree.row, tree.col].A1)


def test_all_containers_give_the_same_times(adata, tmp_path):
    expected = times(adata)
    adata.layers["sparse"], adata.obsm["X_pca"] = sparse.csc_matrix(adata.X), adata.X.astype(np.float64)
    assert times(adata, layer="sparse").equals(expected)
    assert times(adata, use_rep="X_pca").equals(expected)
    for matrix in (adata.X, sparse.csr_matrix(adata.X)):
        AnnData(matrix, obs=adata.obs).write_h5ad(tmp_path / "cells.h5ad")
        backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
        tf.tl.pseudotime(backed, "cell_0")
        backed.file.close()
        assert backed.obs[TIME].equals(expected)
    view = adata[:]
    tf.tl.pseudotime(view, "cell_0")
    assert view.obs[TIME].equals(expected)
    assert TIME not in adata.obs


def test_all_forms_of_a_root_agree(adata):
    mask = np.arange(400) == 17
    adata.obs["kind"], adata.obs["number"] = np.where(mask, "stem", "other"), mask.astype(int)
    shuffled_mask = pd.Series(mask, adata.obs_names).iloc[::-1]
    adata.uns["iroot"] = 17
    forms = [17, np.int64(17), ["cell_17"], [17, "cell_17"], mask, list(mask), shuffled_mask, None]
    for root in [*forms, {"kind": "stem"}, {"kind": ["stem"]}, {"number": 1}, {"number": "1"}]:
        result = tf.tl.pseudotime(adata, root, weights="euclidean", copy=True)
        assert list(result.uns["timeflow"]["roots"]) == ["cell_17"]
        assert list(result.obs_names[result.obs[TIME] == 0]) == ["cell_17"]


def test_a_signature_finds_a_stem_cell_and_not_the_debris():
    adata = tf.datasets.simulated_marrow(3_000, debris=0.01)
    adata.var_names = [f"148-{name}" for name in adata.var_names]
    tf.tl.pseudotime(adata, {"cd34": "high", "CD38": "low"}, weights="euclidean")
    assert adata.obs["stage"][adata.uns["timeflow"]["roots"]].tolist() == ["HSC"]


@both_methods
def test_unreachable_cells_are_bridged_flagged_and_counted(adata, method, caplog):
    adata.X[-60:] += 5
    tf.tl.pseudotime(adata, 0, method=method)
    np.testing.assert_array_equal(adata.obs["timeflow_bridged"], np.arange(400) >= 340)
    assert adata.uns["timeflow"]["n_bridged"] == 60
    assert "60 cells" in caplog.text
    assert 0 < adata.obs[TIME][1:340].max() < adata.obs[TIME][340:].min() <= adata.obs[TIME].max() == 1


@both_methods
def test_equal_rows_get_equal_times(adata, method):
    copies = np.r_[np.arange(400), np.repeat([5, 9], 40)]
    result = tf.tl.pseudotime(AnnData(adata.X[copies]), 0, method=method, copy=True)
    np.testing.assert_array_equal(result.obs[TIME], result.obs[TIME].to_numpy()[copies])
    assert np.diff(result.obsp["timeflow_connectivities"].indptr).min() > 0


@both_methods
def test_each_origin_has_its_own_time_and_no_bridge(method):
    parts = [tf.datasets.simulated_marrow(400, n_lineages=1, rng=seed) for seed in (0, 1)]
    adata = AnnData(np.vstack([parts[0].X, parts[1].X + 3]))
    roots = [400 * i + part.obs["true_time"].argmin() for i, part in enumerate(parts)]
    tf.tl.pseudotime(adata, roots, method=method)
    assert adata.obsp["timeflow_weights"][:400, 400:].nnz == 0
    assert not adata.obs["timeflow_bridged"].any()
    assert adata.obs["timeflow_origin"].tolist() == [str(root) for root in roots for _ in range(400)]
    for time, part in zip(np.split(adata.obs[TIME].to_numpy(), 2), parts, strict=True):
        assert np.corrcoef(time, part.obs["true_time"])[0, 1] > 0.9


def test_a_scanpy_graph_is_reused_until_it_is_stale(adata):
    sc.pp.neighbors(adata, n_neighbors=9, transformer="sklearn", method="gauss")
    options = {"method": "paper", "weights": "euclidean"}
    np.testing.assert_allclose(
        times(adata, neighbors_key="neighbors", **options), times(adata, n_neighbors=8, **options), rtol=1e-5
    )
    with pytest.raises(ValueError, match="stale"):
        times(adata[::2], neighbors_key="neighbors")


def test_the_density_decides_the_input_and_must_belong_to_it(adata):
    tf.tl.density(adata, markers=["CD34", "CD38", "CD15"])
    three = tf.datasets.simulated_marrow(400, 8, n_lineages=2, noise=0.08)[:, :3]
    assert times(adata).equals(times(tf.tl.density(three, copy=True)))
    with pytest.raises(ValueError, match="belongs to other"):
        times(adata, markers=["CD34", "CD71"])
    adata.X[:, 0] *= 2
    with pytest.raises(ValueError, match="stale"):
        times(adata)


@both_methods
def test_a_density_that_nobody_asked_for_follows_the_seed_and_the_input(adata, method):
    fresh = adata.copy()
    tf.tl.pseudotime(adata, 0, method=method)
    for options in ({"rng": 5}, {"markers": ["CD34", "CD38", "CD15"]}):
        assert times(adata, method=method, **options).equals(times(fresh, method=method, **options))


@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        (None, {"root": None}, ValueError, '"CD34": "high"'),
        (None, {"root": "nobody"}, KeyError, "nobody"),
        (None, {"root": "HSC"}, KeyError, "'stage': 'HSC'"),
        (None, {"root": np.arange(400) % 2}, ValueError, "astype"),
        (None, {"root": 400}, ValueError, "outside"),
        (None, {"root": 1.5}, TypeError, "cannot be"),
        (None, {"root": np.zeros(400, bool)}, ValueError, "no cells"),
        (None, {"root": np.ones(400, bool)}, ValueError, "Every cell"),
        (None, {"root": [True]}, ValueError, "mask has 1"),
        (None, {"root": {"stage": "Stem"}}, KeyError, "HSC"),
        (None, {"root": {"CD99": "high"}}, KeyError, "CD99"),
        (None, {"markers": ["CD99"]}, KeyError, "CD99"),
        (None, {"layer": "none"}, KeyError, "layers"),
        (None, {"method": "best"}, ValueError, "consensus"),
        (None, {"n_neighbors": 0}, ValueError, "n_neighbors"),
        (np.where(np.eye(50, 3), np.nan, 0.5), {}, ValueError, "3 cells have NaN"),
        (np.random.default_rng(0).random((5, 3)), {}, ValueError, "too few"),
        (np.full((50, 3), 0.5), {}, ValueError, "hardly vary"),
        (np.random.default_rng(0).poisson(1, (50, 12)).astype(float), {}, ValueError, "raw counts"),
        (np.zeros((20, 2_001)), {}, ValueError, "No gene varies"),
        (np.zeros((20, 2_001)), {"use_rep": "X"}, ValueError, "X_pca"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(adata, values, options, error, message):
    adata = adata if values is None else AnnData(values)
    before = repr(adata)
    with pytest.raises(error, match=message):
        tf.tl.pseudotime(adata, **{"root": 0, **options})
    assert repr(adata) == before
