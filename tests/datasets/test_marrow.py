import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import timeflow as tf


@given(st.integers(1, 300), st.integers(2, 60), st.integers(1, 6))
def test_any_size_works_and_repeats(n_cells, n_markers, n_lineages):
    adata, again = (tf.datasets.simulated_marrow(n_cells, n_markers, n_lineages=n_lineages) for _ in range(2))
    assert adata.shape == (n_cells, n_markers)
    assert adata.var_names.is_unique
    assert np.isfinite(adata.X).all()
    np.testing.assert_array_equal(adata.X, again.X)


def test_stages_follow_true_time_in_every_lineage():
    adata = tf.datasets.simulated_marrow(5_000, n_lineages=6)
    scores = tf.metrics.ordering(adata, "stage", stages=adata.uns["lineages"], pseudotime_key="true_time")
    assert scores["concordance"] == 1
    assert adata.obs["true_time"][adata.uns["root"]] == adata.obs["true_time"].min()


def test_lineages_have_their_shares_and_markers():
    adata = tf.datasets.simulated_marrow(20_000, n_lineages=2, shares=[3, 1])
    assert adata.obs["lineage"].value_counts(normalize=True)["Erythroid"] == pytest.approx(0.25, abs=0.02)
    means = adata.to_df().groupby(adata.obs["stage"], observed=True).mean()
    assert means[["CD34", "CD16", "CD235a"]].idxmax().tolist() == [
        "HSC",
        "Neutrophil mature",
        "Erythroid mature",
    ]


def test_doublets_and_debris_have_no_truth():
    obs = tf.datasets.simulated_marrow(1_000, doublets=0.02, debris=0.005).obs
    assert obs["event"].value_counts().tolist() == [975, 20, 5]
    assert obs[["true_time", "stage"]][obs["event"] != "cell"].isna().all(axis=None)
