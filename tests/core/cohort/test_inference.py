from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from timeflow.core.cohort.inference import Design, difference, p_values
from timeflow.core.cohort.profiles import Profiles

DESIGNS = [
    (6, 6, False),
    (3, 3, False),
    (1, 8, False),
    (4, 20, False),
    (4, 4, True),
    (10, 10, True),
    (12, 12, True),
]


def found(values, n_cases, paired, rng):
    design = Design.of(np.arange(len(values)) < n_cases, paired, rng)
    return difference(Profiles(values, np.full(values.shape, 1e-4), np.ones(values.shape[1:], bool)), design)


@pytest.mark.parametrize(("n_cases", "n_controls", "paired"), DESIGNS)
def test_one_value_a_sample_is_students_test(n_cases, n_controls, paired):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(n_cases + n_controls, 30, 1))
    result = found(values, n_cases, paired, rng)
    expected = (stats.ttest_rel if paired else stats.ttest_ind)(values[:n_cases], values[n_cases:])
    np.testing.assert_allclose(result.statistic, expected.statistic, atol=1e-3)
    np.testing.assert_allclose(result.effect + result.margin, expected.confidence_interval().high, atol=1e-3)
    assert np.abs(p_values([result])[0][0] - expected.pvalue[:, 0]).mean() < 0.03


def test_adjustment_is_the_step_down_of_all_relabellings():
    values = np.random.default_rng(1).normal(size=(12, 5))
    values[:6] += [3, 2, 1, 0, 0]
    sides = [np.isin(np.arange(12), cases) for cases in combinations(range(12), 6)]
    sizes = np.abs([stats.ttest_ind(values[side], values[~side]).statistic for side in sides])
    order = np.argsort(-sizes[0])
    steps = [(sizes[:, order[i:]].max(axis=1) >= sizes[0, order[i]] - 1e-9).mean() for i in range(5)]
    ((_, adjusted),) = p_values([found(values[..., None], 6, False, np.random.default_rng(0))])
    np.testing.assert_allclose(adjusted[order, 0], np.maximum.accumulate(steps))


@pytest.mark.parametrize(("n_cases", "n_controls", "paired"), DESIGNS[:5])
def test_false_findings_are_as_rare_as_promised(n_cases, n_controls, paired):
    rng = np.random.default_rng(0)
    smallest = []
    for _ in range(500):
        values = rng.normal(size=(n_cases + n_controls, 3, 6)).cumsum(axis=2)
        smallest.append(p_values([found(values, n_cases, paired, rng)])[0][1].min())
    assert np.mean(np.array(smallest) <= 0.05) < 0.08
    assert np.mean(smallest) == pytest.approx(0.5, abs=0.05)
