"""Fit a sample of the cells from nothing: the features, clock, directions, tree and priors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from timeflow.core.arrays import Floats, Ints
from timeflow.core.gp.branches import Branches, find_branches
from timeflow.core.gp.clock import Clock
from timeflow.core.gp.components import temporal_components
from timeflow.core.gp.conditions import line_up
from timeflow.core.gp.directions import Directions
from timeflow.core.gp.inference import sample_rows
from timeflow.core.gp.kernel import Kernel
from timeflow.core.gp.learning import FIRST_SIGMA, Unknowns, learn
from timeflow.core.gp.likelihood import State, design_of
from timeflow.core.gp.model import Model
from timeflow.core.gp.moments import Expression
from timeflow.core.gp.priors import Priors, TimePrior, rounding_noise
from timeflow.core.gp.reversals import either_way
from timeflow.core.gp.search import likelier_start
from timeflow.core.gp.tree import Tree
from timeflow.core.gp.variational import Tick, places
from timeflow.core.lineages.fates import Guide

_CELLS = 2_000
_BRANCH_POWER = 0.25  # The genes of one branch differ less between captures, so they get more of a say.
_GUIDING_CELLS = 20  # The sample holds this many cells of each terminal state, however rare.


@dataclass(frozen=True)
class Groups:
    """Each cell's group in `of_cell`, and each group's capture time and condition, with 0 for the control.

    They are sorted by condition, and then by time.
    """

    of_cell: Ints
    captures: Floats
    conditions: Ints


@dataclass(frozen=True)
class Settings:
    """What the user has set. A `sigma` of NaN, or no `length_scale`, is learned."""

    sigma: Floats
    truncate: float
    length_scale: float | None
    period: float | None
    rank: int | None
    shared_noise: bool
    n_lineages: int | None
    guides: Sequence[Guide]


@dataclass(frozen=True)
class Pilot:
    """A fit to the cells in `rows`. Features are centred genes times `loadings`, less a condition's `shifts`.

    `doubts` tells for each group how likely it is to run the other way.
    """

    rows: Ints
    loadings: Floats
    shifts: Floats
    clock: Clock
    branches: Branches | None
    doubts: Floats
    model: Model
    state: State


def fit_pilot(
    genes: Expression,
    groups: Groups,
    settings: Settings,
    rng: np.random.Generator,
    device: str | torch.device,
    tick: Tick,
) -> Pilot:
    """Fit the chosen genes."""
    rows, sample = _sample(genes, groups, settings.guides, rng)
    own, moments = groups.of_cell[rows], genes.moments[genes.chosen]
    components = temporal_components(sample, moments)
    means, is_control = (moments.means - moments.mean) @ components, groups.conditions == 0
    in_time = settings.length_scale or settings.period or not np.isnan(settings.sigma).all()
    clock = Clock() if in_time else Clock.of(groups.captures[is_control], means[is_control])
    known = clock.read(groups.captures[is_control])
    centres, shifts = line_up(means, clock.read(groups.captures), groups.conditions)
    gaps = np.interp(centres, known, np.gradient(known))
    values = sample @ components - shifts[groups.conditions[own]]
    stages = np.interp(centres, known, np.arange(len(known)))[own]
    phases = None if settings.period is None else 2 * np.pi * centres[own] / settings.period
    directions, spread = Directions.of(values, stages, phases, rng), FIRST_SIGMA * gaps
    if directions.turns_back(own):
        # Only if their cells can pass each other can overlapping captures all run the same way.
        directions = directions.away_from_start()
        spread = directions.spreads(own).clip(FIRST_SIGMA, 1) * gaps
    start = centres[own] + np.fmin(settings.sigma, spread)[own] * directions.scores(own)

    branches = None
    if settings.period is None and settings.n_lineages != 1:
        guides = [_in_rows(guide, rows) for guide in settings.guides]
        wider = temporal_components(sample, moments, _BRANCH_POWER)
        apart = line_up(
            (moments.means - moments.mean) @ wider, clock.read(groups.captures), groups.conditions
        )[1]
        branches = find_branches(
            sample @ wider - apart[groups.conditions[own]], start, settings.n_lineages, guides
        )
    fates = branches.fates if branches else np.ones((len(rows), 1))
    loadings = components if settings.shared_noise else np.eye(len(components))
    shifts = shifts @ np.linalg.pinv(components) @ loadings
    features, rounding = (
        sample @ loadings - shifts[groups.conditions[own]],
        rounding_noise(sample) @ loadings**2,
    )
    usual = settings.period / 2 if settings.period else float(max(gaps.mean(), np.ptp(known) / 4))
    kernel = Kernel(settings.length_scale or usual, settings.period, branches.tree if branches else Tree())
    unknowns = Unknowns(
        np.isnan(settings.sigma), ~is_control, not settings.length_scale, settings.shared_noise, gaps
    )

    prior = TimePrior(centres, np.where(unknowns.sigma, spread, settings.sigma), settings.truncate)
    priors = Priors.of(features, own, kernel, prior, settings.rank, rounding)
    wide = replace(priors, times=replace(prior, sigma=np.where(unknowns.sigma, gaps / 2, settings.sigma)))
    plain = Model.of(design_of(features, device), own, wide)
    if (rival := likelier_start(plain, start, fates, not settings.shared_noise)) is not None:
        start, priors = rival, wide
    model, state, rotation = learn(design_of(features, device), own, priors, unknowns, start, fates, tick)
    doubts = directions.doubts(places(model.cells, state).summary[:, 0], own)
    state, doubts = either_way(model, state, doubts)
    return Pilot(rows, loadings @ rotation, shifts @ rotation, clock, branches, doubts, model, state)


def _in_rows(guide: Guide, rows: Ints) -> Guide:
    return Guide(*(np.flatnonzero(np.isin(rows, cells)) for cells in (guide.end, guide.via, guide.avoid)))


def _sample(
    genes: Expression, groups: Groups, guides: Sequence[Guide], rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Choose the rows, and sort them by group and then by value, so that their order does not matter."""
    order = np.argsort(groups.of_cell, kind="stable")
    guiding = [rng.permutation(cells)[:_GUIDING_CELLS] for g in guides for cells in (g.end, g.via, g.avoid)]
    rows = np.unique(np.concatenate([order[sample_rows(groups.of_cell[order], _CELLS, rng)], *guiding]))
    sample = genes.centred(rows)
    order = np.lexsort([np.linalg.norm(sample, axis=1), groups.of_cell[rows]])
    return rows[order], sample[order]
