"""Variational Bayes for the cells and the profiles, and empirical Bayes for the priors and the noise.

With the cells' places z, the fit raises the evidence lower bound

    Σ_genes (log ∫ exp E_q[log p(y | z, w)] p(w | ψ) dw + log p(ψ, ω)) − KL(q(z) ‖ p(z)).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg, stats
from torch import Tensor

from timeflow.course.model import (
    Block,
    GroupedCells,
    Model,
    NodeSums,
    Regression,
    State,
    quantiles,
    times_at,
)
from timeflow.course.moments import CaptureMoments
from timeflow.course.priors import Priors, TimePrior
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_means

Tick = Callable[[], object]

_ANNEALING_STEPS = 15
_PATIENCE = 3
_MOST_MOMENTUM = 0.95

FIRST_SIGMA = 0.4  # In gaps between captures: adjacent ones overlap a little.
# Later on, the profiles would begin to follow noise that is not normal, and leave time to the noise.
_NOISE_ROUNDS = 3
_ROUNDS, _STEPS = 8, 4
_LENGTH_STEP = 1.4
_SHORTEST, _LONGEST = 0.99, 4.0  # The length scale's limits: in gaps, and in ranges of the captures.
# Each group's spread leans on that of all: only overlap with others tells it from the profiles' pace.
_POOLED_CELLS, _POOLED_SHARE = 10, 0.3
_LEAST_INFORMED = 0.02
# Genes, components and noise are chosen on the very cells that they place, which makes those look this
# much less noisy than they are. Without it, simulated counts are covered 84% of the time, and not 88%.
# Few cells get more: each component has a profile and a covariance to learn from them.
_UNMODELLED = 0.2
_PRIOR_CELLS = 50  # With this many cells, their spread and the first guess count alike.


class Places(NamedTuple):
    """Each cell's summary and fates, as in :meth:`GroupedCells.marginals`, and draws of its time."""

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
    regression = Regression.of_nodes(model.genes, model.basis, totals)
    score = regression.score(state.log_variances)
    log_variances = state.log_variances + score.step
    bound = score.log_posterior.sum(dim=1) - divergence
    return State(*regression.profiles(model.basis, log_variances), log_variances), bound


def places(
    cells: GroupedCells, state: State, n_draws: int = 0, generator: torch.Generator | None = None
) -> Places:
    """Place the cells under an even mixture of a batch of fits. Draws are independent."""
    summary = cells.edges.new_empty(len(cells.design), 4)
    fates, draws = (cells.design.new_empty(len(summary), width) for width in (cells.n_lineages, n_draws))
    for block, table, _ in cells.tables(state):
        mixed = table[0] if len(table) == 1 else (table / table.sum(dim=2, keepdim=True)).sum(dim=0)
        summary[block.rows], fates[block.rows], cdf = cells.marginals(block, mixed)
        levels = torch.empty_like(draws[block.rows]).uniform_(1e-7, 1, generator=generator)
        draws[block.rows] = times_at(cells.edges[block.bins.start :], *quantiles(cdf, levels))
    return Places(*(part.cpu().numpy() for part in (summary, fates, draws)))


def mean_times(model: Model, state: State) -> Floats:
    """Give each cell's posterior mean."""
    return places(model.cells, state).summary[:, 0]


@dataclass(frozen=True)
class Unknowns:
    """What the user left to the data: by group `sigma` and `centres`, the `length_scale`, and shared `noise`.

    `gaps` holds each group's usual distance from the next capture.
    """

    sigma: Mask
    centres: Mask
    length_scale: bool
    noise: bool
    gaps: Floats


def learn(
    design: Tensor, groups: Ints, priors: Priors, unknowns: Unknowns, start: Floats, fates: Floats, tick: Tick
) -> tuple[Model, State, Floats]:
    """Fit from the times in `start`. Also give the rotation that has made the noise independent."""
    rotation, rounding = np.eye(design.shape[1] - 1), priors.rounding * np.ones(design.shape[1] - 1)
    node_sums, edges = NodeSums.of_cells(design, start[None], fates), None
    # At first no noise is shared, so that the profiles get the first pick of what varies within captures.
    values = design[:, :-1].double().cpu().numpy()
    moments, signal = CaptureMoments.of(values, groups), values.T @ values
    noise = rotation * (moments.sizes @ moments.variances).mean()
    for round_ in range(_ROUNDS):
        if unknowns.noise and round_ < _NOISE_ROUNDS:
            turn = _decorrelation(signal, noise, rotation, rounding, len(design))
            rotation, padded = rotation @ turn, node_sums.totals.new_tensor(linalg.block_diag(turn, 1))
            design, node_sums = design @ padded.float(), node_sums._replace(totals=node_sums.totals @ padded)
            values = (design[:, :-1] / design[:, -1:]).cpu().numpy()
            priors = Priors.of(
                values,
                groups,
                priors.kernel,
                priors.times,
                priors.rank,
                rounding @ rotation**2,
                priors.shares,
            )
            priors = replace(priors, of_components=True)
        model, state = _best_length_scale(design, groups, priors, edges, node_sums, unknowns, round_)
        if round_ >= _NOISE_ROUNDS:
            state, _ = improve(model, state, _STEPS, 0)
        if unknowns.noise:
            model.cells.reweigh(state)
        node_sums, placed = model.node_sums(state), places(model.cells, state)
        if unknowns.noise:
            signal, noise = _scatters(design, node_sums, state)
        shares = (placed.fates.sum(axis=0) + 1.0) / (len(design) + fates.shape[1])
        times = _time_prior(priors.times, placed.summary, groups, unknowns) if round_ else priors.times
        priors = replace(priors, times=times, kernel=model.priors.kernel, shares=shares)
        edges = model.edges_for(state, priors)
        tick()
    if unknowns.noise:
        priors = replace(priors, rounding=priors.rounding + _UNMODELLED + 2 * len(rotation) / len(design))
    model = Model.of(design, groups, priors, edges)
    return model, model.regress(node_sums)[0], rotation


