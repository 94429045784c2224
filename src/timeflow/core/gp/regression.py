"""Profiles, given the cells' pseudotimes: Bayesian regression of all genes on one basis.

A gene's centred values are ``y = Φ w + noise``, with weights ``w ~ N(0, ψ I)`` and noise of variance ω.
In the eigenvectors of ``ΦᵀΦ`` the weights are independent for any ψ and ω, so one small
eigendecomposition serves every gene. The first axis of each tensor is a batch of chains, starts or
draws. `log_variances` is batch × 2 × genes: log ψ, then log ω.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from timeflow.core.gp.priors import VariancePrior

_LONGEST_STEP, _SETTLED, _MOST_STEPS = 1.5, 0.01, 40
_LEAST_NOISE = 1e-5  # As a share of a gene's variance. Below it, single precision cannot place cells.


@dataclass(frozen=True)
class Genes:
    """What the regression needs to know of the genes, wherever the cells are."""

    n_cells: int
    squares: Tensor
    prior_mean: Tensor
    prior_precision: Tensor

    @classmethod
    def of(cls, n_cells: int, squares: Tensor, prior: VariancePrior) -> Self:
        """Take each gene's sum of squared centred values."""
        mean, precision = squares.new_tensor(prior.mean), squares.new_tensor(prior.sd**-2)
        return cls(n_cells, squares * (1 + _LEAST_NOISE), mean[:, None], precision[:, None])


class Score(NamedTuple):
    """Each gene's log posterior, and a Newton step for its `log_variances` with the curvature behind it."""

    log_posterior: Tensor
    step: Tensor
    curvature: Tensor


class Regression:
    """The regression for ``gram = ΦᵀΦ`` and ``products = Φᵀy``, or for their expectations."""

    def __init__(self, genes: Genes, gram: Tensor, products: Tensor) -> None:
        self.genes = genes
        eigenvalues, self.rotation = torch.linalg.eigh(gram)
        self._eigenvalues = eigenvalues.clamp(min=0)[:, :, None]
        self._products = self.rotation.mT @ products

    @classmethod
    def of_nodes(cls, genes: Genes, basis: Tensor, counts: Tensor, sums: Tensor) -> Self:
        """Regress on the number of cells at each node, and their summed values, batch × nodes × genes."""
        return cls(genes, basis.mT @ (counts[:, :, None] * basis), basis.mT @ sums)

    def most_probable(self) -> Tensor:
        """Find log ψ and log ω by Newton's method."""
        log_variances = (self.genes.squares / self.genes.n_cells).log().expand(len(self.rotation), 2, -1)
        for _ in range(_MOST_STEPS):
            step = self.score(log_variances).step
            log_variances = log_variances + step
            if step.abs().max() < _SETTLED:
                break
        return log_variances

    def weights(self, log_variances: Tensor) -> tuple[Tensor, Tensor]:
        """Give the posterior mean and variance of the weights of ``basis @ rotation``."""
        psi, omega = log_variances.exp().split(1, dim=1)
        precision = self._eigenvalues + omega / psi
        return self._products / precision, omega / precision

    def profiles(self, basis: Tensor, log_variances: Tensor) -> tuple[Tensor, Tensor]:
        """Give the posterior mean and variance of the centred profiles, batch × times × genes."""
        mean, variance = self.weights(log_variances)
        rotated = basis @ self.rotation
        return rotated @ mean, rotated.square() @ variance

    def score(self, log_variances: Tensor) -> Score:
        """Score ψ and ω with the profiles integrated out. The prior's constant is left out."""
        n_cells = self.genes.n_cells
        psi, omega = log_variances.exp().split(1, dim=1)
        mean, variance = self.weights(log_variances)
        unlearnt = variance / psi
        learnt = 1 - unlearnt
        sizes = mean.square() / psi
        misfit = (self.genes.squares - (mean * self._products).sum(dim=1)) / omega[:, 0]
        log_determinant = n_cells * log_variances[:, 1] - unlearnt.log().sum(dim=1)
        log_likelihood = -0.5 * (misfit + log_determinant + n_cells * math.log(2 * math.pi))

        size, freedom = sizes.sum(dim=1), learnt.sum(dim=1)
        residual, left = misfit - size, n_cells - freedom
        gradient = torch.stack([size - freedom, residual - left], dim=1) / 2
        # Close to the observed information, but never negative.
        information = (
            torch.stack([(learnt * (sizes + unlearnt)).sum(dim=1), (residual + left) / 2], dim=1) / 2
        )
        offset = log_variances - self.genes.prior_mean
        pull = offset * self.genes.prior_precision
        curvature = information + self.genes.prior_precision
        step = ((gradient - pull) / curvature).clamp(-_LONGEST_STEP, _LONGEST_STEP)
        return Score(log_likelihood - (offset * pull).sum(dim=1) / 2, step, curvature)
