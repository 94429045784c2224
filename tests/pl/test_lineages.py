import numpy as np
import pytest
from anndata import AnnData
from matplotlib.colors import to_hex

import timeflow as tf


@pytest.fixture(scope="module")
def adata():
    marrow = tf.datasets.simulated_marrow(3_000, n_lineages=2, shares=[9, 1])
    apart = np.random.default_rng(0).normal(0.9, 0.05, (500, 20))
    adata = AnnData(np.vstack([marrow.X, apart]), var=marrow.var)
    tf.tl.pseudotime(adata, marrow.obs["true_time"].argmin())
    large, small = (
        np.flatnonzero(marrow.obs["stage"] == f"{name} mature") for name in marrow.uns["lineages"]
    )
    tf.tl.lineages(adata, {"Large": large, "Small": small, "Apart": 3_100})
    return adata


def test_each_lineage_has_a_row_and_a_weak_one_does_not_reach_the_root(adata):
    ax = tf.pl.lineages(adata, show=False)
    rows = {text.get_text(): text.get_position()[1] for text in ax.texts}
    assert rows.keys() == {"Large", "Small", "Apart\nweakly attached"}
    (line,) = [line for line in ax.lines if np.allclose(line.get_ydata(), rows["Apart\nweakly attached"])]
    assert line.get_xdata().min() > 0.3


def test_a_lineage_with_more_cells_is_wider(adata):
    adata.uns["timeflow_lineage_colors"] = ["#ff0000", "#00ff00", "#0000ff", "#000000"]
    ax = tf.pl.lineages(adata, show=False)

    def area(color):
        paths = [band.get_paths()[0] for band in ax.collections if to_hex(band.get_facecolor()[0]) == color]
        return sum(abs(np.trapezoid(path.vertices[:, 1], path.vertices[:, 0])) for path in paths)

    assert area("#ff0000") > 2 * area("#00ff00") > 0


def test_a_marker_shades_the_branches(adata):
    bands = tf.pl.lineages(adata, color="CD34", show=False).collections
    times = np.array([path.vertices[0, 0] for band in bands for path in band.get_paths()])
    # Viridis gets greener as values rise.
    green = np.concatenate([band.get_facecolor()[:, 1] for band in bands])
    assert green[times < 0.03].min() > green[(times > 0.25) & (times < 0.35)].max() + 0.2
