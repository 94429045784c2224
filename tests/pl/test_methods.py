import numpy as np
import pytest
from forks import fork
from scipy import stats

import timeflow as tf
from timeflow.get import staging

STAGES = ["HSC/MPP", "Mono"]


@pytest.fixture
def adata():
    adata = fork(1_000)
    noisy = adata.obs["timeflow_pseudotime"] + np.random.default_rng(0).normal(0, 0.3, adata.n_obs)
    adata.obs["dpt_pseudotime"] = np.r_[noisy[:-5], [np.inf] * 5]
    return adata


def test_columns_scores_and_agreement(adata):
    *columns, scores, agreement = tf.pl.methods(
        adata, markers="CD14", stage_key="stage", stages=STAGES, show=False
    )
    assert len(columns) == 6
    times = adata.obs[["timeflow_pseudotime", "dpt_pseudotime"]]
    for column, (key, time) in enumerate(times.items()):
        drawn = columns[column].collections[0].get_offsets()[:, 0]
        np.testing.assert_allclose(np.sort(drawn), np.sort(time[np.isfinite(time)]))
        expected = tf.metrics.ordering(adata, "stage", stages=STAGES, pseudotime_key=key).drop("entropy")
        np.testing.assert_allclose(scores.images[0].get_array()[:, column], expected)
    assert agreement.images[0].get_array()[0, 1] == pytest.approx(stats.spearmanr(times).statistic)


def test_a_sample_is_declared(adata, monkeypatch):
    monkeypatch.setattr(staging, "MAX_SCORED_CELLS", 500)
    assert tf.pl.methods(adata, show=False)[-1].get_title() == "agreement (Spearman), 500 cells"


def test_scores_need_a_known_order_and_a_comparison_needs_two(adata):
    with pytest.raises(ValueError, match="order of the stages"):
        tf.pl.methods(adata, stage_key="stage")
    with pytest.raises(ValueError, match="needs two"):
        tf.pl.methods(adata, ["dpt_pseudotime"])
