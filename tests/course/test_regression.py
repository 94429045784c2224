import dense_gp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from timeflow.course.axis import MAX_RANK, Kernel
from timeflow.course.model import Genes, Regression
from timeflow.course.priors import VariancePrior

LENGTH_SCALE = 1.5
FLAT = VariancePrior(np.zeros(2), np.full(2, 1e9))


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    times = np.linspace(0, 4, 101)
    cells = rng.choice(len(times), 30, replace=False)
    values = np.sin(np.outer(times[cells], [1, 2, 3])) + 0.3 * rng.standard_normal((30, 3))
    basis = torch.tensor(Kernel(LENGTH_SCALE).basis(times, 0, MAX_RANK))
    design, y = basis[None, cells], torch.tensor(values)
    regression = Regression(Genes.of(30, y.square().sum(dim=0), FLAT), design.mT @ design, design.mT @ y)
    variances = np.array([[0.5, 1.0, 3.0], [0.2, 0.1, 0.3]])
    return regression, basis, times, times[cells], values, variances


def test_marginal_likelihood_matches_a_dense_gp(problem):
    regression, _, _, tau, values, variances = problem
    ours = regression.score(torch.tensor(variances).log()[None]).log_posterior[0]
    np.testing.assert_allclose(ours, dense_gp.log_marginals(tau, values, *variances, LENGTH_SCALE), atol=2e-3)


def test_profiles_match_a_dense_gp(problem):
    regression, basis, times, tau, values, variances = problem
    mean, variance = regression.profiles(basis, torch.tensor(variances).log()[None])
    for gene in range(3):
        expected = dense_gp.profile(tau, values[:, gene], *variances[:, gene], LENGTH_SCALE, times)
        np.testing.assert_allclose([mean[0, :, gene], variance[0, :, gene]], expected, atol=1e-4)


def test_newton_steps_follow_the_gradient(problem):
    regression, *_, variances = problem
    log_variances = torch.tensor(variances).log()[None].requires_grad_()
    score = regression.score(log_variances)
    score.log_posterior.sum().backward()
    torch.testing.assert_close(score.step, (log_variances.grad / score.curvature).clamp(-1.5, 1.5))


@given(st.floats(0.3, 10), st.none() | st.floats(1, 5))
def test_the_basis_reproduces_the_kernel(length_scale, period):
    kernel = Kernel(length_scale, period)
    times = np.linspace(-0.5, 4, 50)
    basis = kernel.basis(times, 1e-7)
    np.testing.assert_allclose(basis @ basis.T, kernel(times, times), atol=2e-3)


def test_the_periodic_kernel_repeats_and_is_positive_definite():
    kernel, times = Kernel(5, period=3), np.linspace(0, 7, 80)
    np.testing.assert_allclose(kernel(times, times + 3), kernel(times, times), atol=1e-12)
    assert kernel(np.zeros(1), np.array([1.5])) == pytest.approx(
        dense_gp.matern(np.zeros(1), np.array([1.5]), 5)
    )
    assert np.linalg.eigvalsh(kernel(times, times)).min() > -1e-10
