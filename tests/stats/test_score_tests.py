import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from timeflow.stats.genes.score_tests import false_discovery_rates, regress, smooth_test


@given(st.integers(0, 1_000), st.booleans())
def test_scores_equal_those_of_plain_weighted_least_squares(seed, is_sparse):
    rng = np.random.default_rng(seed)
    sizes, weights = rng.lognormal(0, 0.5, (2, 60))
    nuisance, tested = np.c_[np.ones(60), rng.normal(size=(60, 2))], rng.normal(size=(60, 3))
    counts = rng.poisson(2 * sizes[:, None], (60, 4)).astype(float)
    fit = regress(sparse.csc_array(counts) if is_sparse else counts, sizes, weights, nuisance, tested)

    root = np.sqrt(weights)[:, None]
    design, rates = root * np.c_[nuisance, tested], root * counts / sizes[:, None]
    null = np.linalg.lstsq(design[:, :3], rates)[0]
    residuals = rates - design[:, :3] @ null
    new = np.linalg.qr(design).Q[:, 3:]
    variance = np.maximum((residuals**2).sum(axis=0) / 57, (new**2).mean(axis=1) @ residuals**2)
    np.testing.assert_allclose(fit.coefficients, np.linalg.lstsq(design, rates)[0][3:].T, atol=1e-8)
    np.testing.assert_allclose(fit.null, null.T, atol=1e-8)
    np.testing.assert_allclose(fit.z**2, ((new.T @ rates) ** 2 / variance).T, atol=1e-8)
    np.testing.assert_allclose(
        np.einsum("gij,gj->gi", fit.precision_root, fit.coefficients), fit.z, atol=1e-8
    )


def test_a_lone_count_a_constant_and_a_confounded_column_are_no_evidence():
    rare, ones = (np.arange(1_000) < 5)[:, None] * 1.0, np.ones(1_000)
    values = np.c_[np.arange(1_000) == 0, 7 * ones]
    assert smooth_test(regress(values, ones, ones, ones[:, None], rare).z).min() > 0.2
    assert np.isnan(smooth_test(regress(values, ones, ones, np.c_[ones, rare], rare).z)).all()


def test_the_smooth_test_is_calibrated_and_missing_tests_are_not_counted():
    p = smooth_test(np.random.default_rng(0).normal(size=(50_000, 6)))
    assert np.mean(p < 0.01) == pytest.approx(0.009, abs=0.002)
    adjusted = false_discovery_rates(np.r_[p[:9], np.nan])
    np.testing.assert_array_equal(adjusted, np.r_[stats.false_discovery_control(p[:9]), np.nan])