def evidence(prior: TimePrior, summary: Floats, groups: Ints) -> tuple[Floats, Floats]:
    """Give each cell's offset from its centre, and the share of the prior's variance that its data remove.

    Posterior means are shrunk by that share, so the offsets' sum over the shares' sum is a group's shift.
    """
    variance = prior.sigma**2 * stats.truncnorm.var(-prior.truncate, prior.truncate)
    informed = np.maximum(1 - summary[:, 1] ** 2 / variance[groups], -1)
    floor = _LEAST_INFORMED - group_means(informed, groups)
    return summary[:, 0] - prior.centres[groups], informed + np.maximum(floor, 0)[groups]


def _time_prior(prior: TimePrior, summary: Floats, groups: Ints, unknowns: Unknowns) -> TimePrior:
    """Take MacKay's fixed-point step, which unlike EM does not slow down as σ_τ nears zero.

    That is ``σ² ← Σ offset² / Σ informed``, with the terms of :func:`evidence` (MacKay 1992).
    """
    offsets, informed = evidence(prior, summary, groups)
    counts, gaps = np.bincount(groups, informed), unknowns.gaps
    shifts = (np.bincount(groups, offsets) / counts).clip(-prior.sigma, prior.sigma) * unknowns.centres
    squares = np.bincount(groups, offsets**2) / gaps**2 / stats.truncnorm.var(-prior.truncate, prior.truncate)
    usual = squares.sum() / counts.sum()
    pooled = _POOLED_CELLS + _POOLED_SHARE * counts
    sigma = gaps * np.sqrt((squares + pooled * usual) / (counts + pooled))
    weight = len(groups) / (len(groups) + _PRIOR_CELLS)
    sigma = sigma**weight * (FIRST_SIGMA * gaps) ** (1 - weight)
    sigma = sigma.clip(prior.sigma / 2, np.ptp(prior.centres) / 2)
    return replace(prior, centres=prior.centres + shifts, sigma=np.where(unknowns.sigma, sigma, prior.sigma))


def _best_length_scale(
    design: Tensor,
    groups: Ints,
    priors: Priors,
    edges: Floats | None,
    node_sums: NodeSums,
    unknowns: Unknowns,
    round_: int,
) -> tuple[Model, State]:
    """Keep the length scale, or else a longer or a shorter one, in turns, if it has more evidence."""
    scale, fits = priors.kernel.length_scale, []
    rival = scale * _LENGTH_STEP ** (-1) ** round_
    allowed = _SHORTEST * unknowns.gaps.mean() < rival < _LONGEST * np.ptp(priors.times.centres)
    for length_scale in [scale, rival] if unknowns.length_scale and allowed else [scale]:
        kernel = replace(priors.kernel, length_scale=length_scale)
        model = Model.of(design, groups, replace(priors, kernel=kernel), edges)
        fits.append((model, *model.regress(node_sums)))
    return max(fits, key=lambda fit: float(fit[2]))[:2]


def _scatters(design: Tensor, node_sums: NodeSums, state: State) -> tuple[Floats, Floats]:
    """Split the cells' weighted scatter matrix into that of the profiles and that about them."""
    values, profiles = design[:, :-1].double(), state.profiles[0]
    sums, counts = node_sums.totals[0, :, :-1], node_sums.totals[0, :, -1]
    signal, cross = profiles.T @ (counts[:, None] * profiles), sums.T @ profiles
    noise = values.T @ (values / design[:, -1:]) - cross - cross.T + signal
    return signal.cpu().numpy(), (noise + torch.diag(counts @ state.uncertainty[0])).cpu().numpy()


def _decorrelation(signal: Floats, noise: Floats, rotation: Floats, rounding: Floats, n_cells: int) -> Floats:
    """Find the axes along which both the profiles and the noise are independent, the most temporal first.

    The noise is shrunk towards being equal in all of the original features, by one cell for each.
    """
    back = np.linalg.inv(rotation)
    floor = max(np.trace(back.T @ noise @ back), 1e-6 * np.trace(back.T @ signal @ back)) / n_cells
    shrunk = noise + (rotation.T * (floor + n_cells * rounding)) @ rotation
    return linalg.eigh(signal, shrunk / n_cells)[1][:, ::-1]
