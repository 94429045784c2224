"""Infer the pseudotimes of all cells, from a fit to a sample of them."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from timeflow.course import mcmc
from timeflow.course.axis import Clock
from timeflow.course.model import GroupedCells, Model, State
from timeflow.course.variational import Tick, improve, places
from timeflow.numerics.arrays import Floats, Ints

Inference = Literal["auto", "mcmc", "variational"]

_MOST_FITTED = 30_000  # With this many cells, the profiles' errors are far smaller than any cell's.
_MOST_STEPS, _FEWEST_STEPS, _CELL_STEPS = 15, 10, 300_000
_TOLERANCE = 1e-4
_ALWAYS_SAMPLED, _NEVER_SAMPLED = 500, 5_000
MAX_SAMPLED_CELLS = 100_000
HONEST_SHORTFALL = 0.15
_STORED_VALUES = 20_000_000
_MOST_DRAWS, _FEWEST_DRAWS = 1_000, 4
_USUAL_SHARE = 0.99
# Chains would else leave the graph's directions for the likelihood's. Turning round costs a nat a cell.
_RESTRAINT = 0.5


@dataclass(frozen=True)
class Solver:
    """How to infer. The chains and sweeps concern MCMC only."""

    inference: Inference = "auto"
    n_chains: int = 4
    n_sweeps: int | None = None


@dataclass(frozen=True)
class Pseudotimes:
    """The posterior of the cells' places.

    `summary` holds each cell's mean, standard deviation and 90% interval. `draws` is cells × draws, one
    chain after another. `bounds` traces the variational fit, `shortfall` is its :func:`_shortfall`, and
    `usual_misfit` is what 1% of the cells exceed.
    """

    summary: Floats
    fates: Floats
    draws: Floats
    bounds: Floats
    shortfall: float
    usual_misfit: float
    chains: mcmc.Chains | None

    def of_cells(self, cells: Ints) -> "Pseudotimes":
        """Reorder the cells."""
        chains = self.chains and self.chains.of_cells(cells)
        return replace(
            self, summary=self.summary[cells], fates=self.fates[cells], draws=self.draws[cells], chains=chains
        )

    def in_time(self, clock: Clock) -> "Pseudotimes":
        """Turn readings of the clock into times. The draws are changed in place."""
        for part in np.array_split(self.draws, 1 + self.draws.size // 2**20):
            part[:] = clock.time(part)
        chains = self.chains and replace(self.chains, best=clock.time(self.chains.best))
        return replace(self, summary=clock.summary(self.summary), chains=chains)


def infer(
    design: Tensor,
    groups: Ints,
    pilot: Model,
    state: State,
    method: Solver,
    robust: bool,
    rng: np.random.Generator,
    tick: Tick,
) -> tuple[Pseudotimes, Model, State]:
    """Take all cells, sorted by group. If the fit is `robust`, each gets a precision of its own."""
    generator = torch.Generator(design.device).manual_seed(int(rng.integers(2**63)))
    rows = sample_rows(groups, len(groups) if method.inference == "mcmc" else _MOST_FITTED, rng)
    model = Model.of(design[rows], groups[rows], pilot.priors, pilot.edges)
    if robust:
        model.cells.reweigh(state)
        model = Model.of(model.cells.design, groups[rows], pilot.priors, pilot.edges)
    max_steps = int(np.clip(_CELL_STEPS // len(rows), _FEWEST_STEPS, _MOST_STEPS))
    state, bounds = improve(model, state, max_steps, _TOLERANCE, tick)

    prior = model.priors.times
    cells = GroupedCells.of(design, groups, model.edges, prior.masses(model.edges), model.priors.shares)
    misfits = cells.reweigh(state) if robust else model.cells.misfits(state)
    n_draws = int(np.clip(_STORED_VALUES // len(groups), _FEWEST_DRAWS, _MOST_DRAWS))
    summary, fates, draws = places(cells, state, n_draws, generator)
    missed, chains = _shortfall(summary[:, 1], groups, prior.sigma), None
    if _should_sample(method.inference, len(groups), cells.n_lineages, missed):
        summary, fates, chains = mcmc.sample(
            model, state, _RESTRAINT * robust, method.n_chains, method.n_sweeps, generator, tick
        )
        chains = chains.thinned(-(-chains.times[0].size // n_draws))
        draws = chains.times.reshape(len(groups), -1)
    usual = float(np.quantile(misfits.cpu().numpy(), _USUAL_SHARE))
    return Pseudotimes(summary, fates, draws, bounds[:, 0].cpu().numpy(), missed, usual, chains), model, state


def _shortfall(sd: Floats, groups: Ints, sigma: Floats) -> float:
    """Estimate the variance that a variational fit leaves out, as a share of the variance that it reports.

    It takes the profiles' place on the axis as known. But a capture's n cells and their stretch of the
    profiles can slide together, held only by the prior, and that has a variance of σ_τ² / n.
    """
    return float(np.median((sigma**2 / np.bincount(groups))[groups] / sd**2))


def sample_rows(groups: Ints, n_cells: int, rng: np.random.Generator) -> Ints:
    """Sample about `n_cells`, in order, giving small groups more than their share."""
    sizes = np.bincount(groups)
    chance = np.maximum(n_cells / len(groups), np.maximum(n_cells / (4 * len(sizes)), 1) / sizes)
    taken = rng.random(len(groups)) < chance[groups]
    taken[np.cumsum(sizes) - 1] = True
    return np.flatnonzero(taken)


def _should_sample(inference: Inference, n_cells: int, n_lineages: int, missed: float) -> bool:
    if inference != "auto":
        return inference == "mcmc"
    # Each lineage adds to the cost of a sweep, and several take minutes.
    affordable = n_cells <= _NEVER_SAMPLED and n_lineages == 1
    return n_cells <= _ALWAYS_SAMPLED or (affordable and missed > HONEST_SHORTFALL)
