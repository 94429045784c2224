from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from hypothesis import given
from hypothesis import strategies as st

import timeflow as tf


def cells(time, stage):
    obs = pd.DataFrame({"timeflow_pseudotime": time, "stage": stage}, index=np.arange(len(time)).astype(str))
    return AnnData(np.array(time, float)[:, None] * [2, -1], obs=obs, var=pd.DataFrame(index=["up", "down"]))


def test_a_perfect_and_a_reversed_ordering():
    adata = cells(np.arange(60.0), np.repeat(["a", "b", "c"], 20))
    names = ["concordance", "cell_accuracy", "cell_stage_consistency"]
    assert tf.metrics.ordering(adata, "stage", stages=list("abc"))[names].tolist() == pytest.approx([1, 1, 1])
    assert tf.metrics.ordering(adata, "stage", stages=list("cba"))[names].tolist() == pytest.approx(
        [0, 1 / 3, -1]
    )


@given(st.integers(0, 99))
def test_concordance_counts_pairs_of_cells(seed):
    rng = np.random.default_rng(seed)
    stage = np.repeat([0, 1, 2, 3], [12, 30, 4, 15])
    time = np.where(rng.random(61) < 0.1, np.inf, rng.integers(0, 6, 61))
    pairs = [(time[stage == a][:, None], time[stage == b]) for a, b in combinations([0, 1, 3], 2)]
    expected = np.mean([np.mean((late > early) + 0.5 * (late == early)) for early, late in pairs])
    assert tf.metrics.ordering(cells(time, stage), "stage")["concordance"] == pytest.approx(expected)


def test_row_order_does_not_break_ties_in_the_labels_favour():
    scores = tf.metrics.ordering(cells(np.zeros(40), np.repeat([0, 1], 20)), "stage")
    assert scores[["cell_accuracy", "concordance", "spearman"]].tolist() == [0.5, 0.5, 0]


def test_entropy_and_marker_correlation():
    adata = cells(np.arange(1_000.0), 0)
    assert tf.metrics.entropy(adata) == pytest.approx(np.log(100))
    assert tf.metrics.marker_correlation(adata, ["up", "down"]).tolist() == pytest.approx([1, -1])


def test_unordered_labels_need_their_order():
    with pytest.raises(ValueError, match="stages="):
        tf.metrics.ordering(cells(np.arange(4.0), list("abab")), "stage")


def test_the_published_score_of_dpt_is_reproduced(data_dir):
    adata = tf.read(data_dir / "ordering" / "mouse_marrow.h5ad")
    scores = tf.metrics.ordering(
        adata, "stage", stages=adata.uns["lineages"], pseudotime_key="dpt_pseudotime"
    )
    assert scores["concordance"] == pytest.approx(0.900, abs=5e-4)
