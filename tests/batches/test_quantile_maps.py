import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from timeflow.batches.quantile_maps import LEVELS, QuantileMaps, SortedCells

seeds = st.integers(0, 1_000)


@given(seeds, st.integers(1, 20))
def test_curves_interpolate_and_can_be_undone(seed, n_features):
    rng = np.random.default_rng(seed)
    source, target = rng.uniform(0.1, 1, (2, n_features, 6)).cumsum(axis=2)
    values = rng.uniform(-2, 8, (50, n_features))
    plain = [x + np.interp(x, a, b - a) for x, a, b in zip(values.T, source, target, strict=True)]
    moved = QuantileMaps(source, target).apply(values)
    np.testing.assert_allclose(moved.T, plain, atol=1e-5)
    np.testing.assert_allclose(QuantileMaps(target, source).apply(moved), values, atol=1e-4)


@given(seeds, st.integers(1, 60))
def test_the_quantiles_of_groups_are_numpys(seed, n_cells):
    rng = np.random.default_rng(seed)
    cells, groups = rng.normal(size=(n_cells, 3)).round(1), rng.integers(0, 5, n_cells)
    found = SortedCells(cells).quantiles(groups, 6)
    np.testing.assert_array_equal(found.counts, np.bincount(groups, minlength=6))
    for group in np.unique(groups):
        plain = np.quantile(cells[groups == group], LEVELS, axis=0, method="hazen")
        np.testing.assert_allclose(found.values[:, group], plain.T, atol=1e-12)


def test_the_sampling_variance_is_that_of_repeated_draws():
    rng, groups = np.random.default_rng(0), np.arange(100_000) % 1_000
    one, other = (SortedCells(rng.random((100_000, 1))).quantiles(groups, 1_000) for _ in range(2))
    expected = one.sampling_variance(other).mean(axis=1)
    assert (one.values - other.values).var(axis=1) == pytest.approx(expected, rel=0.15)
