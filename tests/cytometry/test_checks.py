import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from timeflow.cytometry.cleaning.checks import doped_events, saturated, uniform_bright_events
from timeflow.cytometry.cleaning.cuts import Dead, Debris
from timeflow.cytometry.cleaning.doublets import WidePulses
from timeflow.cytometry.cleaning.modes import find_modes

N = 5_000
ONES, DARK = np.ones(N), np.zeros((N, 1))


def junk(kind, *columns):
    return kind.learn(columns, 150).flag(columns)


def dead_events(dye, size=ONES * np.nan, side=ONES, signals=DARK):
    return junk(Dead, dye, size, side, signals)


def mixture(*parts, seed=0):
    """Draw from log-normals, each a share, a median and a spread. Also give each value's part."""
    shares, medians, spreads = np.transpose(parts)
    rng = np.random.default_rng(seed)
    part = rng.choice(len(parts), N, p=shares)
    return rng.lognormal(np.log(medians[part]), spreads[part]), part


@given(st.integers(0, 1_000), st.floats(0.03, 0.97), st.floats(2.5, 6))
def test_two_populations_are_two_modes(seed, share, distance):
    values, part = mixture((share, 1, 0.3), (1 - share, np.exp(distance), 0.3), seed=seed)
    low, high = find_modes(np.log(values), bandwidth=0.15)
    assert (low.peak, high.peak) == pytest.approx((0, distance), abs=0.2)
    assert np.mean(high.holds(np.log(values)) == part) > 0.998
    assert low.share + high.share == pytest.approx(1)


def test_only_piles_and_the_stated_top_are_saturated():
    rng = np.random.default_rng(0)
    smooth, counts = rng.lognormal(5, 1, N), rng.poisson(0.3, N).clip(0, 3)
    columns = [
        smooth,
        smooth.clip(max=2_000),
        np.append(smooth[1:], 262_143),
        counts,
        smooth > 50,
        0 * smooth,
    ]
    found = saturated(np.column_stack(columns), 262_144)
    assert list(map(len, found)) == [0, np.sum(smooth >= 2_000), 1, 0, 0, 0]


@pytest.mark.parametrize("share", [0.002, 0.1, 0.7])
def test_shrunken_dead_cells_go_however_many_they_are(share):
    dye, dead = mixture((1 - share, 100, 0.5), (share, 10_000, 0.4))
    np.testing.assert_array_equal(dead_events(dye, np.where(dead, 0.7, 1)), dead)


def test_bright_cells_that_are_large_or_the_majority_are_alive():
    dye, bright = mixture((0.85, 100, 0.4), (0.15, 1_500, 0.3))
    assert not dead_events(dye, 1.0 + bright).any()
    assert not dead_events(dye, np.ones(N), 1.0 + 6 * bright).any()
    calcein, live = mixture((0.2, 100, 0.4), (0.8, 20_000, 0.4))
    assert not dead_events(calcein, 0.7 + 0.3 * live).any()


def test_spillover_is_not_death():
    marker, positive = mixture((0.8, 100, 0.5), (0.2, 40_000, 0.4))
    dye, dead = mixture((0.95, 100, 0.5), (0.05, 10_000, 0.4), seed=1)
    measured = dye + 0.2 * marker
    assert dead_events(measured)[positive == 1].all()
    flagged = dead_events(measured, signals=marker[:, None])
    assert np.mean(flagged == dead) > 0.999


def test_fragments_go_and_small_cells_stay():
    size, part = mixture((0.6, 150, 0.12), (0.05, 40, 0.12), (0.35, 8, 0.5))
    signals = np.random.default_rng(0).lognormal(8, 0.3, (N, 3)) * np.where(part == 2, 0.05, 1)[:, None]
    flagged = junk(Debris, size, signals)
    assert flagged[part == 2].mean() > 0.9
    assert not flagged[part < 2].any()


def test_small_cells_among_fragments_are_known_by_their_own_marker():
    size, part = mixture((0.78, 150, 0.12), (0.02, 35, 0.15), (0.2, 25, 0.4))
    signals = np.array([[20_000, 50], [50, 3_000], [2_000, 50]])[part] * mixture((1, 1, 0.3))[0][:, None]
    flagged = junk(Debris, size, signals)
    assert flagged[part == 2].mean() > 0.9
    assert flagged[part == 1].mean() < 0.02


def test_doublets_go_and_large_cells_with_their_wider_pulses_stay():
    height, part = mixture((0.9, 60, 0.15), (0.09, 70, 0.15), (0.01, 200, 0.1))
    width = np.array([1, 1.7, 1.4])[part] * mixture((1, 1, 0.04), seed=1)[0]
    np.testing.assert_array_equal(junk(WidePulses, height, width), part == 1)


def test_beads_of_two_peaks_go_and_cells_that_are_bright_in_everything_stay():
    rng = np.random.default_rng(0)
    signals = rng.normal(0, 80, (N, 6)) + (rng.random((N, 6)) < 0.3) * rng.lognormal(8, 0.6, (N, 6))
    signals[:100] = rng.lognormal(9, 0.05, (100, 6))
    signals[100:200] = rng.lognormal(11, 0.05, (100, 6))
    signals[200:300] = rng.lognormal(7.5, 0.35, (100, 6)) * rng.lognormal(0, 0.3, (100, 1))
    np.testing.assert_array_equal(np.flatnonzero(uniform_bright_events(signals, 150)), np.arange(200))


def test_beads_on_cells_go_unless_they_outnumber_the_bare_ones():
    metals = np.random.default_rng(0).lognormal(7, 0.1, (100, 4))
    assert doped_events(metals, np.arange(100) < 90).all()
    assert doped_events(metals, np.arange(100) < 20).sum() == 20
