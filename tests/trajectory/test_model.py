import numpy as np
import pytest
from scipy import stats

from timeflow.trajectory.model import Prior, Trajectory
from timeflow.trajectory.topology import Segment, Topology

FORK = Topology((Segment((0, 1), 0, 0.4), Segment((0,), 0.4, 1, parent=0), Segment((1,), 0.4, 1, parent=0)))


def fork(time, lineage):
    return np.column_stack(
        [np.cos(2 * time), np.sin(2 * time), np.maximum(time - 0.4, 0) * (2 * lineage - 1)]
    )


@pytest.fixture(scope="module")
def cells():
    rng = np.random.default_rng(0)
    time, lineage = rng.random(3_000), rng.choice(2, 3_000)
    values = fork(time, lineage) + rng.normal(0, [0.03, 0.06, 0.1], (3_000, 3))
    return values, time, Trajectory.fit(values, time, np.eye(2)[lineage], FORK)


def middles(trajectory):
    return (trajectory.edges[1:] + trajectory.edges[:-1]) / 2


def test_the_curves_are_the_true_ones_and_survive_a_record(cells):
    trajectory = Trajectory.of_record(cells[2].record())
    times = middles(trajectory)
    inside = (times > 0) & (times < 1)
    for lineage in (0, 1):
        np.testing.assert_allclose(
            trajectory.mean[0, inside, lineage], fork(times[inside], lineage), atol=0.04
        )
    np.testing.assert_array_equal(*trajectory.mean[0, times < 0.4].swapaxes(0, 1))


def test_another_scale_of_time_moves_the_places_alike(cells):
    values, time, trajectory = cells
    hours, sd, fates = (
        trajectory.retimed(lambda t: 48 * t - 5),
        np.full(len(time), 0.05),
        np.ones((len(time), 2)),
    )
    expected = 48 * trajectory.place(values, Prior(time, sd, fates, 5)).time - 5
    np.testing.assert_allclose(
        hours.place(values, Prior(48 * time - 5, 48 * sd, fates, 5)).time, expected, atol=0.01
    )
    assert hours.topology.span() == (-5, 43)


def test_places_equal_the_posterior_of_one_cell_at_a_time(cells):
    values, time, trajectory = cells
    rng, times = np.random.default_rng(1), middles(trajectory)
    fates = rng.random((len(time), 2)) * rng.choice([[1, 1], [1, 0], [0, 1]], len(time))
    prior = Prior(
        time + rng.normal(0, 0.02, len(time)), rng.choice([0.03, 0.1, np.inf], len(time)), fates, 2.5
    )
    places = trajectory.place(values, prior, levels=[0.25])
    for cell in range(0, len(time), 50):
        offsets = values[cell] - trajectory.mean[0]
        misfit = np.einsum("bli,ij,blj->bl", offsets, np.linalg.inv(trajectory.noise[0]), offsets)
        z = (times[:, None] - prior.time[cell]) / prior.sd[cell]
        posterior = np.exp(-(misfit + z**2) / 2) * (np.abs(z) <= 2.5) * fates[cell]
        posterior /= posterior.sum()
        of_time = stats.rv_histogram((posterior.sum(axis=1), trajectory.edges), density=False)
        expected = (
            of_time.mean(),
            of_time.std(),
            posterior.sum(axis=0),
            np.sum(posterior * misfit),
            of_time.ppf(0.25),
        )
        for found, value in zip(places, expected, strict=True):
            np.testing.assert_allclose(found[cell], value, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_cells_that_the_prior_ties_at_either_end_are_ordered(noise):
    time = np.linspace(-0.1, 1.1, 600)
    values = np.outer(time, [1, 2]) + np.random.default_rng(0).normal(0, noise, (600, 2))
    prior, everyone = time.clip(0, 1), np.ones((600, 1))
    trajectory = Trajectory.fit(values, prior, everyone, Topology())
    placed = trajectory.place(values, Prior(prior, np.full(600, 0.06), everyone, 3)).time
    for tied in (time <= 0, time >= 1):
        assert stats.spearmanr(placed[tied], time[tied]).statistic > (0.97 if noise else 0.9999)


def test_the_noise_along_a_line_is_not_lost_to_times_that_follow_it():
    rng = np.random.default_rng(0)
    values = np.c_[rng.random(2_000), np.zeros((2_000, 4))] + rng.normal(0, 0.05, (2_000, 5))
    noise = Trajectory.fit(values, values[:, 0], np.ones((2_000, 1)), Topology()).noise[0]
    np.testing.assert_allclose(np.sqrt(np.diag(noise)), 0.05, rtol=0.1)


def test_cells_too_few_for_a_curve_keep_their_prior_times():
    time, everyone = np.linspace(0, 1, 6), np.ones((6, 1))
    trajectory = Trajectory.fit(time[:, None] ** 2, time, everyone, Topology())
    placed = trajectory.place(time[:, None] ** 2, Prior(time, np.full(6, 0.06), everyone, 3))
    np.testing.assert_allclose(placed.time, time, atol=1e-3)


def test_an_island_at_nearly_one_time_does_not_blur_the_other_cells():
    rng = np.random.default_rng(0)
    time = np.r_[rng.random(1_000), rng.normal(1, 1e-6, 30)]
    values = np.c_[time, np.zeros((1_030, 2))] + rng.normal(0, 0.02, (1_030, 3))
    weights = np.eye(2)[np.r_[[0] * 1_000, [1] * 30]]
    values[1_000:, 1] += 3
    trajectory = Trajectory.fit(values, time, weights, Topology.apart(2))
    placed = trajectory.place(values, Prior(time, np.full(1_030, 0.06), weights, 3))
    assert np.median(placed.sd[:1_000]) < 0.03
    np.testing.assert_allclose(placed.time[1_000:], 1, atol=0.05)
