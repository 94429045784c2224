import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pygam import LinearGAM, s
from scipy import sparse
from scipy.interpolate import BSpline

from timeflow.trajectory import bins as binning
from timeflow.trajectory.bins import bin_cells
from timeflow.trajectory.curves import fit_curves, tree_curves
from timeflow.trajectory.splines import BAND_Z, Basis, fit_splines
from timeflow.trajectory.topology import Segment, Topology

GRID = np.linspace(0, 1, 200)


def switch(time):
    return 1 / (1 + np.exp(-(time - 0.6) / 0.05))


def fitted(bins, grid=GRID, **settings):
    curves = fit_curves(bins, {0: grid}, **settings)[0]
    return curves.mean, curves.error


def bump(time):
    return np.exp(-((time - 0.3) ** 2) / 0.02)


@pytest.mark.parametrize("layout", [np.array, sparse.csr_matrix, sparse.csr_array])
def test_bins_equal_a_loop_over_bins(layout, monkeypatch):
    monkeypatch.setattr(binning, "CHUNK_VALUES", 50)
    rng = np.random.default_rng(0)
    values = rng.poisson(0.5, (300, 3)).astype(float)
    rows = np.arange(0, 300, 2)
    time, weights = rng.choice([0.0, 1.0, 4.0], 150), rng.uniform(0.1, 1, 150)
    matrix = layout(values)
    bins = bin_cells(time, matrix, weights, rows)
    for index, moment in enumerate([0, 1, 4]):
        cells, weight = values[rows][time == moment], weights[time == moment]
        mean = np.average(cells, axis=0, weights=weight)
        np.testing.assert_allclose(bins.mean[index], mean)
        np.testing.assert_allclose(bins.variance[index], np.average((cells - mean) ** 2, 0, weight))
        np.testing.assert_allclose([bins.time[index], bins.weight[index]], [moment, weight.sum()])
    assert abs(matrix - values).sum() == 0


@given(st.integers(0, 1000), st.sampled_from([None, 0.01, 0.6, 500]), st.integers(5, 30), st.booleans())
def test_curves_equal_pygam_on_all_cells(seed, smoothness, n_splines, weighted):
    rng = np.random.default_rng(seed)
    time = 3 + 7 * rng.beta(1.5, 1, 1500)
    values = bump((time - 3) / 7) + rng.normal(0, 0.2, len(time))
    weights = rng.uniform(0.1, 1, len(time)) if weighted else None
    bins = bin_cells(time, values[:, None], weights)
    grid = np.linspace(time.min(), time.max())
    curves = fit_curves(bins, {0: grid}, n_splines, smoothness)[0]
    gam = LinearGAM(s(0, n_splines=n_splines, lam=curves.smoothness[0])).fit(time, values, weights)
    expected = gam.predict(grid)
    assert np.abs(curves.mean[0] - expected).max() < 0.01 * np.ptp(expected)


@pytest.mark.parametrize("truth", [switch, bump, np.negative])
@pytest.mark.parametrize("weighted", [False, True])
def test_bands_cover_the_truth_when_scatter_is_uneven(truth, weighted):
    rng = np.random.default_rng(0)
    time = rng.beta(1.3, 0.8, 5_000)
    values = truth(time)[:, None] + rng.normal(size=(len(time), 200)) * (0.05 + 0.4 * time)[:, None]
    weights = rng.uniform(0.01, 0.3, len(time)) if weighted else None
    mean, error = fitted(bin_cells(time, values, weights))
    covered = np.abs(mean - truth(GRID)) < BAND_Z * error
    assert 0.93 < covered.mean() < 0.99
    assert covered[:, -50:].mean() > 0.92


def test_the_band_is_wider_where_cells_scatter_more():
    rng = np.random.default_rng(0)
    time = rng.random(20_000)
    values = bump(time) + rng.normal(size=len(time)) * np.where(time < 0.5, 0.05, 0.5)
    _, error = fitted(bin_cells(time, values[:, None]), np.array([0.2, 0.8]))
    assert error[0, 1] > 3 * error[0, 0]


