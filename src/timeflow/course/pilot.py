"""Fit a sample of the control's cells from nothing: the features, clock, start, tree and priors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from timeflow.course.axis import Clock, Kernel
from timeflow.course.branches import find_branches, split_lineage
from timeflow.course.directions import Directions, capture_graph, home_captures, outward_leads
from timeflow.course.features import held_out_scores, temporal_components
from timeflow.course.learning import Estimate, decisive, first_precision, plain_start
from timeflow.course.model import Model, design_of
from timeflow.course.moments import CaptureMoments, GroupedGenes
from timeflow.course.priors import Priors, VariancePrior, rounding_noise
from timeflow.course.registration import Unknowns
from timeflow.course.times import FIRST_SIGMA, TimePrior, lattice
from timeflow.course.variational import Tick
from timeflow.numerics.arrays import Floats, Ints
from timeflow.ordering.tree.forest import Guide
from timeflow.trajectory.topology import Topology

PILOT_CELLS = 2_000
FEW_CELLS = 500
_BRANCH_POWER = 0.25
_GUIDING_CELLS = 20  # The sample holds this many cells of each terminal state, however rare.


@dataclass(frozen=True)
class Groups:
    """Each cell's group in `of_cell`, and each group's capture time and condition, with 0 for the control.

    They are sorted by condition, and then by time.
    """

    of_cell: Ints
    captures: Floats
    conditions: Ints

    @property
    def n_control(self) -> int:
        """The number of the control's groups."""
        return int(np.sum(self.conditions == 0))


@dataclass(frozen=True)
class ModelSettings:
    """What the user has set. A `sigma` of NaN, or no `length_scale`, is learned. So may `strays` be."""

    sigma: Floats
    strays: bool
    truncate: float
    length_scale: float | None
    period: float | None
    rank: int | None
    shared_noise: bool
    n_lineages: int | None
    guides: Sequence[Guide]


@dataclass(frozen=True)
class Pilot:
    """The `estimate` from the cells in `rows`, whose `features` are centred genes times `loadings`.

    If fewer lineages fit about as well, that is the `rival`.
    """

    rows: Ints
    features: Floats
    loadings: Floats
    clock: Clock
    directions: Directions
    estimate: Estimate
    rival: Estimate | None


def fit_pilot(
    genes: GroupedGenes,
    groups: Groups,
    settings: ModelSettings,
    rng: np.random.Generator,
    device: str | torch.device,
    tick: Tick,
) -> Pilot:
    """Fit the chosen genes, whose moments are those of the control."""
    rows, sample = _sample(genes, groups, settings.guides, rng)
    own, moments, captures = (
        groups.of_cell[rows],
        genes.moments[genes.chosen],
        groups.captures[: groups.n_control],
    )
    components = temporal_components(sample, moments)
    in_time = settings.length_scale or settings.period or not np.isnan(settings.sigma).all()
    clock = Clock() if in_time else Clock.of(captures, (moments.means - moments.mean) @ components)
    loadings = components if settings.shared_noise else np.eye(len(components))
    values: Floats = sample @ components
    if settings.shared_noise and len(rows) <= FEW_CELLS:
        values = held_out_scores(sample, own, moments, components)
    features = values if settings.shared_noise else sample
    priors, unknowns = _first_priors(features, own, clock.read(captures), settings)
    priors = replace(priors, rounding=rounding_noise(sample) @ loadings**2)
    design = design_of(features, device)

    def fit(start: Floats, fates: Floats, tree: Topology) -> Estimate:
        tick()
        return Estimate(
            design, own, replace(priors, kernel=replace(priors.kernel, tree=tree)), unknowns, start, fates
        )

    guides = [guide.mapped(lambda cells: np.flatnonzero(np.isin(rows, cells))) for guide in settings.guides]
    may_branch, is_told = settings.period is None and settings.n_lineages != 1, guides or settings.n_lineages
    links, known, sigma = capture_graph(values, own), priors.times.centres, priors.times.sigma
    phases = None if settings.period is None else 2 * np.pi * known / settings.period
    directions, margin = Directions.of(links, own, phases, rng), decisive(len(rows))
    start = directions.times(known, sigma)
    if features.shape == sample.shape:  # Genes may have independent noise, but their components do not.
        weights = design.new_tensor(first_precision(features, own))[:, None] if settings.shared_noise else 1
        times = priors.times.starting_at(start, own, unknowns.strays)
        first = Model.of(design * weights, own, replace(priors, times=times))
        if (plain := plain_start(first, start, not settings.shared_noise)) is not None:
            start, unknowns = plain, replace(unknowns, noise=False)
    fits = [fit(start, np.ones((len(rows), 1)), Topology())]
    if may_branch:
        # The genes of one branch differ less between captures, so they get more of a say.
        points = sample @ temporal_components(sample, moments, _BRANCH_POWER)
        if found := find_branches(points, fits[0].start, settings.n_lineages, guides):
            fits.append(fit(fits[0].start, *found))
    fits = fits[-1:] if is_told else fits

    homes = np.where(unknowns.strays[own], home_captures(links, own), own)
    have_moved = np.sum(np.abs(homes - own)) > margin and len(np.unique(homes)) == len(known)
    at_home = Directions.of(links, homes, phases, rng) if have_moved else None
    outward = directions.away_from_start(outward_leads(links, values, own)) if phases is None else None
    for way in filter(None, [at_home, outward]):
        others = [fit(way.times(known, sigma), one.fates, one.tree) for one in fits]
        if _merit(others, margin) > _merit(fits, margin) + margin:
            fits, directions = others, way

    best, rival = _choose(fits[0], fits[1], 0, margin) if len(fits) > 1 else (fits[0], None)
    while may_branch and not (is_told or rival) and (found := split_lineage(best, values)):
        # The graph did not see this fork, so it needs more from the likelihood.
        other = fit(best.start, *found)
        best, rival = _choose(best, other, margin, margin)
        if best is not other:
            break
    best.finish()
    return Pilot(rows, features @ best.rotation, loadings @ best.rotation, clock, directions, best, rival)


