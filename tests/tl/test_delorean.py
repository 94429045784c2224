import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.stats import spearmanr

import timeflow as tf

TIME = "delorean_pseudotime"


def simulate(n_cells=120, n_genes=12, **options):
    return tf.datasets.simulated_time_course(n_cells, n_genes, **options)


def quick(course, **options):
    return tf.tl.delorean(course, "hour", **{"inference": "variational", "copy": True} | options)


def covered(course):
    return course.obs["true_time"].between(course.obs[f"{TIME}_lower"], course.obs[f"{TIME}_upper"]).mean()


def error(course):
    return np.sqrt(np.mean((course.obs[TIME] - course.obs["true_time"]) ** 2))


@pytest.fixture(scope="module")
def fitted():
    return quick(simulate())


@pytest.fixture(scope="module")
def sampled():
    return tf.tl.delorean(simulate(300, 20), "hour", inference="mcmc", copy=True)


def test_few_cells_are_sampled_with_honest_intervals(sampled):
    assert sampled.uns["delorean"]["params"]["inference"] == "mcmc"
    # The errors of one course are correlated, so its coverage varies widely. The benchmark pools many.
    assert 0.8 <= covered(sampled) <= 0.97
    assert sampled.obs["delorean_rhat"].max() <= sampled.uns["delorean"]["diagnostics"]["max_rhat"] < 1.05
    assert sampled.obs[f"{TIME}_best"].corr(sampled.obs["true_time"]) > 0.98
    np.testing.assert_allclose(sampled.obsm["delorean_draws"].mean(axis=1), sampled.obs[TIME], atol=0.8)


def test_many_cells_get_honest_variational_intervals_and_the_true_genes():
    course = tf.tl.delorean(simulate(10_000, 24, n_flat=4), "hour", n_genes=14, copy=True)
    assert course.uns["delorean"]["params"]["inference"] == "variational"
    assert 0.85 <= covered(course) <= 0.95
    var = course.var
    assert var["delorean_fitted"].sum() == 14
    assert not var["delorean_fitted"].iloc[-4:].any()
    used = var[var["delorean_fitted"]]
    np.testing.assert_allclose(used["delorean_omega"], used["true_omega"], rtol=0.06)
    assert (var["delorean_peak"] - var["true_peak"])[~var["delorean_fitted"]].abs().median() < 3
    assert course.varm["delorean_profile"][-4:].std(axis=1).max() < 0.05


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_draws_convert_to_arviz(sampled, fitted):
    arviz = pytest.importorskip("arviz")
    posterior = tf.tl.delorean_to_arviz(sampled[:5])
    assert dict(posterior.sizes) == {"chain": 4, "draw": 250, "cell": 5, "gene": 20}
    np.testing.assert_array_equal(posterior["tau"][1, :, 2], sampled.obsm["delorean_draws"][2, 250:500])
    assert arviz.rhat(posterior)["omega"].max() < 1.05
    assert tf.tl.delorean_to_arviz(fitted)["tau"].shape == (1, 1_000, 120)


def test_hours_and_days_give_the_same_answer():
    course = simulate(hours=[0, 1, 6, 24, 72])
    hours = quick(course)
    course.obs["hour"] = [f"day {hour / 24}" for hour in course.obs["hour"]]
    np.testing.assert_allclose(24 * quick(course).obs[TIME], hours.obs[TIME], atol=0.1)


def test_uneven_captures_are_all_resolved_without_ties():
    course = quick(simulate(600, 30, hours=[0, 1, 6, 12, 24, 48, 72, 96], noise=0.2))
    for _, cells in course.obs.groupby("hour"):
        assert spearmanr(cells[TIME], cells["true_time"]).statistic > 0.85
    assert course.obs[TIME].is_unique


@settings(max_examples=4)
@given(st.integers(0, 99), st.sampled_from([np.float64, sparse.csr_matrix, sparse.csc_array]))
def test_order_and_layout_do_not_matter(fitted, seed, layout):
    rng = np.random.default_rng(seed)
    course = simulate()[rng.permutation(120), rng.permutation(12)].copy()
    course.X = layout(course.X)
    course = quick(course)[fitted.obs_names, fitted.var_names]
    np.testing.assert_allclose(course.obs[TIME], fitted.obs[TIME], atol=0.1)
    np.testing.assert_allclose(course.varm["delorean_profile"], fitted.varm["delorean_profile"], atol=0.1)


