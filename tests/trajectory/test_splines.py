import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pygam import LinearGAM, s
from scipy import sparse

from timeflow.trajectory import splines as binning
from timeflow.trajectory.curves import fit_curves
from timeflow.trajectory.splines import BAND_Z, bin_cells, fit_splines

GRID = np.linspace(0, 1, 200)


def switch(time):
    return 1 / (1 + np.exp(-(time - 0.6) / 0.05))


def bump(time):
    return np.exp(-((time - 0.3) ** 2) / 0.02)


@pytest.mark.parametrize("layout", [np.array, sparse.csr_matrix, sparse.csr_array])
def test_bins_equal_a_loop_over_bins(layout, monkeypatch):
    monkeypatch.setattr(binning, "_CHUNK_VALUES", 50)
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
    splines = fit_splines(bin_cells(time, values[:, None], weights), n_splines, smoothness)
    gam = LinearGAM(s(0, n_splines=n_splines, lam=splines.smoothness[0])).fit(time, values, weights)
    grid = np.linspace(*splines.span)
    expected = gam.predict(grid)
    assert np.abs(splines.predict(grid)[0][0] - expected).max() < 0.01 * np.ptp(expected)


@pytest.mark.parametrize("truth", [switch, bump, np.negative])
@pytest.mark.parametrize("weighted", [False, True])
def test_bands_cover_the_truth_when_scatter_is_uneven(truth, weighted):
    rng = np.random.default_rng(0)
    time = rng.beta(1.3, 0.8, 5_000)
    values = truth(time)[:, None] + rng.normal(size=(len(time), 200)) * (0.05 + 0.4 * time)[:, None]
    weights = rng.uniform(0.01, 0.3, len(time)) if weighted else None
    mean, error = fit_splines(bin_cells(time, values, weights)).predict(GRID)
    covered = np.abs(mean - truth(GRID)) < BAND_Z * error
    assert 0.93 < covered.mean() < 0.99
    assert covered[:, -50:].mean() > 0.92


def test_the_band_is_wider_where_cells_scatter_more():
    rng = np.random.default_rng(0)
    time = rng.random(20_000)
    values = bump(time) + rng.normal(size=len(time)) * np.where(time < 0.5, 0.05, 0.5)
    _, error = fit_splines(bin_cells(time, values[:, None])).predict(np.array([0.2, 0.8]))
    assert error[0, 1] > 3 * error[0, 0]


def test_landmarks_of_known_curves():
    rng = np.random.default_rng(0)
    time = rng.random(20_000)
    values = np.c_[2 * switch(time), -switch(time), bump(time), 0 * time, 0 * time, 0 * time]
    values[:, :4] += rng.normal(0, 0.1, (len(time), 4))
    values[:, 5] = 7.3
    curves = fit_curves(bin_cells(time, values), GRID)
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
    plain = fit_splines(bin_cells(time, values)).predict(GRID)
    mean, error = fit_splines(bin_cells(24 * time, scale * values + shift, np.full(500, weight))).predict(
        24 * GRID
    )
    np.testing.assert_allclose([(mean - shift) / scale, error / scale], plain, atol=1e-4)


def test_a_steep_rise_before_a_gap_does_not_throw_the_curve():
    rng = np.random.default_rng(0)
    time = np.r_[rng.uniform(0, 0.3, 500), rng.uniform(0.3, 0.33, 10_000), rng.uniform(0.7, 1, 50)]
    values = np.where(time < 0.5, np.clip((time - 0.3) / 0.03, 0, 1) ** 3, 0) + rng.normal(0, 0.05, len(time))
    curves = fit_curves(bin_cells(time, values[:, None]), GRID)
    assert values.min() - 0.1 < np.nanmin(curves.mean) < np.nanmax(curves.mean) < values.max() + 0.1
    gap = (GRID > 0.34) & (GRID < 0.69)
    assert np.isnan(curves.error[0, gap]).all()
    np.testing.assert_allclose(np.diff(curves.mean[0, gap], 2), 0, atol=1e-12)


@pytest.mark.parametrize("means", [[0, 1], [0, 1, 0.2]])
def test_a_few_distinct_times_give_their_means(means):
    rng = np.random.default_rng(0)
    time = np.repeat(np.linspace(0, 1, len(means)), 500)
    values = np.repeat(means, 500) + rng.normal(0, 0.1, len(time))
    curves = fit_curves(bin_cells(time, values[:, None]), GRID)
    np.testing.assert_allclose(np.interp(np.unique(time), GRID, curves.mean[0]), means, atol=0.03)


def test_cells_squeezed_into_slivers_still_give_pygams_curve():
    rng = np.random.default_rng(0)
    time = np.r_[rng.normal(0.3, 1e-3, 3_000), rng.random(100)]
    values = np.clip((time - 0.3) / 1e-3, -1, 1) + rng.normal(0, 0.5, len(time))
    splines = fit_splines(bin_cells(time, values[:, None]), smoothness=0.1)
    expected = LinearGAM(s(0, lam=0.1)).fit(time, values).predict(time)
    assert np.abs(splines.predict(time)[0][0] - expected).max() < 1e-3 * np.ptp(expected)


def test_slight_offsets_of_clusters_make_no_ripples_but_stay_in_the_band():
    rng = np.random.default_rng(0)
    time = rng.random(50_000)
    truth = lambda t: 0.5 * t + 0.08 * np.sin(8 * np.pi * t)  # noqa: E731
    values = truth(time) + rng.normal(0, 0.3, len(time))
    (mean,), (error,) = fit_splines(bin_cells(time, values[:, None])).predict(GRID)
    assert (np.maximum.accumulate(mean) - mean).max() < 0.02
    assert np.mean(np.abs(mean - truth(GRID)) < BAND_Z * error) > 0.9


@pytest.mark.parametrize("noise", [0.1, 3])
def test_a_real_oscillation_is_kept_however_noisy(noise):
    rng = np.random.default_rng(0)
    time = rng.random(50_000)
    values = np.sin(6 * np.pi * time) + rng.normal(0, noise, len(time))
    (mean,), _ = fit_splines(bin_cells(time, values[:, None])).predict(GRID)
    assert np.abs(mean - np.sin(6 * np.pi * GRID)).mean() < 0.1
