import dense_gp
import numpy as np
import pytest
import torch
from scipy import sparse, stats

import timeflow as tf
from timeflow.core.gp import mcmc, variational
from timeflow.core.gp.grid import first_edges
from timeflow.core.gp.kernel import Kernel
from timeflow.core.gp.likelihood import Likelihood
from timeflow.core.gp.model import Model, State
from timeflow.core.gp.moments import CaptureMoments
from timeflow.core.gp.priors import Priors, TimePrior, VariancePrior, rough_log_variances
from timeflow.core.gp.search import untangle


def model_of(course):
    captures, codes = np.unique(course.obs["hour"], return_inverse=True)
    kernel, prior = Kernel(12.0), TimePrior(captures, np.full(len(captures), 6.0), 3)
    moments = CaptureMoments.of(course.X, codes)
    priors = Priors(kernel, prior, VariancePrior.of(rough_log_variances(moments, captures, kernel)))
    values = torch.tensor(course.X - moments.mean).float()
    return Model.of(values, torch.tensor(codes), priors, first_edges(prior, kernel))


def test_the_posterior_matches_an_independent_sampler_of_the_dense_model():
    course = tf.datasets.simulated_time_course(6, 3, hours=[0, 1, 2], length_scale=1.5, noise=0.3, rng=1)
    tf.tl.delorean(course, "hour", sigma_tau=0.5, length_scale=1.5, n_chains=32, n_sweeps=2_000)
    fit = course.uns["delorean"]
    priors = fit["params"]["log_psi_prior"], fit["params"]["log_omega_prior"]
    values, captures = course.X - course.X.mean(axis=0), course.obs["hour"].to_numpy()
    dense = dense_gp.metropolis(values, captures, 0.5, 1.5, *priors, 100, 1_500, np.random.default_rng(0))
    tau, logs = dense[:, :6], dense[:, 6:]
    assert np.abs(tau.mean(axis=0) - captures).max() > 0.15, "the data should move the posterior"

    ours = course.obs[[f"delorean_pseudotime{part}" for part in ("", "_sd", "_lower", "_upper")]].to_numpy().T
    np.testing.assert_allclose(ours[:2], [tau.mean(axis=0), tau.std(axis=0)], atol=0.03)
    np.testing.assert_allclose(ours[2:], np.quantile(tau, [0.05, 0.95], axis=0), atol=0.06)
    np.testing.assert_allclose(np.corrcoef(course.obsm["delorean_draws"]), np.corrcoef(tau.T), atol=0.12)
    our_logs = np.log([fit["chains"]["psi"], fit["chains"]["omega"]]).reshape(6, -1)
    np.testing.assert_allclose(our_logs.mean(axis=1), logs.mean(axis=0), atol=0.1)


def test_expected_counts_match_a_table_of_normal_densities():
    model = model_of(tf.datasets.simulated_time_course(200, 5))
    state = variational.anneal(model)
    values, profiles = model.cells.values.numpy(), state.profiles[0].numpy()
    table = stats.norm.pdf(values[:, None], profiles, state.log_variances[0, 1].exp().sqrt()).prod(axis=2)
    prior = model.priors.times.masses(model.edges)[model.cells.captures]
    posterior = table * prior / (table * prior).sum(axis=1, keepdims=True)
    likelihood = Likelihood.of(state.profiles, state.log_variances)
    for blocks in (model.cells.blocks(1), model.cells.blocks(10_000)):
        counts, sums, divergence = model.cells.expect(likelihood, blocks)
        np.testing.assert_allclose(counts[0], posterior.sum(axis=0), atol=1e-3)
        np.testing.assert_allclose(sums[0], posterior.T @ values, atol=1e-3)
        assert float(divergence) == pytest.approx(stats.entropy(posterior, prior, axis=1).sum(), abs=0.01)


@pytest.fixture(scope="module")
def backwards():
    course = tf.datasets.simulated_time_course(150, 60, hours=[0, 12, 24], length_scale=12, noise=0.5)
    model = model_of(course)
    state, _ = variational.improve(model, variational.anneal(model), 50, 1e-4)
    mirror = np.where(np.abs(model.times - 12) < 7, 24 - model.times, model.times)
    tangled, _ = variational.improve(model, state.at(model.times, mirror), 50, 1e-4)
    return course, model, state, tangled


def test_a_chain_stranded_in_a_poor_mode_starts_again(backwards, monkeypatch):
    monkeypatch.setattr(mcmc, "_WARM_UP", np.ones(20))
    monkeypatch.setattr(mcmc, "_CHECKS", (200,))
    course, model, state, _ = backwards
    mirror = np.where(model.times > 12, 36 - model.times, model.times)
    tangled, _ = variational.improve(model, state.at(model.times, mirror), 50, 1e-4)
    start = State(*map(torch.cat, zip(state, state, state, tangled, strict=True)))
    summary, chains = mcmc.sample(model, start, 4, None, torch.Generator().manual_seed(0), lambda: None)
    assert chains.n_restarts >= 1
    assert np.ptp(chains.log_posterior.mean(axis=1)) < 15
    assert np.std(summary[:, 0] - course.obs["true_time"]) < 2


def test_a_stretch_that_runs_backwards_is_turned_round(backwards):
    course, model, _, tangled = backwards
    before, after = (
        np.std(variational.mean_times(model, fit)[0].numpy() - course.obs["true_time"])
        for fit in (tangled, untangle(model, tangled))
    )
    assert after < 2 < 3 < before


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix])
def test_moments_match_numpy_and_rank_genes_as_anova_does(layout):
    rng = np.random.default_rng(0)
    values, codes = rng.poisson(1, (90, 12)).astype(np.float32), rng.integers(3, size=90)
    moments, groups = CaptureMoments.of(layout(values), codes), [values[codes == i] for i in range(3)]
    np.testing.assert_allclose(moments.variances, [group.var(axis=0) for group in groups], rtol=1e-5)
    np.testing.assert_allclose(moments.variance, values.var(axis=0), rtol=1e-5)
    assert set(moments.most_temporal(4)) == set(np.argsort(-stats.f_oneway(*groups).statistic)[:4])
