import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from timeflow.trajectory.principal_curve import PrincipalCurve


def arc(time):
    return np.column_stack([np.cos(2 * time), np.sin(2 * time), time])


@settings(max_examples=5)
@given(st.integers(0, 999))
def test_positions_equal_the_posterior_on_a_fine_grid(seed):
    rng = np.random.default_rng(seed)
    time = rng.random(2_000)
    values = arc(time) + rng.normal(0, [0.03, 0.06, 0.1], (2_000, 3))
    curve = PrincipalCurve.fit(values, time, np.ones(2_000))
    np.testing.assert_allclose(curve.mean[30:-30], arc(curve.times[30:-30]), atol=0.03)

    prior = time + rng.normal(0, 0.02, 2_000)
    offsets = values[:, None] - curve.mean
    energy = np.einsum("cgi,ij,cgj->cg", offsets, curve.precision, offsets)
    posterior = np.exp(-(energy + ((curve.times - prior[:, None]) / 0.05) ** 2) / 2)
    posterior /= posterior.sum(axis=1, keepdims=True)
    mean = posterior @ curve.times
    placed, variance = curve.place(values, prior, 0.05)
    assert np.abs(placed - mean).mean() < 0.002
    np.testing.assert_allclose(variance.mean(), (posterior @ curve.times**2 - mean**2).mean(), rtol=0.1)


def test_cells_past_the_ends_are_not_folded_back():
    time = np.linspace(0, 1, 500)
    values = np.outer(time, [1, 2]) + np.random.default_rng(0).normal(0, 0.01, (500, 2))
    placed, _ = PrincipalCurve.fit(values, time, np.ones(500)).place(
        np.outer([-0.1, 1.1], [1, 2]), np.array([0, 1]), 0.2
    )
    np.testing.assert_allclose(placed, [-0.1, 1.1], atol=0.01)