def test_landmarks_of_known_curves():
    rng = np.random.default_rng(0)
    time = rng.random(20_000)
    values = np.c_[2 * switch(time), -switch(time), bump(time), 0 * time, 0 * time, 0 * time]
    values[:, :4] += rng.normal(0, 0.1, (len(time), 4))
    values[:, 5] = 7.3
    curves = fit_curves(bin_cells(time, values), {0: GRID})[0]
    np.testing.assert_allclose(curves.change, [2, 1, 1, 0, 0, 0], atol=0.04)
    np.testing.assert_allclose(curves.switch_time[:2], 0.6, atol=0.005)
    assert curves.peak_time[2] == pytest.approx(0.3, abs=0.01)
    assert curves.direction[[0, 1, 4, 5]].tolist() == [1, -1, 0, 0]
    assert np.isnan(curves.peak_time[4:]).all()
    assert curves.explained[0] > 0.95
    assert curves.explained[3:].max() < 0.01
    assert curves.smoothness[3] > 1_000 * curves.smoothness[2]


@given(st.floats(1e-3, 1e3), st.floats(-100, 100), st.floats(1e-3, 1e3))
def test_units_do_not_matter(scale, shift, weight):
    rng = np.random.default_rng(0)
    time = rng.random(500)
    values = (bump(time) + rng.normal(0, 0.2, 500))[:, None]
    plain = fitted(bin_cells(time, values))
    mean, error = fitted(bin_cells(24 * time, scale * values + shift, np.full(500, weight)), 24 * GRID)
    np.testing.assert_allclose([(mean - shift) / scale, error / scale], plain, atol=1e-4)


def test_a_steep_rise_before_a_gap_does_not_throw_the_curve():
    rng = np.random.default_rng(0)
    time = np.r_[rng.uniform(0, 0.3, 500), rng.uniform(0.3, 0.33, 10_000), rng.uniform(0.7, 1, 50)]
    values = np.where(time < 0.5, np.clip((time - 0.3) / 0.03, 0, 1) ** 3, 0) + rng.normal(0, 0.05, len(time))
    curves = fit_curves(bin_cells(time, values[:, None]), {0: GRID})[0]
    assert values.min() - 0.1 < np.nanmin(curves.mean) < np.nanmax(curves.mean) < values.max() + 0.1
    gap = (GRID > 0.34) & (GRID < 0.69)
    assert np.isnan(curves.error[0, gap]).all()
    np.testing.assert_allclose(np.diff(curves.mean[0, gap], 2), 0, atol=1e-12)


@pytest.mark.parametrize("means", [[0, 1], [0, 1, 0.2]])
def test_a_few_distinct_times_give_their_means(means):
    rng = np.random.default_rng(0)
    time = np.repeat(np.linspace(0, 1, len(means)), 500)
    values = np.repeat(means, 500) + rng.normal(0, 0.1, len(time))
    curves = fit_curves(bin_cells(time, values[:, None]), {0: GRID})[0]
    np.testing.assert_allclose(np.interp(np.unique(time), GRID, curves.mean[0]), means, atol=0.03)


def test_cells_squeezed_into_slivers_still_give_pygams_curve():
    rng = np.random.default_rng(0)
    time = np.r_[rng.normal(0.3, 1e-3, 3_000), rng.random(100)]
    values = np.clip((time - 0.3) / 1e-3, -1, 1) + rng.normal(0, 0.5, len(time))
    splines = fit_splines(
        bins := bin_cells(time, values[:, None]), Basis(bins.topology), {0: np.array([0.1])}
    )
    expected = LinearGAM(s(0, lam=0.1)).fit(time, values).predict(time)
    assert np.abs(splines.predict(time)[0][0] - expected).max() < 1e-3 * np.ptp(expected)


def test_slight_offsets_of_clusters_make_no_ripples_but_stay_in_the_band():
    rng = np.random.default_rng(0)
    time = rng.random(50_000)
    truth = lambda t: 0.5 * t + 0.08 * np.sin(8 * np.pi * t)  # noqa: E731
    values = truth(time) + rng.normal(0, 0.3, len(time))
    (mean,), (error,) = fitted(bin_cells(time, values[:, None]))
    assert (np.maximum.accumulate(mean) - mean).max() < 0.02
    assert np.mean(np.abs(mean - truth(GRID)) < BAND_Z * error) > 0.9


@pytest.mark.parametrize("noise", [0.1, 3])
def test_a_real_oscillation_is_kept_however_noisy(noise):
    rng = np.random.default_rng(0)
    time = rng.random(50_000)
    values = np.sin(6 * np.pi * time) + rng.normal(0, noise, len(time))
    (mean,), _ = fitted(bin_cells(time, values[:, None]))
    assert np.abs(mean - np.sin(6 * np.pi * GRID)).mean() < 0.1


