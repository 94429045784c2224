"""A Gibbs sampler with overrelaxation, for several chains at once.

Plain Gibbs sampling takes a slow random walk along shifts and stretches of the axis, in which cells
and profiles must move together. Here each update keeps its conditional distribution, but lands
on the far side of it from the current value (Adler 1981), so the walk keeps its direction.

A pseudotime's conditional is evaluated at the middle of each bin and taken as flat within it (the
griddy Gibbs sampler of Ritter and Tanner 1992). The regression then uses the pseudotime itself.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from timeflow.core.gp.likelihood import Likelihood, bin_levels, cumulate, quantiles, summarise, times_at
from timeflow.core.gp.model import Model, State
from timeflow.core.gp.regression import Regression, Score
from timeflow.core.gp.slides import Slides

_OVERRELAXATION = -0.8
_SWEEPS_PER_SLIDE = 3
_NEWTON_SHARE = 0.7
_RAREST = 1e-7


class Draw(NamedTuple):
    """Each chain's pseudotimes, its log ψ and log ω, and their log posterior up to a constant."""

    times: Tensor
    log_variances: Tensor
    log_posterior: Tensor


class Sampler:
    """One chain for each member of `start`."""

    def __init__(self, model: Model, start: State, generator: torch.Generator) -> None:
        self._model, self._generator = model, generator
        cells, n_chains = model.cells, len(start.profiles)
        self._blocks = cells.blocks(n_chains)
        self._values, self._basis = cells.values.double(), model.basis.float()
        self._log_density = cells.log_prior * math.log(2) - cells.edges.diff().log()
        self._profiles, self._log_variances = start.profiles, start.log_variances
        self._bins = cells.captures.new_empty(n_chains, len(cells.values), 1, dtype=torch.long)
        self._fractions = cells.values.new_empty(self._bins.shape)
        self._weights: Tensor | None = None
        self._slides: Slides | None = None
        self._n_sweeps = 0
        self.forget()

    @property
    def state(self) -> State:
        """Where the chains are, for others to start from."""
        return State(self._profiles, torch.zeros_like(self._profiles), self._log_variances)

    def forget(self) -> None:
        """Leave the sweeps so far out of :meth:`summary`."""
        self._cdfs = [self._basis.new_zeros(()) for _ in self._blocks]

    def sweep(self, inverse_temperature: float = 1.0) -> Draw:
        """Update the pseudotimes, then ψ and ω with the profiles integrated out, then the profiles.

        An `inverse_temperature` below 1 flattens the cells' likelihood, for warming up.
        """
        self._move_cells(inverse_temperature)
        times = times_at(self._model.cells.edges, self._bins, self._fractions)[:, :, 0]
        regression = self._regress(times)
        # Standardised, the weights are independent of all else, so they can be held while the rest moves.
        mean, variance = regression.weights(self._log_variances)
        if self._weights is None:
            standard = self._normal(mean).double()
        else:
            standard = self._relax((regression.rotation.mT @ self._weights - mean) * variance.rsqrt())
        log_posterior = self._move_variances(regression) + self._log_prior(self._bins[:, :, 0])
        self._n_sweeps += 1
        if inverse_temperature == 1 and self._n_sweeps % _SWEEPS_PER_SLIDE == 0:
            standard = regression.rotation @ standard
            times, log_posterior = self._slide(times, log_posterior)
            regression = self._regress(times)
            standard = regression.rotation.mT @ standard
        mean, variance = regression.weights(self._log_variances)
        self._weights = regression.rotation @ (mean + variance.sqrt() * standard)
        self._profiles = self._basis @ self._weights.float()
        return Draw(times.float(), self._log_variances.float(), log_posterior)

    def summary(self) -> Tensor:
        """Give :func:`summarise`'s table for the mean of the cells' conditionals, less noisy than draws."""
        parts = []
        for block, cdf in zip(self._blocks, self._cdfs, strict=True):
            weights = cdf.diff(prepend=torch.zeros_like(cdf[:, :1]))
            edges = self._model.cells.edges[block.bins.start : block.bins.stop + 1]
            parts.append(summarise(weights, cumulate(weights), edges))
        return torch.cat(parts)

    def _move_cells(self, inverse_temperature: float) -> None:
        """Overrelax each pseudotime on the scale on which its conditional is a standard normal."""
        likelihood = Likelihood.of(
            self._profiles,
            self._log_variances.to(self._profiles.dtype),
            inverse_temperature=inverse_temperature,
        )
        for index, (block, weights, _) in enumerate(self._model.cells.tables(likelihood, self._blocks)):
            cdf = cumulate(weights)
            self._cdfs[index] = self._cdfs[index] + cdf.sum(dim=0)
            fractions = self._fractions[:, block.rows]
            if self._weights is None:
                standard = self._normal(fractions)
            else:
                levels = torch.lerp(*bin_levels(cdf, self._bins[:, block.rows] - block.bins.start), fractions)
                standard = self._relax(torch.special.ndtri(levels.clamp(_RAREST, 1 - _RAREST)))
            bins, fractions = quantiles(cdf, torch.special.ndtr(standard).clamp(_RAREST, 1 - _RAREST))
            self._bins[:, block.rows], self._fractions[:, block.rows] = bins + block.bins.start, fractions

    def _regress(self, times: Tensor) -> Regression:
        design = self._model.basis_at(times)
        return Regression(self._model.genes, design.mT @ design, design.mT @ self._values)

    def _log_prior(self, bins: Tensor) -> Tensor:
        return self._log_density[self._model.cells.captures, bins].sum(dim=1)

    def _slide(self, times: Tensor, log_posterior: Tensor) -> tuple[Tensor, Tensor]:
        edges = self._model.cells.edges
        self._slides = self._slides or Slides(self._model, times, self._generator)
        moved = times + self._slides.propose()
        bins = torch.bucketize(moved, edges[1:-1])
        rival = self._regress(moved).score(self._log_variances).log_posterior.sum(dim=1) + self._log_prior(
            bins
        )
        accepted = self._accept(rival - log_posterior) & (moved == moved.clamp(edges[0], edges[-1])).all(
            dim=1
        )
        fractions = ((moved - edges[bins]) / edges.diff()[bins]).float()
        self._bins = torch.where(accepted[:, None, None], bins[:, :, None], self._bins)
        self._fractions = torch.where(accepted[:, None, None], fractions[:, :, None], self._fractions)
        return torch.where(accepted[:, None], moved, times), torch.where(accepted, rival, log_posterior)

    def _move_variances(self, regression: Regression) -> Tensor:
        """Take a Metropolis-Hastings step for each gene, most of the way along Newton's step."""
        old = self._log_variances
        here = regression.score(old)
        spread = _NEWTON_SHARE * (2 - _NEWTON_SHARE)
        new = old + _NEWTON_SHARE * here.step + (spread / here.curvature).sqrt() * self._normal(old)
        there = regression.score(new)

        def log_proposal(score: Score, move: Tensor) -> Tensor:
            surprise = (move - _NEWTON_SHARE * score.step).square() * score.curvature / spread
            return (score.curvature.log() - surprise).sum(dim=1) / 2

        log_ratio = there.log_posterior - here.log_posterior
        log_ratio += log_proposal(there, old - new) - log_proposal(here, new - old)
        accepted = self._accept(log_ratio)
        self._log_variances = torch.where(accepted[:, None], new, old)
        return torch.where(accepted, there.log_posterior, here.log_posterior).sum(dim=1)

    def _accept(self, log_ratio: Tensor) -> Tensor:
        return log_ratio > -torch.empty_like(log_ratio).exponential_(generator=self._generator)

    def _relax(self, standard: Tensor) -> Tensor:
        return _OVERRELAXATION * standard + math.sqrt(1 - _OVERRELAXATION**2) * self._normal(standard)

    def _normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, dtype=torch.float32, device=like.device)
