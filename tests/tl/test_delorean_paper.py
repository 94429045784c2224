"""The three results of Reid and Wernisch (2016), with their settings and the default inference."""

import anndata
import numpy as np
import pytest
from scipy.stats import spearmanr

import timeflow as tf

pytestmark = pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))]
)
TIME = "delorean_pseudotime"


def fit(course, seed, **settings):
    tf.tl.delorean(course, "capture", rng=seed, **settings)
    assert course.uns["delorean"]["diagnostics"]["max_rhat"] < 1.05


def test_withheld_times_are_recovered(data_dir, seed):
    course = anndata.read_h5ad(data_dir / "timecourse/windram.h5ad")
    fit(course, seed, sigma_tau=3, length_scale=18, genes=course.var["split"] == "fit")
    assert spearmanr(course.obs[TIME], course.obs["true_hour"]).statistic >= 0.996
    test = tf.metrics.roughness(course, n_permutations=200).summary
    assert (test["n_genes"], test["n_fitted_genes"]) == (50, 0)
    assert test["roughness"] <= 0.71
    assert test["t_test_p_value"] < 1e-15


def test_cell_cycle_peaks_are_recovered(data_dir, seed):
    course = anndata.read_h5ad(data_dir / "timecourse/mcdavid.h5ad")
    fit(course, seed, sigma_tau=0.5, length_scale=5, period=3)
    percent = 100 * (course.var["delorean_peak"] - 0.5) / 3
    error = (percent - course.var["cyclebase_peak"] + 50) % 100 - 50
    assert np.sqrt((error**2).mean()) <= 13.5


def test_precocious_cells_are_placed_late(data_dir, seed):
    course = anndata.read_h5ad(data_dir / "timecourse/shalek.h5ad")
    fit(course, seed, sigma_tau=1, length_scale=5)
    latest = course.obs[course.obs["capture"] == 1].nlargest(3, TIME)
    assert latest["precocious"].sum() == 2


def test_a_few_late_cycling_myoblasts_do_not_decide_the_peaks(data_dir, seed):
    course = anndata.read_h5ad(data_dir / "timecourse/myoblast.h5ad")
    tf.tl.delorean(course, "time", rng=seed)
    assert course.var.loc[["CDK1", "UBE2C", "BIRC5"], "delorean_peak"].max() < 24
