import junk
import matplotlib.pyplot as plt
import numpy as np
import pytest

import timeflow as tf


@pytest.fixture(scope="module")
def cleaned(tmp_path_factory):
    folder, cells = tmp_path_factory.mktemp("study"), junk.simulated_cells(1_500)[0]
    junk.as_flow(cells, junk=0).write(folder / "good.fcs")
    junk.as_flow(cells, junk=0.6).write(folder / "bad.fcs")
    return tf.pp.clean(tf.read(folder), copy=True)


def test_the_bars_are_each_files_losses_and_the_worst_file_is_shown_whole(cleaned):
    bars, *views = tf.pl.qc(cleaned, show=False)
    lengths = np.reshape([bar.get_width() for bar in bars.patches], (-1, 2)).sum(axis=0)
    np.testing.assert_allclose(lengths, 1 - cleaned.obs["sample"].value_counts(sort=False) / [3_750, 1_500])
    titles = [f"{check} in bad" for check in ("Flow", "Size", "Pulse", "Viability", "Beads")]
    assert [panel.get_title() for panel in views] == titles
    assert {len(panel.collections[0].get_offsets()) for panel in views} == {3_750}
    bars.figure.canvas.draw()


def test_another_file_can_be_chosen(cleaned):
    assert tf.pl.qc(cleaned, "good", show=False)[1].get_title() == "Flow in good"
    with pytest.raises(KeyError, match=r"Choose from \['bad', 'good'\]"):
        tf.pl.qc(cleaned, "ugly")


def test_long_names_keep_the_part_that_tells_them_apart(tmp_path):
    for donor in (7, 8):
        junk.as_flow(junk.simulated_cells(200)[0]).write(
            tmp_path / f"Experiment 2026, donor {donor}, tube 1.fcs"
        )
    bars = tf.pl.qc(tf.pp.clean(tf.read(tmp_path), copy=True), show=False)[0]
    assert [text.get_text() for text in bars.get_yticklabels()] == ["…7, tube 1", "…8, tube 1"]


def test_batches_are_drawn_below_the_cleaning_or_alone(cleaned):
    adata = tf.pp.transform(tf.pp.compensate(cleaned, copy=True), copy=True)
    tf.pp.align(adata, batch_key="sample")
    assert [panel.get_ylabel() for panel in tf.pl.qc(adata, show=False)[6::3]] == [
        "cells, before",
        "cells, after",
    ]
    assert len(tf.pl.qc(adata, batches=False, show=False)) == 6
    adata.uns["timeflow_pp"]["order"].remove("clean")
    assert len(tf.pl.qc(adata, show=False)) == 6


def test_cells_that_were_not_cleaned_have_no_plot():
    adata = tf.datasets.simulated_marrow(100)
    with pytest.raises(KeyError, match=r"tf\.pp\.clean"):
        tf.pl.qc(adata)
    assert not plt.get_fignums()
