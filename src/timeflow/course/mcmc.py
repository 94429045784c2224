"""A Gibbs sampler with overrelaxation and collapsed slides, whose chains run until they agree.

Precise data pin each cell to the profiles and the profiles to the cells. So plain Gibbs sampling takes a slow
random walk along shifts and stretches of the axis, in which the two must move together. Here each update
keeps its conditional distribution, but lands on the far side of it from the current value, so that the walk
keeps its direction. On the scale of a standard normal, ``z′ = α z + √(1 − α²) ε`` with α < 0 (Adler 1981).
A Metropolis move also slides all cells at once, with the profiles integrated out.

A pseudotime's conditional is evaluated at the middle of each bin and taken as flat within it (the
griddy Gibbs sampler of Ritter and Tanner 1992). The regression then uses the pseudotime itself.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from timeflow.course.convergence import GOOD_RHAT, diagnose
from timeflow.course.model import (
    Model,
    NewtonStep,
    Regression,
    State,
    bin_levels,
    cumulate,
    quantiles,
    times_at,
)
from timeflow.course.variational import Tick
from timeflow.numerics.arrays import EPSILON, Floats

_N_SHAPES = 6
_SLIDE_STEP = 2.0  # In standard deviations of the prior along the move.
_OVERRELAXATION = -0.8
_SWEEPS_PER_SLIDE = 3
_NEWTON_SHARE = 0.7

# Halving the likelihood sends the chains apart, and over low barriers.
_WARM_UP = 1 / np.linspace(0.5, 1.25, 150).clip(max=1)
_FEWEST_SWEEPS, _MOST_SWEEPS = 500, 8_000
_CHECKS = range(_FEWEST_SWEEPS, _MOST_SWEEPS + 1, _FEWEST_SWEEPS)


class Slides:
    """Random moves, half of them shifts and half smooth warps of the axis at the `reference` times."""

    def __init__(self, model: Model, reference: Tensor, generator: torch.Generator) -> None:
        self._generator = generator
        self._sigma = reference.new_tensor(model.priors.times.sigma)[model.cells.groups]
        leading = model.basis_at(reference, torch.zeros_like(model.cells.groups))[:, :, -_N_SHAPES:]
        self._shapes = torch.linalg.qr(leading / self._sigma[:, None]).Q * self._sigma[:, None]
        self._count = 0

    def propose(self) -> Tensor:
        """Draw a change for each chain and cell. It is as likely as its opposite, wherever the cells are."""
        n_chains, _, n_shapes = self._shapes.shape
        noise = self._shapes.new_empty(n_chains, n_shapes, 1).normal_(generator=self._generator)
        self._count += 1
        if self._count % 2:
            return _SLIDE_STEP * noise[:, 0] / self._sigma.reciprocal().norm()
        # The likelihood resists warps by an unknown amount, so their sizes vary widely.
        size = torch.empty_like(noise[:, 0]).uniform_(generator=self._generator)
        return _SLIDE_STEP * size * (self._shapes @ noise)[:, :, 0] / n_shapes**0.5


class Draw(NamedTuple):
    """Each chain's pseudotimes, its log ψ and log ω, and their log posterior up to a constant."""

    times: Tensor
    log_variances: Tensor
    log_posterior: Tensor


