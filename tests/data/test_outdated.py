import pytest
from cohorts import projected, reference

import timeflow as tf

CHANGES = {
    "ordering": lambda adata: tf.tl.pseudotime(adata, 0, weights="euclidean"),
    "projection": lambda adata: tf.tl.project(adata, reference(), max_novelty=0.8),
    "names": lambda adata: tf.tl.rename_lineages(adata, {"Neutrophil mature": "Neutrophil"}),
}


@pytest.fixture
def adata():
    adata = projected()[::4].copy()
    tf.tl.trends(adata, "CD16", key_added="mine")
    tf.tl.trends(adata, "CD16", pseudotime_key="true_time", lineages=False, key_added="true")
    tf.tl.compare(adata, "sample", "group", control="well", markers="CD16")
    return adata


@pytest.mark.parametrize("change", CHANGES)
def test_curves_go_with_the_times_that_they_follow(adata, change, caplog):
    CHANGES[change](adata)
    assert not {"mine_trends", "timeflow_compare"} & adata.uns.keys()
    assert set(adata.varm) == {"true_trends", "true_trends_se"}
    assert "Run tf.tl.compare again" in caplog.text


def test_a_comparison_of_other_cells_is_not_drawn(adata):
    with pytest.raises(ValueError, match="stale"):
        tf.pl.compare(adata[adata.obs["sample"] != "P0"])
