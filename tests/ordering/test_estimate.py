import numpy as np
import pytest
from scipy import stats

from timeflow.ordering.density.estimate import fit_density

MODELS = ["realnvp", "maf", "nsf"]


def fit(values, model="realnvp", steps=150):
    return fit_density(values.astype(np.float32), model, steps, np.random.default_rng(0))


@pytest.mark.parametrize("model", MODELS)
def test_flows_recover_a_curved_two_peaked_density(model):
    rng = np.random.default_rng(0)
    x = rng.normal(size=6_000) + rng.choice([-2, 2], 6_000)
    y = 0.2 * x**2 + 0.5 * rng.normal(size=6_000)
    truth = np.log((stats.norm.pdf(x, -2) + stats.norm.pdf(x, 2)) / 2) + stats.norm.logpdf(y, 0.2 * x**2, 0.5)
    cells = np.column_stack([x, y])
    estimate = fit(cells[:5_000], model, 200)[0].log_density(cells[5_000:])
    assert abs(np.mean(truth[5_000:] - estimate)) < 0.05
    assert np.corrcoef(truth[5_000:], estimate)[0, 1] > 0.95


def test_many_features_get_the_density_of_their_leading_axes_and_round_noise():
    rng = np.random.default_rng(0)
    spreads = np.r_[[10] * 5, [1] * 145]
    plain = rng.normal(size=(6_000, 150)) * spreads
    truth = stats.norm.logpdf(plain, scale=spreads).sum(axis=1)[5_000:]
    cells = plain @ stats.ortho_group.rvs(150, random_state=rng)
    estimate = fit(cells[:5_000], steps=20)[0].log_density(cells[5_000:])
    assert abs(np.mean(truth - estimate)) < 3
    assert np.corrcoef(truth, estimate)[0, 1] > 0.95


@pytest.mark.parametrize("model", MODELS)
def test_outliers_zeros_and_constants_give_tame_densities(model):
    cells = np.random.default_rng(0).normal(size=(1_000, 4)).clip(0)
    cells[:, 3], cells[0, 0], cells[1, 1] = 7, 1e30, -1e6
    log_density = fit(cells, model, 60)[0].log_density(cells.astype(np.float32))
    assert np.isfinite(log_density).all()
    assert set(np.argsort(log_density)[:2]) == {0, 1}
    assert log_density.mean() > np.median(log_density) - 1


@pytest.mark.parametrize("model", ["realnvp", "paper"])
def test_one_marker_gets_its_two_peaks(model):
    rng = np.random.default_rng(0)
    cells = rng.normal(size=(3_000, 1)) + rng.choice([-2, 2], (3_000, 1))
    truth = np.log((stats.norm.pdf(cells[:, 0], -2) + stats.norm.pdf(cells[:, 0], 2)) / 2)
    assert np.abs(fit(cells, model, 200)[0].log_density(cells) - truth).mean() < 0.1


def test_a_pile_of_zeros_gets_no_spike():
    cells = np.random.default_rng(0).normal(size=(4_000, 2)).clip(0)
    at_zero, beside = fit(cells, steps=300)[0].log_density(np.array([[0, 0.5], [0.02, 0.5]], np.float32))
    assert abs(at_zero - beside) < 0.3


def test_training_stops_once_it_only_memorises():
    curve = fit(np.random.default_rng(0).normal(size=(100, 10)), steps=2_000)[1]
    assert curve.step[-1] < 1_000
    assert curve.held_out[-1] < curve.held_out.max()
