import numpy as np
import pytest
from staining import joined, marrow

import timeflow as tf


@pytest.fixture(scope="module")
def adata():
    adata = joined({"<b>$a$": marrow(0), "b": marrow(1)})
    adata.X[2_000:, 1] += 0.2
    tf.pp.align(adata)
    return tf.pp.scale(adata, copy=True)


def test_the_marker_that_moved_comes_first_and_its_histograms_meet(adata):
    axes = tf.pl.batches(adata, show=False)
    assert len(axes) == 8
    assert axes[0].get_title() == "CD38"
    before, after = (np.abs(np.subtract(*(line.get_ydata() for line in axes[i].lines))).sum() for i in (0, 4))
    assert after < before / 5


def test_a_subset_is_drawn_and_unaligned_cells_are_refused(adata):
    upper, _ = tf.pl.batches(adata[adata.obs["batch"] == "b", 1:], "cd38", show=False)
    assert len(upper.lines) == 1
    with pytest.raises(ValueError, match=r"Run tf\.pp\.align"):
        tf.pl.batches(marrow(0))
