import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from timeflow.stats.cohorts.inference import difference, like_staining, step_down, variance_components
from timeflow.stats.cohorts.least_squares import DesignMatrix, fit
from timeflow.stats.cohorts.profiles import Profiles


def profiles(values, noise=1e-8):
    noise = np.broadcast_to(noise, values.shape)
    return Profiles(values, noise, noise, 1 / noise, np.ones(values.shape[1:], bool))


def design(n_cases, n_controls, paired=False):
    samples = np.arange(n_cases + n_controls)
    return DesignMatrix.of(samples < n_cases, [samples % n_cases] if paired else [], [])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 1_000), st.integers(0, 2), st.integers(0, 2))
def test_the_fit_is_weighted_least_squares(seed, n_factors, n_numbers):
    rng = np.random.default_rng(seed)
    is_case, values, weights = np.arange(16) < 7, rng.normal(size=(16, 3)), rng.lognormal(size=(16, 3))
    factors, numbers = list(rng.integers(3, size=(n_factors, 16))), list(rng.normal(size=(n_numbers, 16)))
    planned = DesignMatrix.of(is_case, factors, [*numbers, *(2 * own for own in numbers)])
    found = fit(planned, values, weights)
    matrix = np.column_stack([is_case, np.ones(16), *numbers, *(np.eye(3)[codes] for codes in factors)])
    assert planned.freedom == 16 - np.linalg.matrix_rank(matrix)
    for point, root in enumerate(np.sqrt(weights.T)):
        inverse = np.linalg.pinv(matrix * root[:, None], 1e-10) * root
        np.testing.assert_allclose(found.influence[:, point], inverse[0], atol=1e-8)
        np.testing.assert_allclose(found.freedom[:, point], 1 - np.diag(matrix @ inverse), atol=1e-8)
        residuals = values[:, point] - matrix @ inverse @ values[:, point]
        np.testing.assert_allclose(found.residuals[:, point], residuals, atol=1e-8)


@pytest.mark.parametrize("sizes", [(1, 8, False), (4, 4, True), (10, 10, True)])
def test_one_value_from_each_of_equal_samples_is_students_test(sizes):
    rng, (n_cases, n_controls, paired) = np.random.default_rng(0), sizes
    values = rng.normal(size=(n_cases + n_controls, 30, 1))
    result = difference(profiles(values), design(*sizes), 2_000, rng)
    expected = (stats.ttest_rel if paired else stats.ttest_ind)(values[:n_cases], values[n_cases:])
    np.testing.assert_allclose(result.statistic, expected.statistic, atol=1e-3)
    np.testing.assert_allclose(result.effect + result.margin, expected.confidence_interval().high, atol=1e-3)
    assert np.abs(result.p_value - expected.pvalue).max() < 0.04


def test_the_adjustment_is_a_step_down():
    rng = np.random.default_rng(1)
    statistic, null = (
        np.array([[1, -0.5], [np.nan, np.nan], [0.2, -3], [2, np.nan]]),
        rng.exponential(size=(4, 99)),
    )
    plain, adjusted = step_down(statistic, null)
    steps = [
        (1 + (null[rest].max(axis=0) >= t).sum()) / 100 for rest, t in [([2, 3, 0], 3), ([3, 0], 2), ([0], 1)]
    ]
    np.testing.assert_allclose(adjusted[[2, 3, 0], [1, 0, 0]], np.maximum.accumulate(steps))
    assert plain[2, 0] == (1 + (null[2] >= 3).sum()) / 100
    assert (np.isnan(adjusted) == np.isnan(statistic)).all()


def test_the_spread_of_each_side_is_told_from_the_noise():
    rng, noise = np.random.default_rng(0), np.geomspace(0.01, 10, 12)[:, None, None]
    spreads = np.where(np.arange(12) % 4 == 0, 2, 1)[:, None, None]
    values = spreads * rng.normal(size=(12, 500, 1)) + np.sqrt(noise) * rng.normal(size=(12, 500, 20))
    spread = variance_components(profiles(values, noise), DesignMatrix.of(spreads.ravel() == 2, [], []))
    assert spread.ratio[0] == pytest.approx(4, rel=0.25)
    assert spread.between.mean() == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize(
    ("n_cases", "n_controls", "case_spread", "case_noise"),
    [(3, 3, 1, 0.1), (3, 9, 2, 0.1), (3, 9, 1, 4), (3, 9, 2, 0.0025), (1, 12, 1, 4), (1, 12, 1, 0.0025)],
)
def test_false_findings_are_as_rare_as_promised(n_cases, n_controls, case_spread, case_noise):
    rng, planned = np.random.default_rng(0), design(n_cases, n_controls)
    spread = np.where(planned.is_case, case_spread, 1)[:, None, None]
    noise = np.where(planned.is_case, case_noise, 0.1)[:, None, None]

    def least_p():
        between, within = rng.normal(size=(len(noise), 4, 1)), rng.normal(size=(len(noise), 4, 4))
        values = spread * between + np.sqrt(noise) * within
        return difference(profiles(values, noise), planned, 199, rng).p_adjusted.min()

    least = np.array([least_p() for _ in range(200)])
    assert (least <= 0.05).mean() < 0.08
    assert (least <= 0.5).mean() > 0.15


def test_a_gain_and_offset_are_like_staining_and_a_change_in_one_lineage_is_not():
    rng, levels = np.random.default_rng(0), np.linspace(0, 1, 20)
    values = levels + rng.normal(0, 0.005, (12, 3, 2, 20))
    values[:6, :, 0] += 0.05 + 0.1 * levels
    values[:6, 1, 1, 5:15] += 0.1
    found = difference(profiles(values.reshape(12, 6, 20)), design(6, 6), 99, rng)
    like = like_staining(found, n_markers=2).reshape(3, 2, 20)
    assert like[:, 0].all()
    assert not like[1, 1, 5:15].any()