NESTED = Topology(
    (
        Segment((0, 1, 2), 0, 0.25),
        Segment((0,), 0.25, 1, parent=0),
        Segment((1, 2), 0.25, 0.5, parent=0),
        Segment((1,), 0.5, 1, parent=2),
        Segment((2,), 0.5, 1, parent=2),
    )
)


def nested_truth(time, lineage):
    return (
        bump(time)
        + (lineage > 0) * np.maximum(time - 0.25, 0)
        - (lineage == 2) * 3 * np.maximum(time - 0.5, 0)
    )


def nested_cells(n_cells, n_features):
    rng = np.random.default_rng(0)
    time, lineage = np.r_[0, 1, 1, 1, rng.random(n_cells)], np.r_[0, 0, 1, 2, rng.choice(3, n_cells)]
    values = nested_truth(time, lineage)[:, None] + rng.normal(0, 0.2, (len(time), n_features))
    return time, values, np.eye(3)[lineage], np.arange(len(time))


def test_lineages_share_their_curves_and_bands_until_they_part_and_then_cover_their_own():
    curves = tree_curves(*nested_cells(3_000, 100), NESTED, dict.fromkeys(range(3), GRID))
    for one, other, parting in [(0, 1, 0.25), (1, 2, 0.5)]:
        for table in ("mean", "error"):
            np.testing.assert_array_equal(
                *(getattr(curves[own], table)[:, parting >= GRID] for own in (one, other))
            )
    for lineage, own in curves.items():
        assert np.abs(np.diff(own.mean)).max() < 0.06
        assert 0.92 < np.mean(np.abs(own.mean - nested_truth(GRID, lineage)) < BAND_Z * own.error) < 0.99


def test_a_tree_equals_penalised_least_squares_on_all_cells():
    time, values, weights, rows = nested_cells(600, 1)
    curves = tree_curves(time, values, weights, rows, NESTED, dict.fromkeys(range(3), GRID), 11, 0.7)
    # Knots lie 1/8 apart, so each fork is on one. Each segment gets all 11 splines, and uses those it needs.
    routes, first, last = [[0, 1], [0, 2, 3], [0, 2, 4]], [0, 2, 2, 4, 4], [5, 11, 7, 11, 11]

    def row(segment, time):
        return np.kron(np.eye(5)[segment], BSpline(np.arange(-3, 12) / 8, np.eye(11), 3)(time))

    def along(lineage, time):
        return row(next(own for own in routes[lineage] if time <= NESTED.segments[own].end), time)

    design = [along(lineage, own) for lineage, own in zip(weights.argmax(axis=1), time, strict=True)]
    for index, segment in enumerate(NESTED):
        bends = np.diff(np.eye(55)[11 * index + first[index] : 11 * index + last[index]], 2, axis=0)
        design += list(0.7**0.5 * bends)
        if (parent := segment.parent) >= 0:
            fork = row(index, segment.start)
            design.append(1e5 * (fork - row(parent, segment.start)))
            design.append(
                0.7**0.5 * (row(parent, segment.start - 1 / 8) - 2 * fork + row(index, segment.start + 1 / 8))
            )
    solution = np.linalg.lstsq(np.array(design), np.pad(values[:, 0], (0, len(design) - len(time))))[0]
    for lineage, own in curves.items():
        np.testing.assert_allclose(own.mean[0], [along(lineage, t) @ solution for t in GRID], atol=1e-4)


def test_lineages_and_stretches_without_cells_leave_the_tree():
    time, _, weights, _ = nested_cells(300, 1)
    assert [s.lineages for s in NESTED.spanning(time, weights * [1, 0, 1])] == [(0, 2), (0,), (2,)]
    late = NESTED.spanning(time, weights * (time > 0.3)[:, None])
    assert [(s.lineages, s.parent) for s in late] == [((0,), -1), ((1, 2), -1), ((1,), 1), ((2,), 1)]
    assert late.span() == (time[time > 0.3].min(), 1)


def test_a_few_counts_where_cells_are_few_make_no_peak():
    rng = np.random.default_rng(0)
    time = rng.beta(4, 1, 1_000)
    mean, _ = fitted(
        bin_cells(time, np.log1p(rng.poisson(0.01, (1_000, 300)))), np.linspace(time.min(), time.max())
    )
    assert np.mean(mean.max(axis=1) > mean[:, [0, -1]].max(axis=1) + 1e-3) < 0.02
