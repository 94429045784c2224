import numpy as np
import pytest
from forks import fork

import timeflow as tf


def test_training_curve_histogram_and_cells():
    adata = fork(600)
    tf.tl.density(adata)
    training, histogram, cells = tf.pl.density(adata, markers=["CD34", "CD14"], show=False)
    curve, log_density = adata.uns["timeflow_density"]["curve"], adata.obs["timeflow_log_density"].to_numpy()
    for line, name in zip(training.lines, ["train", "held_out"], strict=True):
        np.testing.assert_array_equal(line.get_xydata(), np.c_[curve["step"], curve[name]])
    np.testing.assert_array_equal(histogram.patches[0].get_data().values, np.histogram(log_density, 100)[0])
    dots = cells.collections[0]
    brightness = dots.get_facecolors()[np.argsort(dots.get_offsets()[:, 0]), 1]
    assert np.corrcoef(brightness, log_density[np.argsort(adata.X[:, 0])])[0, 1] > 0.95


def test_a_density_from_elsewhere_has_no_training_curve():
    adata = fork(100)
    with pytest.raises(KeyError, match=r"Run tf\.tl\.density"):
        tf.pl.density(adata)
    adata.obs["mellon"] = -adata.obs["timeflow_pseudotime"]
    tf.tl.density(adata, density_key="mellon")
    assert [panel.get_xlabel() for panel in tf.pl.density(adata, show=False)] == ["log density", "PC 1"]
