"""Variational Bayes: independent posteriors for each cell and each profile, and the best ψ and ω."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from timeflow.core.arrays import Floats
from timeflow.core.gp.likelihood import Block, Cells, State, cumulate, margins, quantiles, summarise, times_at
from timeflow.core.gp.model import Model
from timeflow.core.gp.regression import Regression

Tick = Callable[[], object]

_ANNEALING_STEPS = 15
_PATIENCE = 3
_MOST_MOMENTUM = 0.95


class Places(NamedTuple):
    """:func:`summarise`'s table, the probabilities of the lineages, and draws of the times, all by cell."""

    summary: Floats
    fates: Floats
    draws: Floats


def anneal(model: Model) -> State:
    """Start from the prior and turn the likelihood up, so that the trend between captures sets the course."""
    n_features, blocks = len(model.genes.squares), model.cells.blocks(1)
    flat = model.basis.new_zeros(1, len(model.basis), n_features)
    state = State(flat, flat, model.genes.prior_mean.expand(1, 2, n_features))
    for temperature in np.geomspace(2 * n_features, 1, _ANNEALING_STEPS):
        state, _ = _step(model, state, blocks, temperature)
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


def _step(model: Model, state: State, blocks: list[Block], temperature: float = 1.0) -> tuple[State, Tensor]:
    """Update the cells, then ψ and ω, then the profiles. Also give the bound after the first of these."""
    noisier = state.log_variances + state.log_variances.new_tensor([[0], [np.log(temperature)]])
    totals, divergence = model.cells.expect(state._replace(log_variances=noisier), blocks)
    regression = Regression.of_nodes(model.genes, model.basis, totals[:, :, -1], totals[:, :, :-1])
    score = regression.score(state.log_variances)
    log_variances = state.log_variances + score.step
    bound = score.log_posterior.sum(dim=1) - divergence
    return State(*regression.profiles(model.basis, log_variances), log_variances), bound


def places(cells: Cells, state: State, n_draws: int = 0, generator: torch.Generator | None = None) -> Places:
    """Place the cells under an even mixture of a batch of fits. Draws are independent."""
    summary = cells.edges.new_empty(len(cells.design), 4)
    fates, draws = (cells.design.new_empty(len(summary), width) for width in (cells.n_lineages, n_draws))
    for block, table, _ in cells.tables(state):
        mixed = table[0] if len(table) == 1 else (table / table.sum(dim=2, keepdim=True)).sum(dim=0)
        weights, fates[block.rows] = margins(mixed, cells.n_lineages)
        cdf, edges = cumulate(weights), cells.edges[block.bins.start : block.bins.stop + 1]
        summary[block.rows] = summarise(weights, cdf, edges)
        levels = torch.empty_like(draws[block.rows]).uniform_(1e-7, 1, generator=generator)
        draws[block.rows] = times_at(edges, *quantiles(cdf, levels))
    return Places(*(part.cpu().numpy() for part in (summary, fates, draws)))
