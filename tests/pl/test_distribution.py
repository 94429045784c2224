import numpy as np
from forks import fork

import timeflow as tf

TIME = "timeflow_pseudotime"


def test_bars_are_those_of_the_entropy():
    adata = fork()
    adata.obs[TIME] = np.r_[adata.obs[TIME][2:] ** 3, np.nan, np.inf]
    panel = tf.pl.distribution(adata, show=False)
    np.testing.assert_array_equal(
        panel.patches[0].get_data().values, np.histogram(adata.obs[TIME][:-2], 100)[0]
    )
    assert panel.get_title() == f"entropy {tf.metrics.entropy(adata):.2f} (2 cells have no time)"


def test_bars_are_stacked_by_stage_with_the_rest_in_grey():
    adata = fork()
    panel = tf.pl.distribution(adata, color="stage", stages=["HSC/MPP", "Ery"], show=False)
    for patch, stage in zip(panel.patches[:3], ["HSC/MPP", "Ery", "Mono"], strict=True):
        tops, edges, bottoms = patch.get_data()
        expected = np.histogram(adata.obs[TIME][adata.obs["stage"] == stage], edges)[0]
        np.testing.assert_array_equal(tops - bottoms, expected)
