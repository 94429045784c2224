import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from timeflow.cytometry.cleaning.stability import mean_ranks, partition, unstable_events

N = 20_000
POSITION = np.linspace(0, 1, N)


def acquisition(seed=0, n_channels=8):
    """Simulate correlated channels, half of them with a bright population, at a steady rate."""
    rng = np.random.default_rng(seed)
    logs = rng.normal(0, 0.4, (N, n_channels)) + rng.normal(0, 0.3, (N, 1))
    logs[:, ::2] += 3 * (rng.random((N, 1)) < 0.3)
    return np.cumsum(rng.exponential(size=N)), np.exp(logs)


def between(start, stop):
    return (start <= POSITION) & (stop > POSITION)


@given(st.integers(0, 1_000), st.floats(0.5, 20))
def test_the_partition_is_the_best_of_all(seed, penalty):
    values = np.random.default_rng(seed).normal(0, 2, (8, 2))

    def cost(edges):
        parts = np.split(values, edges[1:-1])
        return sum(((part - part.mean(axis=0)) ** 2).sum() + penalty for part in parts)

    every = [[0, *inner, 8] for n in range(8) for inner in itertools.combinations(range(1, 8), n)]
    assert cost(partition(values, penalty)) == pytest.approx(min(map(cost, every)))


def test_coarse_ranks_follow_exact_ones():
    signals = acquisition()[1] * (1 + POSITION[:, None])
    exact = (rankdata(signals, axis=0).reshape(100, 200, -1).mean(axis=1) / N - 0.5) * 12**0.5
    np.testing.assert_allclose(mean_ranks(signals, np.arange(N).reshape(100, 200)), exact, atol=0.06)


@pytest.mark.parametrize("n_channels", [1, 8, 40])
def test_a_steady_acquisition_stays_whole(n_channels):
    assert not any(unstable_events(*acquisition(seed, n_channels)).any() for seed in range(5))


@pytest.mark.parametrize(
    ("start", "stop", "gain", "channels"),
    [(0, 0.08, 0.5, slice(None)), (0.4, 0.42, 0.3, [1]), (0.3, 0.45, 0.8, slice(None)), (0.7, 1, 2, [1, 3])],
)
def test_a_shifted_stretch_goes(start, stop, gain, channels):
    time, signals = acquisition()
    bad = between(start, stop)
    signals[:, channels] *= np.where(bad, gain, 1)[:, None]
    flagged = unstable_events(time, signals)
    assert flagged[bad].mean() > 0.9
    assert flagged[~bad].mean() < 0.03


def test_the_end_of_a_drift_goes():
    time, signals = acquisition()
    flagged = unstable_events(time, signals * np.interp(POSITION, [0.75, 1], [1, 0.3])[:, None])
    assert flagged[between(0.87, 1)].all()
    assert not flagged[between(0, 0.75)].any()


def test_the_order_of_the_rows_and_the_scale_of_the_values_do_not_matter():
    time, signals = acquisition()
    signals[between(0.5, 0.6)] *= 0.5
    order = np.random.default_rng(0).permutation(N)
    np.testing.assert_array_equal(
        unstable_events(time[order], np.log(signals[order])), unstable_events(time, signals)[order]
    )


def test_a_burst_goes_and_a_chosen_speed_stays():
    time, signals = acquisition()
    burst, faster = (
        np.cumsum(np.diff(time, prepend=0) / np.where(between(0.6, stop), 6, 1)) for stop in (0.65, 1)
    )
    np.testing.assert_allclose(POSITION[unstable_events(burst, signals)][[0, -1]], [0.6, 0.65], atol=0.005)
    assert not unstable_events(faster, signals).any()


def test_a_coarse_clock_a_counter_and_a_wandering_witness_are_no_disturbance():
    time, signals = acquisition()
    witness = signals[:, 1] * np.where(between(0.2, 0.3), 3, 1)
    assert not unstable_events(time // 55, np.column_stack([signals, POSITION]), [witness]).any()
