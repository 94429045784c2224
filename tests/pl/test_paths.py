import numpy as np
import pytest
from forks import fork

import timeflow as tf

MARKERS = ["CD34", "CD14"]


@pytest.fixture(scope="module")
def adata():
    adata = fork(500, fates=False)
    tf.tl.pseudotime(adata, root="c0", weights="euclidean")
    return adata


def lines(panel):
    return panel.collections[2].get_segments()


def test_a_path_follows_the_tree_from_the_root(adata):
    (line,) = lines(tf.pl.paths(adata, markers=MARKERS, to="c499", smooth=False, show=False))
    route = [np.flatnonzero((adata.X[:, :2] == point).all(axis=1))[0] for point in line]
    assert (route[0], route[-1]) == (0, 499)
    assert (adata.obsp["timeflow_tree"][route[:-1], route[1:]] > 0).all()
    (smooth,) = lines(tf.pl.paths(adata, markers=MARKERS, to="c499", show=False))
    np.testing.assert_allclose(smooth[[0, -1]], line[[0, -1]], atol=1e-6)


def test_ends_are_spread_over_the_chosen_cells(adata):
    ends = np.array([line[-1] for line in lines(tf.pl.paths(adata, markers=MARKERS, n_paths=8, show=False))])
    assert ends[ends[:, 0] < 0.3, 1].min() < 0.2 < 1 < ends[:, 1].max()
    panel = tf.pl.paths(adata, markers=MARKERS, to={"stage": "Ery"}, show=False)
    assert max(line[-1, 1] for line in lines(panel)) < 0.2


def test_the_plane_is_a_stored_embedding_or_principal_components(adata):
    drawn = tf.pl.paths(adata, show=False).collections[0].get_offsets()
    np.testing.assert_allclose(
        drawn.var(axis=0, ddof=1), np.linalg.eigvalsh(np.cov(adata.X.T))[:1:-1], rtol=1e-4
    )
    adata = adata.copy()
    adata.obsm["X_umap"] = adata.X[:, 2:] + 10
    np.testing.assert_allclose(lines(tf.pl.paths(adata, show=False))[0][0], adata.obsm["X_umap"][0])


def test_stale_or_missing_paths_and_bad_planes_are_refused(adata):
    with pytest.raises(ValueError, match="cells that were removed"):
        tf.pl.paths(adata[::2])
    with pytest.raises(KeyError, match=r"Run tf\.tl\.pseudotime"):
        tf.pl.paths(fork(50))
    with pytest.raises(ValueError, match="two markers"):
        tf.pl.paths(adata, markers="CD34")


def test_the_legend_is_in_time_order(adata):
    legend = tf.pl.paths(adata, markers=MARKERS, color="stage", show=False).figure.legends[0]
    medians = adata.obs.groupby("stage", observed=True)["timeflow_pseudotime"].median()
    assert [text.get_text() for text in legend.texts] == list(medians.sort_values().index)
    assert legend.texts[0].get_text() == "HSC/MPP"
