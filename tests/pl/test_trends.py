import matplotlib.pyplot as plt
import numpy as np
import pytest
from forks import SPLIT, fork
from matplotlib.colors import to_hex

import timeflow as tf

TIME = "timeflow_pseudotime"


def test_cells_curve_band_and_boundaries():
    adata = fork(1_000, fates=False)
    adata.uns["stage_colors"] = ["#ff0000", "#00ff00", "#0000ff"]
    tf.tl.trends(adata, smoothness=5)
    panel = tf.pl.trends(adata, "cd34", color="stage", stages=["HSC/MPP", "Ery", "Mono"], show=False)
    cells, tints, boundaries, band = panel.collections

    by_time = np.argsort(cells.get_offsets()[:, 0])
    np.testing.assert_allclose(cells.get_offsets()[by_time], np.c_[adata.obs[TIME], adata.X[:, 0]])
    expected = np.array(adata.uns["stage_colors"])[adata.obs["stage"].cat.codes]
    assert [to_hex(color) for color in cells.get_facecolors()[by_time]] == list(expected)

    curve, error = adata.varm["timeflow_trends"].iloc[0], adata.varm["timeflow_trends_se"][0]
    np.testing.assert_allclose(
        panel.lines[0].get_xydata(), np.c_[curve.index.astype(float), curve], atol=1e-6
    )
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx((curve + 1.96 * error).max())

    ends = np.cumsum(adata.obs["stage"].value_counts()[["HSC/MPP", "Ery"]]) - 1
    np.testing.assert_allclose([line[0, 0] for line in boundaries.get_segments()], adata.obs[TIME].iloc[ends])
    assert [to_hex(color) for color in tints.get_facecolors()] == ["#00ff00", "#ff0000", "#0000ff"]
    assert panel.get_ylabel() == "CD34"


def test_lineages_are_overlaid_by_default():
    panel = tf.pl.trends(fork(), "CD14", show=False)
    assert [line.get_ydata()[-1] for line in panel.lines] == pytest.approx([1.4, 0], abs=0.03)
    assert [text.get_text() for text in panel.figure.legends[0].texts] == ["Mono", "Ery"]


def test_with_colour_each_lineage_gets_a_row_of_its_own_cells():
    adata = fork()
    axes = tf.pl.trends(adata, ["CD14", "CD3"], color="stage", show=False)
    assert [(panel.get_title(), panel.get_ylabel()) for panel in axes[1:3]] == [
        ("Mono", "CD3"),
        ("Ery", "CD14"),
    ]
    cells, _, boundaries, _ = axes[2].collections
    assert len(cells.get_offsets()) == (adata.obs["stage"] != "Mono").sum()
    assert [line[0, 0] for line in boundaries.get_segments()] == pytest.approx([SPLIT], abs=1e-3)
    assert axes[0].get_ylim() == axes[2].get_ylim()


def test_the_groups_of_tl_trends_are_overlaid_in_each_lineage():
    adata = fork()
    adata.uns["sample_colors"] = ["#111111", "#eeeeee"]
    tf.tl.trends(adata, groupby="sample")
    _, panel = tf.pl.trends(adata, "CD14", show=False)
    for line, sample, color in zip(panel.lines, ["P1", "P2"], adata.uns["sample_colors"], strict=True):
        np.testing.assert_allclose(
            line.get_ydata(), adata.varm[f"timeflow_trends_Ery_{sample}"].loc["CD14"], atol=1e-6
        )
        assert line.get_color() == color
    assert len(tf.pl.trends(adata, "CD14", groupby=False, lineages=False, show=False).lines) == 1


def test_default_markers_obs_columns_and_numeric_colour():
    adata = fork(500, fates=False)
    assert [panel.get_ylabel() for panel in tf.pl.trends(adata, show=False)][2:] == ["pERK1/2", "CD3"]
    adata.obs["score"] = 3 * adata.obs[TIME]
    axes = tf.pl.trends(adata, ["score", "CD3"], color="CD14", show=False)
    assert [panel.lines[0].get_ydata()[-1] for panel in axes] == pytest.approx([3, 0], abs=0.03)
    assert axes[0].figure.axes[-1].get_ylabel() == "CD14"


def test_a_subset_is_drawn_from_its_own_cells_with_gaps_dotted():
    adata = fork(fates=False)
    tf.tl.trends(adata)
    solid, dotted = tf.pl.trends(adata[~adata.obs[TIME].between(0.4, 0.7)], "CD34", show=False).lines
    bridged = dotted.get_xdata()[np.isfinite(dotted.get_ydata())]
    assert [bridged.min(), bridged.max()] == pytest.approx([0.4, 0.7], abs=0.01)
    np.testing.assert_array_equal(np.isnan(solid.get_ydata()), np.isfinite(dotted.get_ydata()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"color": "stag"}, "no 'stag'"),
        ({"stages": ["Ery"]}, "needs the column"),
        ({"color": "stage", "stages": ["B"]}, "no stage 'B'"),
        ({"color": "stage", "stages": {"E": ["Ery"]}, "lineages": "M"}, "no lineage 'M'"),
        ({"ncols": 0}, "at least 1"),
    ],
)
def test_bad_input_leaves_no_figure(arguments, message):
    with pytest.raises((KeyError, ValueError), match=message):
        tf.pl.trends(fork(300), **arguments)
    assert not plt.get_fignums()


@pytest.mark.parametrize("plot", [tf.pl.trends, tf.pl.heatmap])
def test_lineages_that_the_user_did_not_name_may_be_empty_or_gone(plot):
    adata = fork()
    tf.tl.trends(adata, lineages=["Ery"])
    assert plot(adata, "CD14", show=False).get_title() == "Ery"
    mono = adata[adata.obs["stage"] == "Mono"].copy()
    assert plot(mono, "CD14", show=False).get_title() == "Mono"
    with pytest.raises(ValueError, match="'Ery' has no cells"):
        plot(mono, "CD14", lineages="Ery")
    for table in mono.obsm.values():
        table.columns = ["Monocyte", "Erythroid"]
    assert plot(mono, "CD14", show=False).get_title() == "Monocyte"


def test_a_key_finds_its_own_pseudotime():
    adata = fork(300, fates=False)
    adata.obs["k_pseudotime"] = adata.obs.pop(TIME)
    assert tf.pl.trends(adata, "CD14", key="k", show=False).get_xlabel() == "k pseudotime"


@pytest.mark.parametrize("plot", [tf.pl.trends, tf.pl.heatmap, tf.pl.distribution])
def test_several_colours_are_refused_in_words(plot):
    with pytest.raises(TypeError, match="once for each"):
        plot(fork(300), color=["stage", "sample"])


def test_many_lineages_get_panels_whose_axes_stay_near_the_values():
    adata = fork(90, fates=False)
    adata.X[:, 3] = np.random.default_rng(0).random(90) < 0.1
    adata.obsm["fates"] = np.eye(9)[np.arange(90) % 9]
    adata.obsm["fates_branch_masks"] = adata.obsm["fates"] > 0
    axes = tf.pl.trends(adata, "CD3", fate_key="fates", show=False)
    assert [panel.get_title() for panel in axes] == list("012345678")
    assert axes[0].get_ylim() == pytest.approx((-0.05, 1.05))