def _merit(fits: list[Estimate], margin: float) -> float:
    """Rate a start by its best fit. A fork has a price, or cells that stalled could pass for a lineage."""
    return max(one.evidence - margin * (one.tree.n_lineages > 1) for one in fits)


def _choose(fewer: Estimate, more: Estimate, least: float, margin: float) -> tuple[Estimate, Estimate | None]:
    """Take more lineages if they gain the `least` evidence. Up to a `margin` more, fewer stay a rival."""
    gain = more.evidence - fewer.evidence - least
    return (fewer, None) if gain < 0 else (more, fewer if gain < margin else None)


def _first_priors(
    features: Floats, groups: Ints, centres: Floats, settings: ModelSettings
) -> tuple[Priors, Unknowns]:
    gaps, given = np.gradient(centres), settings.sigma[: len(centres)]
    learned = np.isnan(given)
    usual = settings.period / 2 if settings.period else float(max(gaps.mean(), np.ptp(centres) / 4))
    kernel = Kernel(settings.length_scale or usual, settings.period)
    times = TimePrior(
        centres, np.where(learned, FIRST_SIGMA * gaps, given), settings.truncate, lattice(centres)
    )
    variances = VariancePrior.of(CaptureMoments.of(features, groups), centres, kernel)
    unknowns = Unknowns(
        learned, learned & settings.strays, not settings.length_scale, settings.shared_noise, gaps
    )
    return Priors(kernel, times, variances, settings.rank), unknowns


def sample_rows(groups: Ints, n_cells: int, rng: np.random.Generator) -> Ints:
    """Sample about `n_cells` of some that are sorted by group, giving small groups more than their share."""
    sizes = np.bincount(groups)
    chance = np.maximum(n_cells / len(groups), np.maximum(n_cells / (4 * len(sizes)), 1) / sizes)
    taken = rng.random(len(groups)) < chance[groups]
    taken[np.cumsum(sizes) - 1] = True
    return np.flatnonzero(taken)


def _sample(
    genes: GroupedGenes, groups: Groups, guides: Sequence[Guide], rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Choose the rows, and sort them by group and then by value, so that their order does not matter."""
    in_control = groups.of_cell < groups.n_control
    if any(not in_control[guide.end].any() for guide in guides):
        raise ValueError(
            "The lineages are those of the control, so each terminal state needs some of its cells."
        )
    order = np.argsort(groups.of_cell, kind="stable")[: in_control.sum()]
    guiding = [
        rng.permutation(cells[in_control[cells]])[:_GUIDING_CELLS]
        for g in guides
        for cells in (g.end, g.via, g.avoid)
    ]
    rows = np.unique(np.concatenate([order[sample_rows(groups.of_cell[order], PILOT_CELLS, rng)], *guiding]))
    sample = genes.centred(rows)
    order = np.lexsort([np.linalg.norm(sample, axis=1), groups.of_cell[rows]])
    return rows[order], sample[order]
