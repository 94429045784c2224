import anndata
import numpy as np
import pytest
from cohorts import projected, reference
from matplotlib.collections import LineCollection

import timeflow as tf

LINEAGE = "Neutrophil mature"


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    path = tmp_path_factory.mktemp("compared") / "cells.h5ad"
    tf.tl.compare(projected(), "sample", "group", control="well", copy=True).write_h5ad(path)
    return anndata.read_h5ad(path)


def curve(adata, marker):
    curves = adata.uns["timeflow_compare"]["curves"]
    return curves[
        (curves["lineage"] == LINEAGE) & (curves["marker"] == marker) & (curves["measure"] != "share")
    ]


def heights(line):
    return line.get_ydata()[np.isfinite(line.get_ydata())]


def test_curves_and_findings_are_those_of_the_tables(compared):
    abundance, marker = tf.pl.compare(compared, "cd16", lineages=LINEAGE, show=False)
    np.testing.assert_allclose(heights(abundance.lines[1]), 2 ** curve(compared, "")["case"])
    np.testing.assert_allclose(heights(marker.lines[0]), curve(compared, "CD16")["control"])
    assert (
        abundance.patches[0].get_data().values.sum() == (curve(compared, "")["p_adjusted"] <= 0.05).sum() > 0
    )


def test_a_summary_draws_each_effect_with_every_sample(compared):
    effects = tf.get.compare(compared, "effects").query("measure != 'share'")
    panel = np.ravel(tf.pl.compare(compared, kind="summary", n_top=12, show=False))[0]
    assert panel.get_title() == effects["lineage"].iloc[0] == LINEAGE
    samples = [c.get_paths() for c in panel.collections if isinstance(c, LineCollection)]
    assert [len(side) for side in samples] == [6, 6]
    middle = np.mean([np.log2(path.vertices[30, 1]) for path in samples[1]])
    assert middle == pytest.approx(np.log2(panel.lines[1].get_ydata()[30]), abs=0.05)


def test_effects_map_and_shares(compared):
    effect = tf.pl.compare(compared, [], kind="effects", lineages=LINEAGE, show=False)
    np.testing.assert_allclose(heights(effect.lines[1]), curve(compared, "")["effect"])
    image = tf.pl.compare(compared, kind="map", lineages=LINEAGE, show=False).images[0].get_array()
    assert image.shape == (11, 50)
    np.testing.assert_allclose(image[0].compressed(), curve(compared, "")["statistic"])
    shares = tf.pl.compare(compared, kind="shares", show=False)
    assert shares.get_yticklabels()[0].get_text() == "Erythroid mature"


def test_one_patient_is_drawn_within_the_healthy_range():
    scored = tf.tl.compare(projected(), reference=reference(), lineages=False, markers="CD34", copy=True)
    with pytest.raises(KeyError, match="contrast="):
        tf.pl.compare(scored)
    axes = tf.pl.compare(scored, contrast="P7", show=False)
    assert [text.get_text() for text in axes[0].figure.legends[0].get_texts()][:2] == [
        "reference (range of 5)",
        "P7",
    ]