class Sampler:
    """One chain for each member of `start`."""

    def __init__(self, model: Model, start: State, generator: torch.Generator) -> None:
        self._model, self._cells, self._generator = model, model.cells, generator
        cells, n_chains = model.cells, len(start.profiles)
        self._blocks = cells.blocks(n_chains)
        self._scales = cells.design[:, -1:].double().sqrt()
        self._values, self._basis = cells.design[:, :-1] / self._scales, model.basis.float()
        widths = cells.edges.diff().repeat_interleave(cells.n_lineages)
        self._log_density = cells.log_prior * math.log(2) - widths.log()
        self._profiles, self._log_variances = start.profiles, start.log_variances
        self._nodes = cells.groups.new_empty(n_chains, len(cells.design), dtype=torch.long)
        self._fractions = cells.design.new_empty(self._nodes.shape)
        self._weights: Tensor | None = None
        self._slides: Slides | None = None
        self._n_sweeps = 0
        self.forget()

    def forget(self) -> None:
        """Leave the sweeps so far out of :meth:`summary`."""
        self._cdfs = [self._basis.new_zeros(()) for _ in self._blocks]

    def sweep(self, temperature: float = 1.0) -> Draw:
        """Update the pseudotimes, then ψ and ω with the profiles integrated out, then the profiles.

        A `temperature` above 1 flattens the cells' likelihood, for warming up.
        """
        self._move_cells(temperature)
        times = times_at(self._cells.edges, self._nodes // self._cells.n_lineages, self._fractions)
        regression = self._regress(times)
        # Standardised, the weights are independent of all else, so they can be held while the rest moves.
        mean, variance = regression.weights(self._log_variances)
        if self._weights is None:
            standard = self._normal(mean).double()
        else:
            standard = self._relax((regression.rotation.mT @ self._weights - mean) * variance.rsqrt())
        log_posterior = self._move_variances(regression) + self._log_prior(self._nodes)
        self._n_sweeps += 1
        if temperature == 1 and self._n_sweeps % _SWEEPS_PER_SLIDE == 0:
            standard = regression.rotation @ standard
            times, log_posterior = self._slide(times, log_posterior)
            regression = self._regress(times)
            standard = regression.rotation.mT @ standard
        mean, variance = regression.weights(self._log_variances)
        self._weights = regression.rotation @ (mean + variance.sqrt() * standard)
        self._profiles = self._basis @ self._weights.float()
        return Draw(times.float(), self._log_variances.float(), log_posterior)

    def summary(self) -> tuple[Tensor, Tensor]:
        """Give the summary and the fates of the mean conditionals, which are less noisy than draws."""
        parts = [
            self._cells.marginals(block, cdf.diff(prepend=torch.zeros_like(cdf[:, :1])).clamp(min=0))
            for block, cdf in zip(self._blocks, self._cdfs, strict=True)
        ]
        summaries, fates, _ = zip(*parts, strict=True)
        return torch.cat(summaries), torch.cat(fates)

    def _move_cells(self, temperature: float) -> None:
        """Overrelax each cell's place on the scale on which its conditional is a standard normal."""
        state = State(
            self._profiles, self._profiles.new_zeros(()), self._log_variances + math.log(temperature)
        )
        for index, (block, weights, _) in enumerate(self._cells.tables(state, self._blocks)):
            cdf, first = cumulate(weights), block.nodes.start
            self._cdfs[index] = self._cdfs[index] + cdf.sum(dim=0)
            nodes, fractions = self._nodes[:, block.rows, None], self._fractions[:, block.rows, None]
            if self._weights is None:
                standard = self._normal(fractions)
            else:
                levels = torch.lerp(*bin_levels(cdf, nodes - first), fractions)
                standard = self._relax(torch.special.ndtri(levels.clamp(EPSILON, 1 - EPSILON)))
            found, fractions[:] = quantiles(cdf, torch.special.ndtr(standard).clamp(EPSILON, 1 - EPSILON))
            nodes[:] = found + first

    def _regress(self, times: Tensor) -> Regression:
        design = self._model.basis_at(times, self._nodes % self._cells.n_lineages).mul_(self._scales)
        return Regression(self._model.genes, design.mT @ design, design.mT @ self._values)

    def _log_prior(self, nodes: Tensor) -> Tensor:
        return self._log_density[self._cells.groups, nodes].sum(dim=1)

    def _slide(self, times: Tensor, log_posterior: Tensor) -> tuple[Tensor, Tensor]:
        edges, n_lineages = self._cells.edges, self._cells.n_lineages
        self._slides = self._slides or Slides(self._model, times, self._generator)
        moved = times + self._slides.propose()
        bins = torch.bucketize(moved, edges[1:-1])
        nodes = bins * n_lineages + self._nodes % n_lineages
        proposed = self._regress(moved).score(self._log_variances).log_posterior.sum(dim=1) + self._log_prior(
            nodes
        )
        inside = (moved == moved.clamp(edges[0], edges[-1])).all(dim=1)
        accepted = self._accept(proposed - log_posterior) & inside
        fractions = ((moved - edges[bins]) / edges.diff()[bins]).float()
        self._nodes = torch.where(accepted[:, None], nodes, self._nodes)
        self._fractions = torch.where(accepted[:, None], fractions, self._fractions)
        return torch.where(accepted[:, None], moved, times), torch.where(accepted, proposed, log_posterior)

    def _move_variances(self, regression: Regression) -> Tensor:
        """Take a Metropolis-Hastings step for each gene, most of the way along Newton's step."""
        old = self._log_variances
        here = regression.score(old)
        spread = _NEWTON_SHARE * (2 - _NEWTON_SHARE)
        new = old + _NEWTON_SHARE * here.step + (spread / here.curvature).sqrt() * self._normal(old)
        there = regression.score(new)

        def log_proposal(score: NewtonStep, move: Tensor) -> Tensor:
            distance = (move - _NEWTON_SHARE * score.step).square() * score.curvature / spread
            return (score.curvature.log() - distance).sum(dim=1) / 2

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


@dataclass(frozen=True)
class Chains:
    """Draws, with chains × draws as the last two axes, and their diagnostics.

    `times` has a row for each cell, and `log_variances` is 2 × genes. `diagnostics` is R-hat
    and the effective sample size, 2 × cells, and `gene_diagnostics` is the same, 2 × 2 × genes.
    `best` holds the pseudotimes of the most probable sweep.
    """

    times: Floats
    log_variances: Floats
    log_posterior: Floats
    best: Floats
    diagnostics: Floats
    gene_diagnostics: Floats
    n_sweeps: int

    @property
    def max_rhat(self) -> float:
        """The largest R-hat of any pseudotime, ψ or ω."""
        return float(max(self.diagnostics[0].max(), self.gene_diagnostics[0].max()))

    @property
    def min_ess(self) -> float:
        """The smallest effective sample size of any pseudotime, ψ or ω."""
        return float(min(self.diagnostics[1].min(), self.gene_diagnostics[1].min()))

    def thinned(self, stride: int) -> "Chains":
        """Keep one draw in every `stride`."""
        parts = (self.times, self.log_variances, self.log_posterior)
        times, log_variances, log_posterior = (part[..., ::stride] for part in parts)
        return replace(self, times=times, log_variances=log_variances, log_posterior=log_posterior)


def sample(
    model: Model,
    start: State,
    n_chains: int,
    n_sweeps: int | None,
    generator: torch.Generator,
    tick: Tick,
) -> tuple[Floats, Floats, Chains]:
    """Give each cell's summary and fates, and the draws. The chains take turns among the fits in `start`.

    Without `n_sweeps`, run until R-hat is good, or too far from it for the longest run to get there.
    """
    sampler = Sampler(
        model, start.take([chain % len(start.profiles) for chain in range(n_chains)]), generator
    )
    for temperature in _WARM_UP:
        sampler.sweep(temperature)
        tick()
    for chains in _run(sampler, _CHECKS if n_sweeps is None else [n_sweeps], tick):
        # In one mode, R-hat's excess over 1 falls in step with the sweeps.
        at_last = 1 + (chains.max_rhat - 1) * chains.n_sweeps / _CHECKS[-1]
        if chains.max_rhat < GOOD_RHAT or at_last > GOOD_RHAT:
            break
    summary, fates = sampler.summary()
    return summary.cpu().numpy(), fates.cpu().numpy(), chains


def _run(sampler: Sampler, checks: Sequence[int], tick: Tick) -> Iterator[Chains]:
    """Yield the chains so far after each of `checks` sweeps, thinned to a bounded length."""
    sampler.forget()
    kept: dict[int, Draw] = {}
    best = sampler.sweep()
    for done, goal in pairwise([0, *checks]):
        stride = 2 ** (max(1, goal // _FEWEST_SWEEPS).bit_length() - 1)
        kept = {sweep: draw for sweep, draw in kept.items() if sweep % stride == 0}
        for sweep in range(done + 1, goal + 1):
            draw = sampler.sweep()
            if draw.log_posterior.max() > best.log_posterior.max():
                best = draw
            if sweep % stride == 0:
                kept[sweep] = draw
            tick()
        times, log_variances, log_posterior = (
            torch.stack(part, dim=-1).movedim(0, -2).cpu().numpy()
            for part in zip(*kept.values(), strict=True)
        )
        of_genes = np.stack(diagnose(np.concatenate(log_variances))).reshape(2, 2, -1)
        best_times = best.times[best.log_posterior.argmax()].cpu().numpy()
        yield Chains(
            times, log_variances, log_posterior, best_times, np.stack(diagnose(times)), of_genes, goal
        )