def test_the_same_seed_gives_the_same_result_and_equal_rows_equal_times():
    course = simulate(30)
    course.X[1] = course.X[0]
    state = torch.random.get_rng_state()
    one, two = (quick(course, inference="mcmc", n_sweeps=40) for _ in range(2))
    np.testing.assert_array_equal(one.obsm["delorean_draws"], two.obsm["delorean_draws"])
    pd.testing.assert_frame_equal(one.obs, two.obs)
    assert one.obs[TIME].iloc[0] == pytest.approx(one.obs[TIME].iloc[1], abs=1e-3)
    assert torch.equal(state, torch.random.get_rng_state())


def test_every_tensor_is_made_on_the_chosen_device():
    with torch.device("meta"):
        course = quick(simulate(20), inference="mcmc", n_sweeps=20, device="cpu")
    assert np.isfinite(course.obs[TIME]).all()


def test_cells_that_return_towards_rest_keep_their_order():
    course = simulate(300, 20, sigma_tau=3)
    response = np.exp(-(((course.obs["true_time"].to_numpy() - 24) / 14) ** 2))
    rng = np.random.default_rng(0)
    course.X = np.outer(response, rng.normal(0, 2, 20)) + 0.3 * rng.standard_normal(course.shape)
    assert spearmanr(quick(course).obs[TIME], course.obs["true_time"]).statistic > 0.95


def test_a_few_far_cells_cannot_own_the_range():
    course = simulate(200, 20)
    course.X[100:102] += 15
    course = quick(course)
    assert (course.obs[TIME] - course.obs["hour"]).abs().max() <= 18
    assert course.obs[TIME].drop(["cell_100", "cell_101"]).corr(course.obs["true_time"]) > 0.9


def test_samples_fitted_apart_share_the_scale_of_the_capture_times():
    course = simulate(600, 20)
    early, late = quick(course[course.obs["hour"] <= 24]), quick(course[course.obs["hour"] >= 24])
    shared = early.obs_names.intersection(late.obs_names)
    assert (early.obs[TIME][shared] - late.obs[TIME][shared]).abs().mean() < 2


def test_a_wide_sparse_matrix_stays_sparse_and_every_gene_gets_a_profile():
    course = simulate(2_000, 20)
    rest = sparse.random(
        2_000, 20_000, density=0.002, format="csr", dtype=np.float32, random_state=np.random.default_rng(0)
    )
    wide = anndata.AnnData(sparse.hstack([course.X, rest], format="csr"), obs=course.obs)
    tracemalloc.start()
    tf.tl.delorean(wide, "hour", n_genes=20, inference="variational")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2_000 * 20_000
    assert wide.var["delorean_fitted"][:20].all()
    assert np.isfinite(wide.varm["delorean_profile"]).all()
    assert error(wide) < 3


def test_a_cycle_has_periodic_profiles_and_the_true_peaks():
    course = quick(simulate(400, 20, hours=[0, 6, 12, 18], period=24, noise=0.3), period=24)
    profiles = course.varm["delorean_profile"]
    np.testing.assert_allclose(profiles[:, 0], profiles[:, -1], atol=1e-4)
    assert ((course.var["delorean_peak"] - course.var["true_peak"] + 12) % 24 - 12).abs().median() < 0.6


def test_genes_are_chosen_by_names_or_masks(fitted):
    course = simulate()
    course.var["use"] = mask = np.arange(12) < 6
    for genes in (list(course.var_names[:6]), mask, course.var["use"], "use"):
        assert quick(course, genes=genes).var["delorean_fitted"].tolist() == mask.tolist()
    course.obsm["X_pca"], course.layers["log"] = course.X.copy(), course.X.copy()
    course.X = np.zeros_like(course.X)
    for source in ({"use_rep": "X_pca"}, {"layer": "log"}):
        np.testing.assert_allclose(quick(course, **source).obs[TIME], fitted.obs[TIME])


def test_sigma_can_be_set_for_one_capture_and_truncation_lifted():
    course = quick(simulate(), sigma_tau={0: 0.1})
    given, *learned = course.uns["delorean"]["captures"]["sigma_tau"]
    assert given == pytest.approx(0.1)
    np.testing.assert_allclose(learned, 6, rtol=0.35)
    assert course.obs[TIME][course.obs["hour"] == 0].abs().max() <= 0.3
    course = simulate(n_genes=30, noise=0.2)
    course.X[0] = course.X[(course.obs["true_time"] - 26).abs().argmin()]
    cut_off, free = (quick(course, sigma_tau=6, truncate=limit).obs[TIME].iloc[0] for limit in (3, None))
    assert cut_off <= 18 < free


