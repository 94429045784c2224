import numpy as np
import pytest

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
