import matplotlib.pyplot as plt
import numpy as np
import pytest
from fcs_files import FLOW_PANEL, flow_events, write_fcs, write_spilled
from matplotlib.collections import LineCollection

import timeflow as tf

DECADES = {"0": 0, "10²": 1e2, "10³": 1e3, "10⁴": 1e4, "10⁵": 1e5, "−10²": -1e2, "−10³": -1e3}


@pytest.fixture
def raw(tmp_path):
    return tf.read(write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL))


def test_shared_cells_are_grey_and_axes_lose_their_metals():
    adata = tf.datasets.simulated_marrow(20, 4, n_lineages=1)
    adata.var_names = ["148-CD34", "167-CD38", *adata.var_names[2:]]
    adata.obs["timeflow_lineage"] = ["B", "shared"] * 10
    panel = tf.pl.cells(adata, "CD34", "CD38", color="timeflow_lineage", show=False)
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("CD34", "CD38")
    assert panel.figure.legends[0].legend_handles[1].get_color() == "#b8b8b8"


def test_ticks_are_in_the_instruments_units_after_every_step(raw):
    for step in (lambda adata: None, tf.pp.transform, tf.pp.scale):
        step(raw)
        panel = tf.pl.cells(raw, "CD3", "LIVE/DEAD", show=False)
        drawn = panel.collections[0].get_offsets().T
        for axis, places, true in zip(
            (panel.xaxis, panel.yaxis), drawn, flow_events().T[[2, 4]], strict=True
        ):
            ticks = {
                tick.get_text(): at
                for tick, at in zip(axis.get_ticklabels(), axis.get_ticklocs(), strict=True)
            }
            assert {"0", "10³", "10⁴"} <= ticks.keys()
            for text, at in ticks.items():
                assert np.sum(places > at) == np.sum(true > DECADES[text])


def test_raw_files_are_drawn_compensated_as_thresholds_take_them(tmp_path):
    write_spilled(tmp_path / "a.fcs")
    adata = tf.read(tmp_path)
    measured = adata.X.copy()
    drawn = [
        tf.pl.cells(cells, "CD3", "LIVE/DEAD", show=False).collections[0].get_offsets()
        for cells in (adata, tf.pp.compensate(adata, copy=True))
    ]
    np.testing.assert_allclose(*drawn)
    np.testing.assert_array_equal(adata.X, measured)
    assert "timeflow_pp" not in adata.uns
    with pytest.raises(ValueError, match="pass 'CD3 > 10, FSC-A > 10'"):
        tf.pp.gate(adata, keep=["CD3 > 10", "FSC-A > 10"])


def test_scatter_stays_linear_and_a_channels_colours_are_in_decades(raw):
    panel = tf.pl.cells(raw, "FSC-A", "SSC-A", color="PE-A", show=False)
    assert np.median(panel.collections[0].get_offsets().data[:, 0]) == pytest.approx(
        raw.obs["FSC-A"].median()
    )
    assert "10³" in [tick.get_text() for tick in panel.figure.axes[1].get_yticklabels()]


def test_the_root_and_terminals_are_marked_also_in_a_subset():
    adata = tf.datasets.simulated_marrow(600, n_lineages=2)
    tf.tl.pseudotime(adata, "CD34 high, CD38 low", weights="euclidean")
    tf.tl.lineages(adata, {"Red $x": "CD235a high", "White": "CD16 high"})
    adata.obsm["X_umap"] = adata.X[:, :2] * 3
    root = adata.uns["timeflow"]["roots"][0]
    panel = tf.pl.cells(adata, color="White", show=False)
    assert np.array_equal(panel.collections[1].get_offsets(), adata[root].obsm["X_umap"])
    assert {text.get_text() for text in panel.texts} == {r"Red \$x", "White"}
    assert panel.figure.axes[1].get_ylabel() == "probability of White"
    panel = tf.pl.cells(adata[adata.obs["stage"].str.startswith("Neutrophil")], "CD15", "CD16", show=False)
    assert [text.get_text() for text in panel.texts] == ["White"]
    assert len(tf.pl.cells(adata, key=None, show=False).collections) == 1


@pytest.mark.parametrize(
    ("names", "options", "error", "message"),
    [
        ([None, "CD3"], {}, ValueError, "two channels"),
        (["CD3", "CD4"], {"basis": "umap"}, ValueError, "or else a basis"),
        (["CD3", "CD99"], {}, KeyError, "CD99.*FSC-A"),
        (["CD3", "sample"], {}, ValueError, "column of numbers"),
        (["CD3", "CD4"], {"color": "stage"}, KeyError, "stage"),
        (["CD3", "CD4"], {"key": "other"}, KeyError, "key_added"),
    ],
)
def test_mistakes_leave_no_figure(raw, names, options, error, message):
    with pytest.raises(error, match=message):
        tf.pl.cells(raw, *names, **options)
    assert not plt.get_fignums()


def test_numbered_batches_get_a_legend():
    adata = tf.datasets.simulated_marrow(300)
    adata.obs["batch"] = np.arange(300) % 3 + 1
    figure = tf.pl.cells(adata, "CD34", "CD38", color="batch", show=False).figure
    assert len(figure.axes) == 1
    assert [text.get_text() for text in figure.legends[0].texts] == ["1", "2", "3"]


def test_one_channel_gives_each_label_a_histogram():
    adata = tf.datasets.simulated_marrow(2_000, n_lineages=1)
    adata.obs["late"] = (adata.obs["true_time"] > 0.3).map({False: "no", True: "yes"})
    lines = tf.pl.cells(adata, "CD34", color="late", show=False).lines
    means = adata.to_df()["CD34"].groupby(adata.obs["late"]).mean()
    assert [np.average(line.get_xdata(), weights=line.get_ydata()) for line in lines] == pytest.approx(
        list(means), abs=0.02
    )
    with pytest.raises(ValueError, match="'true_time' is a number"):
        tf.pl.cells(adata, "CD34", color="true_time")


def test_the_tree_runs_through_the_cells_from_the_root():
    adata = tf.datasets.simulated_marrow(1_500, n_lineages=2)
    tf.tl.pseudotime(adata, "CD34 high, CD38 low")
    tf.tl.lineages(adata)
    panel = tf.pl.cells(adata, "CD34", "CD71", tree=True, show=False)
    *_, tree = (own for own in panel.collections if isinstance(own, LineCollection))
    trunk, *branches = tree.get_segments()
    assert len(branches) == 2
    for branch in branches:
        np.testing.assert_array_equal(branch[0], trunk[-1])
        assert trunk[0, 0] > 0.6 > branch[-1, 0]
    low, high = sorted(branch[-1, 1] for branch in branches)
    assert low < 0.4 < 0.6 < high
