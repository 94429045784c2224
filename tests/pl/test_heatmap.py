import numpy as np
import pytest
from forks import fork

import timeflow as tf


def rows(panel):
    names = [name.get_text() for name in panel.get_yticklabels()]
    return dict(zip(names, panel.images[0].get_array(), strict=True))


def test_rows_are_scaled_curves_in_order_of_their_peaks():
    adata = fork(fates=False)
    tf.tl.trends(adata)
    drawn = rows(tf.pl.heatmap(adata, ["CD14", "CD34", "pERK1/2"], show=False))
    assert list(drawn) == ["CD34", "pERK1/2", "CD14"]
    for name, row in zip(["148-CD34", "pERK1/2", "CD14"], drawn.values(), strict=True):
        curve = adata.varm["timeflow_trends"].loc[name]
        np.testing.assert_allclose(row, (curve - curve.min()) / np.ptp(curve), atol=1e-5)


def test_lineages_share_each_markers_scale():
    mono, ery = tf.pl.heatmap(fork(), color="stage", show=False)
    assert rows(mono)["CD14"].max() == 1
    assert rows(ery)["CD14"].max() < 0.05
    assert set(list(rows(ery))[:2]) == {"CD34", "pERK1/2"}
    assert rows(ery)["CD3"].max() < 0.5
    stem = ery.patches[0].get_data()
    shares = (stem.values - stem.baseline) / (stem.values - stem.baseline).max()
    assert shares[[5, -5]] == pytest.approx([1, 0])


def test_a_gap_gives_its_room_to_the_times_with_cells():
    adata = fork(fates=False)
    panel = tf.pl.heatmap(adata[~adata.obs["timeflow_pseudotime"].between(0.1, 0.9)], "CD34", show=False)
    assert 0 < rows(panel)["CD34"].mask.mean() < 0.1
    times = [float(tick.get_text()) for tick in panel.get_xticklabels()]
    assert times == pytest.approx([0, 0.067, 0.933, 1], abs=0.011)
    assert "no cells" in panel.get_xlabel()
