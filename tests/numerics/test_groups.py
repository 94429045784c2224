import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from timeflow.numerics.groups import cross_counts, group_means, group_sums, renumbered, within_estimator

RNG = np.random.default_rng(0)
VALUES, GROUPS, WEIGHTS = RNG.poisson(1, (60, 4)).astype(float), RNG.integers(5, size=60), RNG.random(60)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix, sparse.csr_array])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_means_match_numpy(layout, weights):
    own = np.ones(60) if weights is None else weights
    expected = np.array([np.average(VALUES[g == GROUPS], axis=0, weights=own[g == GROUPS]) for g in range(5)])
    np.testing.assert_allclose(group_means(layout(VALUES), GROUPS, weights), expected)
    np.testing.assert_allclose(group_means(VALUES[:, 0], GROUPS, weights), expected[:, 0])


def test_a_cell_is_summed_in_each_of_its_groups():
    sums = group_sums(VALUES, np.column_stack([GROUPS, np.full(60, 6)]), 7)
    np.testing.assert_allclose(sums[:5], pd.DataFrame(VALUES).groupby(GROUPS).sum())
    np.testing.assert_allclose(sums[5:], [np.zeros(4), VALUES.sum(axis=0)])


def test_small_integers_are_counted_without_overflow():
    rows, columns = (20 * GROUPS).astype(np.int8), GROUPS[::-1].astype(np.int8)
    np.testing.assert_array_equal(cross_counts(rows, columns, (81, 5))[::20], pd.crosstab(rows, columns))
    np.testing.assert_array_equal(renumbered(rows), GROUPS)


def test_the_within_estimator_equals_a_regression_with_a_column_for_each_stratum():
    design, root = VALUES[:, :2], np.sqrt(WEIGHTS)[:, None]
    expected = np.linalg.lstsq(root * np.hstack([design, np.eye(5)[GROUPS]]), root * VALUES[:, 2:])[0][:2]
    found = within_estimator(design, GROUPS, WEIGHTS) @ VALUES[:, 2:]
    np.testing.assert_allclose(found, expected)
