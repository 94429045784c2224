"""DeLorean's model with dense Cholesky factors: slow, and plainly right."""

import numpy as np


def matern(left, right, length_scale):
    r = np.abs(left[..., :, None] - right[..., None, :]) / length_scale
    return (1 + np.sqrt(3) * r) * np.exp(-np.sqrt(3) * r)


def log_marginals(tau, values, psi, omega, length_scale):
    """Give each gene's log marginal likelihood. Leading axes of `tau`, `psi` and `omega` are a batch."""
    n_cells = tau.shape[-1]
    correlation = matern(tau, tau, length_scale)[..., None, :, :]
    factor = np.linalg.cholesky(psi[..., None, None] * correlation + omega[..., None, None] * np.eye(n_cells))
    white = np.linalg.solve(factor, values.T[:, :, None])[..., 0]
    log_determinant = 2 * np.log(np.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)
    return -0.5 * ((white**2).sum(axis=-1) + log_determinant + n_cells * np.log(2 * np.pi))


def profile(tau, values, psi, omega, length_scale, times):
    """Give the posterior mean and variance of one centred gene at `times`."""
    cross = psi * matern(times, tau, length_scale)
    weights = np.linalg.solve(psi * matern(tau, tau, length_scale) + omega * np.eye(len(tau)), cross.T)
    return values @ weights, psi - np.einsum("tc,ct->t", cross, weights)


def metropolis(values, captures, sigma, length_scale, psi_prior, omega_prior, n_chains, n_steps, rng):
    """Draw τ, log ψ and log ω by Metropolis steps on one τ, and then on each gene, at a time."""
    n_cells, n_genes = values.shape
    prior_mean, prior_sd = np.array([psi_prior, omega_prior]).T[:, :, None, None]
    tau = np.tile(captures, (n_chains, 1))
    logs = prior_mean + np.zeros((2, n_chains, n_genes))

    def by_gene(tau, logs):
        prior = -0.5 * (((logs - prior_mean) / prior_sd) ** 2).sum(axis=0)
        return prior + log_marginals(tau, values, *np.exp(logs), length_scale)

    current, draws = by_gene(tau, logs), []
    for _ in range(n_steps):
        for cell in range(n_cells):
            # Proposing from the prior leaves only the likelihood in the ratio.
            offset, rival = rng.standard_normal(n_chains), tau.copy()
            rival[:, cell] = captures[cell] + sigma * offset
            score = by_gene(rival, logs)
            accept = (np.log(rng.random(n_chains)) < (score - current).sum(axis=1)) & (np.abs(offset) < 3)
            tau[accept], current[accept] = rival[accept], score[accept]
        rival = logs + 0.6 * rng.standard_normal(logs.shape)
        score = by_gene(tau, rival)
        accept = np.log(rng.random(score.shape)) < score - current
        logs[:, accept], current[accept] = rival[:, accept], score[accept]
        draws.append(np.hstack([tau, *logs]))
    return np.concatenate(draws[n_steps // 4 :])
