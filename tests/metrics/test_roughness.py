import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import timeflow as tf


def test_the_statistic_is_the_papers():
    values = np.array([[0.0, 5], [3, 5], [1, 5], [2, 5], [9, 5]])
    adata = AnnData(values, obs=pd.DataFrame({"time": [0, np.inf, 1, 2, np.nan]}).rename(index=str))
    test = tf.metrics.roughness(adata, "time", genes=adata.var_names)
    assert test.genes.to_dict() == {"0": pytest.approx(1 / np.std([0, 1, 2, 3], ddof=1))}
    # Two of the 24 orders are as smooth.
    assert test.summary["p_value"] == pytest.approx(2 / 24, abs=0.03)


def test_held_out_genes_are_smoother_along_a_fit():
    course = tf.datasets.simulated_time_course(150, 20)
    tf.tl.delorean(course, "hour", genes=course.var_names[:12], inference="variational")
    test = tf.metrics.roughness(course, n_permutations=200)
    assert list(test.genes.index) == list(course.var_names[12:])
    assert test.summary["p_value"] == 1 / 201
    assert test.summary["effect_size"] > 3
    assert test.draws.mean() < test.null.min()
    assert tf.metrics.roughness(course, max_cells=50, n_permutations=2).summary["n_cells"] == 50


def test_row_order_does_not_pass_for_an_ordering():
    course = tf.datasets.simulated_time_course(150, 20)
    course = course[np.lexsort([course.obs["true_time"], course.obs["hour"]])]
    p_values = [
        tf.metrics.roughness(
            course, "hour", capture_key="hour", genes=course.var_names, n_permutations=50, rng=seed
        ).summary["p_value"]
        for seed in range(20)
    ]
    assert 0.3 < np.mean(p_values) < 0.7


def test_single_cell_captures_have_no_null_to_beat():
    course = tf.datasets.simulated_time_course(8, hours=range(8))
    assert tf.metrics.roughness(course, "hour", capture_key="hour", genes="gene_0").summary["p_value"] == 1


def test_noise_is_not_tested_on_the_genes_that_ordered_it(caplog):
    noise = tf.datasets.simulated_time_course(100, 10, n_flat=10)
    tf.tl.delorean(noise, "hour", inference="variational")
    with pytest.raises(ValueError, match=r"all genes were fitted\. Hold some out"):
        tf.metrics.roughness(noise)
    tf.metrics.roughness(noise, genes=noise.var_names, n_permutations=2)
    assert "p-values are too small" in caplog.text
    noise.obsm["X_pca"] = noise.X.copy()
    tf.tl.delorean(noise, "hour", use_rep="X_pca", inference="variational")
    for key in ("delorean_pseudotime", "true_time"):
        with pytest.raises(ValueError, match="name those with genes="):
            tf.metrics.roughness(noise, key)