@pytest.mark.parametrize(
    "options",
    [{"n_cells": 12, "hours": range(12)}, {"n_cells": 3, "hours": [0, 1]}, {"n_genes": 1}, {"noise": 0}],
    ids=["single cells", "three cells", "one gene", "no noise"],
)
def test_awkward_courses_are_fitted(options):
    course = quick(simulate(**{"n_cells": 30} | options), inference="mcmc", n_sweeps=20)
    assert np.isfinite(course.obs.filter(like="delorean")).all(axis=None)
    assert np.isfinite(course.varm["delorean_profile_sd"]).all()
    assert error(course) < np.diff(np.unique(course.obs["hour"])).mean()


def test_constant_genes_and_broken_genes_outside_the_fit_do_no_harm():
    course = simulate()
    course.X[:, 0], course.X[3, 1] = 0.1, np.inf
    result = quick(course, genes=course.var_names.drop("gene_1"))
    assert result.var["delorean_fitted"].tolist() == [False, False] + [True] * 10
    assert result.var["delorean_peak"].isna().tolist() == [True, True] + [False] * 10
    np.testing.assert_allclose(result.varm["delorean_profile"][0], 0.1, rtol=1e-6)
    np.testing.assert_allclose(result.obs[TIME], quick(course[:, 2:]).obs[TIME])


def test_a_new_fit_leaves_nothing_of_the_old(sampled):
    assert not {"delorean_rhat", "delorean_ess", f"{TIME}_best"} & set(quick(sampled).obs)


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda a: setattr(a, "obs", a.obs.assign(hour=3)), {}, "same capture time"),
        (lambda a: a.X.__setitem__((2, 5), np.nan), {}, "NaN.*gene_5"),
        (lambda a: setattr(a, "obs", a.obs + 1.7e9), {}, "from the start"),
        (lambda a: a.X.fill(2), {}, "constant"),
        (lambda a: np.copyto(a.X, np.random.default_rng(0).lognormal(3, 3, a.shape)), {}, "raw, linear"),
        (None, {"device": "mps"}, "double precision"),
        (None, {"noise": "none"}, "noise must be"),
        (None, {"control": "WT"}, "condition_key="),
        (None, {"condition_key": "hour", "control": 0.0}, "captured only once"),
        (None, {"period": 24, "n_lineages": 2}, "no branches"),
        (lambda a: setattr(a, "obs", a.obs.assign(plate=None)), {"batch_key": "plate"}, "no batch"),
        (None, {"sigma_tau": 0}, "sigma_tau must be positive"),
        (None, {"period": -1}, "period must be positive"),
        (None, {"inference": "nuts"}, "inference must be"),
        (None, {"n_chains": 1}, "n_chains"),
        (None, {"n_basis": 500}, "n_basis"),
        (None, {"genes": []}, "no genes"),
        (None, {"genes": [True, False]}, "2 entries"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(spoil, options, message):
    course = simulate()
    if spoil:
        spoil(course)
    with pytest.raises(ValueError, match=message):
        tf.tl.delorean(course, "hour", **options)
    assert not course.uns
    assert TIME not in course.obs


def test_genes_that_are_nearly_always_zero_do_not_steer_the_fit():
    course = tf.datasets.simulated_time_course(n_cells=3_000, n_genes=10)
    rare = np.random.default_rng(0).random((3_000, 10)) < 0.003
    padded = anndata.AnnData(np.hstack([course.X, 0.7 * rare]), obs=course.obs)
    plain, with_rare = (
        tf.tl.delorean(adata, "hour", inference="variational", copy=True).obs["delorean_pseudotime"]
        for adata in (course, padded)
    )
    assert with_rare.corr(plain) > 0.995


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("inference", "n_lineages"), [("variational", 1), ("variational", 2), ("mcmc", 1)])
def test_a_gpu_gives_the_processors_times(inference, n_lineages):
    course = tf.datasets.simulated_count_course(400, 300, n_lineages=n_lineages)
    settings = {"inference": inference, "n_lineages": n_lineages, "n_sweeps": 100, "copy": True}
    on_cpu, on_gpu = (tf.tl.delorean(course, "hour", device=name, **settings) for name in ("cpu", "cuda"))
    assert on_gpu.obs["delorean_pseudotime"].corr(on_cpu.obs["delorean_pseudotime"]) > 0.99
    tf.tl.project(course, tf.Reference.from_adata(on_gpu, key="delorean"))
    assert course.obs["delorean_pseudotime"].corr(on_gpu.obs["delorean_pseudotime"]) > 0.98
