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
    assert [text.split()[:2] for text in rows] == [[name, "support"] for name in ("Large", "Small", "Apart")]
    (weak,) = [text for text in rows if "weakly attached" in text]
    (line,) = [line for line in ax.lines if np.allclose(line.get_ydata(), rows[weak])]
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


def test_doubt_is_drawn(adata):
    def drawn(cells):
        ax = tf.pl.lineages(cells, show=False)
        return {line.get_marker() for line in ax.lines}, {band.get_alpha() for band in ax.collections}

    assert drawn(adata) == ({"None", "o"}, {1})
    doubtful = adata.copy()
    segments = doubtful.uns["timeflow_lineages"]["segments"]
    segments.loc[0, "resolved"], segments.loc[1, "support"] = False, 0.6
    markers, opacities = drawn(doubtful)
    assert "$?$" in markers
    assert min(opacities) < 0.5


def test_fates_share_one_scale_and_light_up_their_own_cells(adata):
    axes = tf.pl.fates(adata, ["Apart", "Small"], markers=["CD34", "CD38"], show=False)
    assert [ax.get_title() for ax in axes] == ["Apart", "Small", "undecided (entropy)"]
    (dots,) = axes[0].collections
    # Viridis ends in yellow, and the cells apart lie near 0.9 in all markers.
    bright = dots.get_offsets()[dots.get_facecolor()[:, 0] > 0.9]
    assert len(bright) == 500
    np.testing.assert_allclose(bright.mean(axis=0), 0.9, atol=0.02)
    with pytest.raises(KeyError, match="Small"):
        tf.pl.fates(adata, "small")
