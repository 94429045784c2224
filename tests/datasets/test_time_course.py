import numpy as np
import pytest
import scipy.linalg

import timeflow as tf


def test_the_truth_describes_the_values():
    course = tf.datasets.simulated_time_course(5_000, 6, sigma_tau=2, n_flat=2)
    offset = course.obs["true_time"] - course.obs["hour"]
    assert offset.std() == pytest.approx(2, rel=0.05)
    assert offset.abs().max() <= 6
    steps = np.diff(course.X[np.argsort(course.obs["true_time"])], axis=0)
    np.testing.assert_allclose(steps.var(axis=0) / 2, course.var["true_omega"], rtol=0.1)
    np.testing.assert_allclose(course.X[:, -2:].var(axis=0), course.var["true_omega"][-2:], rtol=0.1)


def test_a_seed_fixes_the_cells():
    one, two, other = (tf.datasets.simulated_time_course(20, rng=seed).X for seed in (1, 1, 2))
    assert (one == two).all()
    assert (one != other).all()


@pytest.mark.parametrize("options", [{"hours": [1]}, {"n_cells": 2}, {"n_flat": 99}, {"period": 0}])
def test_impossible_courses_are_refused(options):
    with pytest.raises(ValueError, match=r"Ask for|positive"):
        tf.datasets.simulated_time_course(**options)


@pytest.mark.parametrize("period", [None, 24])
def test_the_cells_do_not_depend_on_the_eigensolver(monkeypatch, period):
    expected = tf.datasets.simulated_time_course(50, period=period).X

    def another_solver(matrix):
        values, vectors = scipy.linalg.eigh(matrix, driver="evr")
        return values, vectors * np.random.default_rng(0).choice([-1, 1], len(values))

    monkeypatch.setattr(np.linalg, "eigh", another_solver)
    np.testing.assert_allclose(tf.datasets.simulated_time_course(50, period=period).X, expected, atol=1e-4)
