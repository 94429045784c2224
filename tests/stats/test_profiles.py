import numpy as np
import pytest

from timeflow.stats.cohorts import profiles
from timeflow.trajectory.summary import summarise

N_SAMPLES = 400
IS_CASE = np.arange(N_SAMPLES) < N_SAMPLES // 2


@pytest.fixture(scope="module")
def summary():
    """Samples of 50 cells, and then of 2,000, from one population with rare bright cells."""
    rng = np.random.default_rng(0)
    samples = np.repeat(np.arange(N_SAMPLES), np.where(IS_CASE, 50, 2_000))
    time, weight = rng.beta(3, 1, len(samples)), rng.random(len(samples))
    values = (time + (rng.random(len(time)) < 0.05))[:, None]
    return summarise(time, samples, {"B": weight}, values, ["CD19"], [0, 1], N_SAMPLES)


@pytest.mark.parametrize("measure", [profiles.abundance, profiles.shares, profiles.expression])
def test_small_and_large_samples_have_the_same_mean_and_the_stated_noise(summary, measure):
    found = measure(summary, IS_CASE)
    values, noise = found.values[:, found.supported], found.noise[:, found.supported]
    gap = values[IS_CASE].mean(axis=0) - values[~IS_CASE].mean(axis=0)
    assert np.abs(gap / np.sqrt(noise.sum(axis=0) / IS_CASE.sum() ** 2)).max() < 4
    assert np.median(values[~IS_CASE].var(axis=0) / noise[-1]) < 1.15
    assert (found.own_noise >= found.noise).all()


def test_the_noise_of_large_samples_is_not_overstated(summary):
    for found in (profiles.abundance(summary, IS_CASE), profiles.expression(summary, IS_CASE)):
        assert np.median(found.values[~IS_CASE].var(axis=0) / found.noise[-1]) == pytest.approx(1, abs=0.15)
