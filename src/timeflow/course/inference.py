"""Infer the pseudotimes of all cells, from a fit to a sample of them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from timeflow.course import mcmc
from timeflow.course.directions import either_way
from timeflow.course.model import GroupedCells, Model, State
from timeflow.course.pilot import FEW_CELLS, Pilot, sample_rows
from timeflow.course.placement import informed_share, widened
from timeflow.course.priors import centres
from timeflow.course.times import TimePrior
from timeflow.course.variational import Tick, improve, places
from timeflow.numerics.arrays import TINY, Floats, Ints

Inference = Literal["auto", "mcmc", "variational"]

MANY_CELLS = 20_000  # With these, the profiles' errors are far smaller than any cell's.
MAX_SAMPLED_CELLS = 100_000
MOST_DRAWS, FEWEST_DRAWS = 1_000, 4


@dataclass(frozen=True)
class Solver:
    """How to infer. The chains and sweeps concern MCMC only."""

    inference: Inference
    n_chains: int
    n_sweeps: int | None

    def samples(self, n_cells: int, shared_noise: bool) -> bool:
        """Tell whether to run chains. Unasked, they serve the paper's model, whose priors are given."""
        if self.inference != "auto":
            return self.inference == "mcmc"
        return n_cells <= FEW_CELLS and (self.n_sweeps is not None or not shared_noise)


class Pseudotimes(NamedTuple):
    """The posterior of each cell's place, a row for each.

    `summary` holds the mean, standard deviation and 90% interval. After MCMC, `draws` holds one chain after
    another, and `sampled` the most probable draw, R-hat and the effective sample size. Else that is empty.
    """

    summary: Floats
    fates: Floats
    draws: Floats
    misfits: Floats
    sampled: Floats


@dataclass(frozen=True)
class Posterior:
    """The profiles of some rival fits in `state`, and the `errors` of their axis, edges × factors.

    `doubts` tells for each capture how likely it is to run the other way, and `bounds` traces the fit. If it
    is `robust`, each cell gets a precision of its own.
    """

    model: Model
    state: State
    errors: Floats
    robust: bool
    doubts: Floats
    bounds: Floats

    def cells(
        self, design: Tensor, groups: Ints, prior: TimePrior, shares: Floats | None = None
    ) -> GroupedCells:
        """Take cells that are sorted by group."""
        edges, shares = self.model.edges, self.model.priors.shares if shares is None else shares
        return GroupedCells.of(design, groups, edges, prior.masses(edges), shares)

    def misfits(self, design: Tensor, groups: Ints) -> Floats:
        """Give the distances of some of the control's cells from the profiles."""
        return self.cells(design, groups, self.model.priors.times).misfits(self.state).cpu().numpy()

    def place(
        self, design: Tensor, groups: Ints, prior: TimePrior, n_draws: int, generator: torch.Generator
    ) -> Pseudotimes:
        """Place cells, and add the error of the axis to their own. Each draw has one axis for all cells."""
        cells, edges = self.cells(design, groups, prior), self.model.edges
        misfits = cells.reweigh(self.state) if self.robust else cells.misfits(self.state)
        summary, fates, draws = places(cells, self.state, n_draws, generator)
        weights = cells.edges.new_empty(self.errors.shape[1], n_draws).normal_(generator=generator)
        warps = (centres(self.errors) @ weights.cpu().numpy()).astype(np.float32)
        axis_sd, sigma = np.linalg.norm(self.errors, axis=1), prior.sigma[groups]
        for start in range(0, len(groups), MANY_CELLS):
            rows = slice(start, start + MANY_CELLS)
            share = informed_share(summary[rows, 1], sigma[rows]).astype(np.float32)
            draws[rows] += share[:, None] * warps[np.searchsorted(edges[1:-1], summary[rows, 0])]
            summary[rows] = widened(summary[rows], sigma[rows], edges, axis_sd)
        return Pseudotimes(summary, fates, draws, misfits.cpu().numpy(), np.empty((len(groups), 0)))


def refit(
    design: Tensor, groups: Ints, pilot: Pilot, robust: bool, rng: np.random.Generator, tick: Tick
) -> Posterior:
    """Fit the profiles to more of the control's cells than the pilot had, and add the rivals of that fit."""
    small, state = pilot.estimate.model, pilot.estimate.state
    rows = sample_rows(groups, MANY_CELLS, rng)
    model = Model.of(design[rows], groups[rows], small.priors, small.edges)
    if robust:
        model.cells.reweigh(state)
        model = Model.of(model.cells.design, groups[rows], small.priors, small.edges)
    state, bounds = improve(model, state, tick=tick)
    doubts = pilot.directions.doubts(places(small.cells, state).summary[:, 0])
    state, doubts = either_way(small, state, pilot.directions.captures, doubts)
    if pilot.rival is not None:
        times, fates, _ = places(pilot.rival.model.cells, pilot.rival.state)
        # Lineages that the rival does not tell apart get the same cells, and so the same profiles.
        shared = fates.T @ pilot.estimate.fates + TINY
        fates = fates @ (shared / shared.sum(axis=1, keepdims=True))
        rival = small.fit_at(times[None, :, 0], fates).take([0] * len(state.profiles))
        state = State(*map(torch.cat, zip(state, rival, strict=True)))
    return Posterior(model, state, pilot.estimate.errors, robust, doubts, bounds[:, 0].cpu().numpy())


def sample(
    design: Tensor,
    groups: Ints,
    fit: Posterior,
    method: Solver,
    n_draws: int,
    generator: torch.Generator,
    tick: Tick,
) -> tuple[Pseudotimes, mcmc.Chains]:
    """Run chains on all of the control's cells, from the fits of the posterior."""
    priors, cells = fit.model.priors, fit.cells(design, groups, fit.model.priors.times)
    misfits = cells.reweigh(fit.state) if fit.robust else cells.misfits(fit.state)
    model = Model.of(design, groups, priors, fit.model.edges)
    summary, fates, chains = mcmc.sample(model, fit.state, method.n_chains, method.n_sweeps, generator, tick)
    chains = chains.thinned(-(-chains.times[0].size // n_draws))
    sampled = np.column_stack([chains.best, *chains.diagnostics])
    return Pseudotimes(
        summary, fates, chains.times.reshape(len(groups), -1), misfits.cpu().numpy(), sampled
    ), chains
