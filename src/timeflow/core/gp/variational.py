"""Variational Bayes: independent posteriors for each cell and each profile, and the best ψ and ω."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from timeflow.core.gp.grid import centres
from timeflow.core.gp.likelihood import Block, Likelihood, cumulate, quantiles, summarise, times_at
from timeflow.core.gp.model import Model, State
from timeflow.core.gp.regression import Regression

Tick = Callable[[], object]

_ANNEALING_STEPS = 15
_PATIENCE = 3
_MOST_MOMENTUM = 0.95


def anneal(model: Model) -> State:
    """Start from the prior and turn the likelihood up, so that the trend between captures sets the course."""
    n_genes = len(model.genes.squares)
    flat = model.basis.new_zeros(1, len(model.basis), n_genes)
    state = State(flat, flat, model.genes.prior_mean.expand(1, 2, n_genes))
    for inverse_temperature in np.geomspace(0.5 / n_genes, 1, _ANNEALING_STEPS):
        state, _ = _step(model, state, model.cells.blocks(1), inverse_temperature)
    return state


def improve(
    model: Model, state: State, max_steps: int, tolerance: float, tick: Tick = lambda: None
) -> tuple[State, Tensor]:
    """Raise the evidence bound of each fit, until a step gains less than `tolerance` for each cell.

    Plain alternation creeps along shifts and stretches of the axis, in which cells and profiles must
    move together. Nesterov's momentum, dropped whenever the bound falls, takes the square root of the
    steps. Also returns the bounds, steps × batch.
    """
    blocks = model.cells.blocks(len(state.profiles))
    previous, run = state.profiles, state.profiles.new_zeros(len(state.profiles), 1, 1)
    bounds: list[Tensor] = []
    for _ in range(max_steps):
        momentum = (run / (run + 3)).clamp(max=_MOST_MOMENTUM)
        ahead, previous = state.profiles + momentum * (state.profiles - previous), state.profiles
        state, bound = _step(model, state._replace(profiles=ahead), blocks)
        bounds.append(bound)
        tick()
        if len(bounds) > 1:
            run = (run + 1) * (bounds[-1] > bounds[-2])[:, None, None]
        if len(bounds) > _PATIENCE:
            change = torch.stack(bounds[-_PATIENCE - 1 :]).diff(dim=0).abs().mean(dim=0)
            if change.max() < tolerance * model.genes.n_cells:
                break
    return state, torch.stack(bounds)


def _step(
    model: Model, state: State, blocks: list[Block], inverse_temperature: float = 1.0
) -> tuple[State, Tensor]:
    """Update the cells, then ψ and ω, then the profiles. Also give the bound after the first of these."""
    likelihood = Likelihood.of(state.profiles, state.log_variances, state.uncertainty, inverse_temperature)
    counts, sums, divergence = model.cells.expect(likelihood, blocks)
    regression = Regression.of_bins(model.genes, model.basis, counts, sums)
    score = regression.score(state.log_variances)
    log_variances = state.log_variances + score.step
    bound = score.log_posterior.sum(dim=1) - divergence
    return State(*regression.profiles(model.basis, log_variances), log_variances), bound


def mean_times(model: Model, state: State) -> Tensor:
    """Give the posterior mean of each pseudotime, batch × cells."""
    middles = centres(model.cells.edges).float()
    likelihood = Likelihood.of(state.profiles, state.log_variances, state.uncertainty)
    tables = model.cells.tables(likelihood, model.cells.blocks(len(state.profiles)))
    return torch.cat(
        [weights @ middles[block.bins] / weights.sum(dim=2) for block, weights, _ in tables], dim=1
    )


def pseudotimes(
    model: Model, state: State, n_draws: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Give :func:`summarise`'s table and independent draws, cells × draws, from a batch of one fit."""
    cells = model.cells
    summary = cells.edges.new_empty(len(cells.values), 4)
    draws = cells.values.new_empty(len(cells.values), n_draws)
    likelihood = Likelihood.of(state.profiles, state.log_variances, state.uncertainty)
    for block, (weights,), _ in cells.tables(likelihood, cells.blocks(1)):
        cdf, edges = cumulate(weights), cells.edges[block.bins.start : block.bins.stop + 1]
        summary[block.rows] = summarise(weights, cdf, edges)
        levels = torch.empty_like(draws[block.rows]).uniform_(1e-7, 1, generator=generator)
        draws[block.rows] = times_at(edges, *quantiles(cdf, levels))
    return summary, draws
