import numpy as np
import pytest
from matplotlib.offsetbox import AnnotationBbox

import timeflow as tf
from timeflow.data.doubts import Doubt, doubt_table

PLOTS = {
    "tree": lambda adata: tf.pl.lineages(adata, show=False),
    "curves": lambda adata: tf.pl.trends(adata, "CD34", show=False),
    "comparison": lambda adata: tf.pl.compare(adata, [], lineages="Red", show=False),
}


@pytest.fixture(scope="module")
def compared():
    adata = tf.datasets.simulated_marrow(3_000, n_lineages=2)
    tf.tl.pseudotime(adata, adata.uns["root"])
    tf.tl.lineages(adata, {"Red": "CD235a high", "White": "CD16 high"})
    adata.obs["sample"] = np.arange(3_000) % 6
    adata.obs["treated"] = adata.obs["sample"] < 3
    tf.tl.compare(adata, "sample", "treated")
    return adata


def with_doubts(adata, name, *doubts):
    adata = adata.copy()
    for record in adata.uns.values():
        if isinstance(record, dict):
            record.pop("doubts", None)
    adata.uns[name]["doubts"] = doubt_table(doubts)
    return adata


def shown(panel):
    panel.figure.canvas.draw()
    bars = [tuple(bar.get_bbox().intervalx) for bar in panel.patches if bar.get_gid() == "doubt"]
    return bars, [box.offsetbox.get_text() for box in panel.artists if isinstance(box, AnnotationBbox)]


@pytest.mark.parametrize("plot", PLOTS.values(), ids=PLOTS)
def test_a_plot_shows_the_rows_of_its_result(compared, plot):
    adata = with_doubts(compared, "timeflow_lineages", Doubt("odd", "", "Red", 0.25, 0.5), Doubt("new", ""))
    bars, captions = shown(plot(adata))
    # On the tree, a stretch is cut where its lineage leaves the trunk.
    assert (np.min(bars), np.max(bars), np.diff(bars).sum()) == pytest.approx((0.25, 0.5, 0.25))
    assert captions == ["In doubt: odd, new. See tf.get.doubts."]


@pytest.mark.parametrize("plot", PLOTS.values(), ids=PLOTS)
def test_unrecorded_doubts_are_not_drawn(compared, plot):
    assert shown(plot(with_doubts(compared, "timeflow", Doubt("unrecorded", "")))) == ([], [])


def test_a_lineage_that_is_not_drawn_keeps_its_doubts_to_itself(compared):
    adata = with_doubts(compared, "timeflow_lineages", Doubt("odd", "", "White", 0.25, 0.5))
    assert shown(tf.pl.trends(adata, "CD34", lineages="Red", show=False)) == ([], [])
    assert shown(PLOTS["comparison"](adata)) == ([], [])


def test_a_time_course_shows_its_doubts():
    course = tf.datasets.simulated_time_course(40, 8)
    tf.tl.delorean(course, "hour", inference="variational")
    course = with_doubts(course, "delorean", Doubt("direction", "", "", 12, 24))
    for panel in (tf.pl.profiles(course, "gene_0", show=False), tf.pl.capture_times(course, show=False)):
        assert shown(panel) == ([(12, 24)], ["In doubt: direction. See tf.get.doubts."])
