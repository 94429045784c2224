"""Fit a sample of the cells from nothing: the features, clock, directions, tree and priors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from timeflow.course.axis import Clock, Kernel
from timeflow.course.branches import find_branches
from timeflow.course.conditions import line_up
from timeflow.course.directions import Directions, either_way, likelier_start
from timeflow.course.inference import sample_rows
from timeflow.course.model import Model, State, design_of
from timeflow.course.moments import CaptureMoments, GroupedGenes
from timeflow.course.priors import Priors, TimePrior, rounding_noise
from timeflow.course.variational import FIRST_SIGMA, Tick, Unknowns, learn, mean_times
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.pca import principal_axes
from timeflow.ordering.tree.forest import Guide
from timeflow.trajectory.topology import Topology

_MOST_COMPONENTS = 20
_CELLS_PER_COMPONENT = 3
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
class ModelSettings:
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
    tree: Topology | None
    doubts: Floats
    model: Model
    state: State


def fit_pilot(
    genes: GroupedGenes,
    groups: Groups,
    settings: ModelSettings,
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
    branches = _branches(sample, rows, start, moments, groups, clock, settings)
    fates, tree = branches or (np.ones((len(rows), 1)), None)

    loadings = components if settings.shared_noise else np.eye(len(components))
    shifts = shifts @ np.linalg.pinv(components) @ loadings
    features = sample @ loadings - shifts[groups.conditions[own]]
    usual = settings.period / 2 if settings.period else float(max(gaps.mean(), np.ptp(known) / 4))
    kernel = Kernel(settings.length_scale or usual, settings.period, tree or Topology())
    learned = np.isnan(settings.sigma)
    narrow, wide = (
        TimePrior(centres, np.where(learned, sigma, settings.sigma), settings.truncate)
        for sigma in (spread, gaps / 2)
    )
    rounding = rounding_noise(sample) @ loadings**2
    priors = Priors.of(features, own, kernel, narrow, settings.rank, rounding, fates.mean(axis=0))
    plain = Model.of(design_of(features, device), own, replace(priors, times=wide))
    if (rival := likelier_start(plain, start, fates, trusted=not settings.shared_noise)) is not None:
        start, priors = rival, plain.priors

    unknowns = Unknowns(learned, ~is_control, not settings.length_scale, settings.shared_noise, gaps)
    model, state, rotation = learn(plain.cells.design, own, priors, unknowns, start, fates, tick)
    state, doubts = either_way(model, state, directions.doubts(mean_times(model, state), own))
    return Pilot(rows, loadings @ rotation, shifts @ rotation, clock, tree, doubts, model, state)


def temporal_components(sample: Floats, moments: CaptureMoments, power: float = 0.5) -> Floats:
    """Give genes × components: the principal components of a centred `sample`, or the genes if they are few.

    A gene's weight is a `power` of the share of its variance that lies between captures, beyond chance.
    """
    n_cells, n_genes = sample.shape
    rank = max(1, min(_MOST_COMPONENTS, n_cells // _CELLS_PER_COMPONENT))
    if n_genes <= rank:
        return np.eye(n_genes)
    chance = (len(moments.sizes) - 1) / moments.sizes.sum()
    weights = np.maximum(moments.between / moments.variance - chance, 1e-6) ** power
    return weights[:, None] * principal_axes(sample * weights, rank)


def _branches(
    sample: Floats,
    rows: Ints,
    times: Floats,
    moments: CaptureMoments,
    groups: Groups,
    clock: Clock,
    settings: ModelSettings,
) -> tuple[Floats, Topology] | None:
    if settings.period is not None or settings.n_lineages == 1:
        return None
    components = temporal_components(sample, moments, _BRANCH_POWER)
    means = (moments.means - moments.mean) @ components
    _, shifts = line_up(means, clock.read(groups.captures), groups.conditions)
    values = sample @ components - shifts[groups.conditions[groups.of_cell[rows]]]
    guides = [guide.mapped(lambda cells: np.flatnonzero(np.isin(rows, cells))) for guide in settings.guides]
    return find_branches(values, times, settings.n_lineages, guides)


def _sample(
    genes: GroupedGenes, groups: Groups, guides: Sequence[Guide], rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Choose the rows, and sort them by group and then by value, so that their order does not matter."""
    order = np.argsort(groups.of_cell, kind="stable")
    guiding = [rng.permutation(cells)[:_GUIDING_CELLS] for g in guides for cells in (g.end, g.via, g.avoid)]
    rows = np.unique(np.concatenate([order[sample_rows(groups.of_cell[order], _CELLS, rng)], *guiding]))
    sample = genes.centred(rows)
    order = np.lexsort([np.linalg.norm(sample, axis=1), groups.of_cell[rows]])
    return rows[order], sample[order]
