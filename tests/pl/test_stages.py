import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from forks import fork

import timeflow as tf


def percentages(panel):
    table = np.zeros((len(panel.containers),) * 2)
    for stage, bars in enumerate(panel.containers):
        for bar in bars:
            table[round(bar.get_center()[1]), stage] = bar.get_width()
    return table


def names(panel):
    return [name.get_text() for name in panel.get_yticklabels()]


def test_bars_and_cutoffs_of_a_known_ordering():
    obs = pd.DataFrame({"timeflow_pseudotime": np.arange(7) / 10, "stage": list("ababbxb")}, list("0123456"))
    panel = tf.pl.stages(AnnData(obs=obs), "stage", stages=["a", "b"], show=False)
    np.testing.assert_allclose(percentages(panel), [[50, 50], [25, 75]])
    assert [text.get_text() for text in panel.texts] == ["≤ 0.1", "≤ 0.6"]
    assert panel.get_title() == "cell accuracy 0.67"


@pytest.mark.parametrize("stages", [None, {"Mono": ["HSC/MPP", "Mono"], "Ery": ["HSC/MPP", "Ery"]}])
def test_each_lineage_gets_a_panel(stages):
    axes = tf.pl.stages(fork(fates=stages is None), "stage", stages=stages, show=False)
    assert [names(panel) for panel in axes] == [["HSC/MPP", "Mono"], ["HSC/MPP", "Ery"]]
    np.testing.assert_allclose(percentages(axes[1]), 100 * np.eye(2))


def test_ordered_labels_keep_their_order():
    adata = fork(fates=False)
    adata.obs["stage"] = adata.obs["stage"].cat.as_ordered()
    assert names(tf.pl.stages(adata, "stage", show=False)) == ["Ery", "HSC/MPP", "Mono"]


def test_a_lineage_without_labels_is_named():
    adata = fork()
    adata.obs["stage"] = adata.obs["stage"].where(adata.obs["stage"] == "Mono")
    with pytest.raises(ValueError, match="No cell of Ery"):
        tf.pl.stages(adata, "stage")


def test_an_order_taken_from_the_pseudotime_does_not_score_it():
    adata = fork(fates=False)
    adata = adata[adata.obs["stage"] != "Ery"].copy()
    adata.obs["timeflow_pseudotime"] *= -1
    guessed = tf.pl.stages(adata, "stage", show=False)
    assert (guessed.get_title(), guessed.get_ylabel()) == ("", "by median pseudotime")
    adata.obs["stage"] = adata.obs["stage"].cat.as_ordered()
    assert tf.pl.stages(adata, "stage", show=False).get_title().startswith("cell accuracy 0.2")


def test_the_label_of_few_stages_fits_beside_its_panel():
    panel = tf.pl.stages(fork(100), "stage", show=False)[0]
    panel.figure.draw_without_rendering()
    assert panel.yaxis.label.get_window_extent().height < 1.1 * panel.get_window_extent().height
