"""Variational Bayes for the cells and the profiles.

With the cells' places z, the fit raises the evidence lower bound

    Σ_genes (log ∫ exp E_q[log p(y | z, w)] p(w | ψ) dw + log p(ψ, ω)) − KL(q(z) ‖ p(z)).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from timeflow.course.model import (
    Block,
    GroupedCells,
    Model,
    Regression,
    State,
    quantiles,
    times_at,
)
from timeflow.course.placement import INTERVAL
from timeflow.numerics.arrays import EPSILON, Floats

Tick = Callable[[], object]

MOST_STEPS = 10
_TOLERANCE = 1e-4  # In nats for each cell.


class Places(NamedTuple):
    """Each cell's summary and fates, as in :meth:`GroupedCells.marginals`, and draws of its time."""

    summary: Floats
    fates: Floats
    draws: Floats


def improve(
    model: Model, state: State, max_steps: int = MOST_STEPS, tick: Tick = lambda: None
) -> tuple[State, Tensor]:
    """Raise the evidence bound of each fit, until the steps gain next to nothing.

    Plain alternation creeps along shifts and stretches of the axis, in which cells and profiles must
    move together. Nesterov's momentum, dropped whenever the bound falls, takes the square root of the
    steps. Also returns the bounds, steps × batch.
    """
    blocks = model.cells.blocks(len(state.profiles))
    previous, run = state.profiles, state.profiles.new_zeros(len(state.profiles), 1, 1)
    bounds: list[Tensor] = []
    for _ in range(max_steps):
        momentum = run / (run + 3)
        ahead, previous = state.profiles + momentum * (state.profiles - previous), state.profiles
        state, bound = _step(model, state._replace(profiles=ahead), blocks)
        bounds.append(bound)
        tick()
        if len(bounds) > 1:
            run = (run + 1) * (bounds[-1] > bounds[-2])[:, None, None]
        if (
            len(bounds) > 2
            and torch.stack(bounds[-2:]).diff(dim=0).abs().max() < _TOLERANCE * model.genes.n_cells
        ):
            break
    return state, torch.stack(bounds)


def anneal(model: Model) -> State:
    """Start from the prior and turn the likelihood up, so that the trend between captures sets the course."""
    n_features = len(model.genes.squares)
    flat = model.basis.new_zeros(1, len(model.basis), n_features)
    state = State(flat, flat, model.genes.prior_mean.expand(1, 2, n_features))
    for heat in np.linspace(np.log(2 * n_features), 0, MOST_STEPS):
        node_sums = model.node_sums(state._replace(log_variances=state.log_variances + heat))
        state = model.regress(node_sums, state.log_variances)[0]
    return state


def _step(model: Model, state: State, blocks: list[Block]) -> tuple[State, Tensor]:
    """Update the cells, then ψ and ω, then the profiles. Also give the bound after the first of these."""
    totals, divergence = model.cells.expect(state, blocks)
    regression = Regression.of_nodes(model.genes, model.basis, totals)
    score = regression.score(state.log_variances)
    log_variances = state.log_variances + score.step
    bound = score.log_posterior.sum(dim=1) - divergence
    return State(*regression.profiles(model.basis, log_variances), log_variances), bound


def places(
    cells: GroupedCells, state: State, n_draws: int = 0, generator: torch.Generator | None = None
) -> Places:
    """Place the cells under an even mixture of a batch of fits. Draws are independent."""
    summary = cells.edges.new_empty(len(cells.design), 2 + len(INTERVAL))
    fates, draws = (cells.design.new_empty(len(summary), width) for width in (cells.n_lineages, n_draws))
    for block, table, _ in cells.tables(state):
        mixed = table[0] if len(table) == 1 else (table / table.sum(dim=2, keepdim=True)).sum(dim=0)
        summary[block.rows], fates[block.rows], cdf = cells.marginals(block, mixed)
        levels = torch.empty_like(draws[block.rows]).uniform_(EPSILON, 1, generator=generator)
        draws[block.rows] = times_at(cells.edges[block.bins.start :], *quantiles(cdf, levels))
    return Places(*(part.cpu().numpy() for part in (summary, fates, draws)))
