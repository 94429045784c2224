"""Learn the priors and the noise from a sample of the cells, by empirical Bayes."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import linalg, stats
from torch import Tensor

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.gp.likelihood import State
from timeflow.core.gp.model import Model, Tally
from timeflow.core.gp.moments import CaptureMoments
from timeflow.core.gp.priors import Priors, TimePrior
from timeflow.core.gp.variational import Tick, improve, places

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
    tally, edges = Tally.of_cells(design, start[None], fates), None
    # At first no noise is shared, so that the profiles get the first pick of what varies within captures.
    values = design[:, :-1].double().cpu().numpy()
    moments, signal = CaptureMoments.of(values, groups), values.T @ values
    noise = rotation * (moments.sizes @ moments.variances).mean()
    for round_ in range(_ROUNDS):
        if unknowns.noise and round_ < _NOISE_ROUNDS:
            turn = _decorrelation(signal, noise, rotation, rounding, len(design))
            rotation, padded = rotation @ turn, tally.totals.new_tensor(linalg.block_diag(turn, 1))
            design, tally = design @ padded.float(), tally._replace(totals=tally.totals @ padded)
            values = (design[:, :-1] / design[:, -1:]).cpu().numpy()
            priors = Priors.of(
                values, groups, priors.kernel, priors.times, priors.rank, rounding @ rotation**2
            )
            priors = replace(priors, of_components=True)
        model, state = _best_length_scale(design, groups, priors, edges, tally, unknowns, round_)
        if round_ >= _NOISE_ROUNDS:
            state, _ = improve(model, state, _STEPS, 0)
        if unknowns.noise:
            model.cells.reweigh(state)
        tally, placed = model.tally(state), places(model.cells, state)
        if unknowns.noise:
            signal, noise = _scatters(design, tally, state)
        tree = replace(
            priors.kernel.tree, shares=(placed.fates.sum(axis=0) + 1.0) / (len(design) + fates.shape[1])
        )
        times = _time_prior(priors.times, placed.summary, groups, unknowns) if round_ else priors.times
        priors = replace(priors, times=times, kernel=replace(model.priors.kernel, tree=tree))
        edges = model.edges_for(state, priors)
        tick()
    if unknowns.noise:
        priors = replace(priors, rounding=priors.rounding + _UNMODELLED + 2 * len(rotation) / len(design))
    model = Model.of(design, groups, priors, edges)
    return model, model.regress(tally)[0], rotation


def evidence(prior: TimePrior, summary: Floats, groups: Ints) -> tuple[Floats, Floats]:
    """Give each cell's offset from its centre, and the share of the prior's variance that its data remove.

    Posterior means are shrunk by that share, so the offsets' sum over the shares' sum is a group's shift.
    """
    variance = prior.sigma**2 * stats.truncnorm.var(-prior.truncate, prior.truncate)
    informed = np.maximum(1 - summary[:, 1] ** 2 / variance[groups], -1)
    floor = _LEAST_INFORMED - np.bincount(groups, informed) / np.bincount(groups)
    return summary[:, 0] - prior.centres[groups], informed + np.maximum(floor, 0)[groups]


def _time_prior(prior: TimePrior, summary: Floats, groups: Ints, unknowns: Unknowns) -> TimePrior:
    """Take MacKay's fixed-point step, which unlike EM does not slow down as σ_τ nears zero."""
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
    tally: Tally,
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
        fits.append((model, *model.regress(tally)))
    return max(fits, key=lambda fit: float(fit[2]))[:2]


def _scatters(design: Tensor, tally: Tally, state: State) -> tuple[Floats, Floats]:
    """Split the cells' weighted scatter matrix into that of the profiles and that about them."""
    values, profiles = design[:, :-1].double(), state.profiles[0]
    sums, counts = tally.totals[0, :, :-1], tally.totals[0, :, -1]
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
