"""Place the other conditions of a time course on the control's, and measure their speed and lag.

A condition may take its own course. Most genes are taken to follow the control's profiles, and tell its
stage. Those that do not are found anew in each round, and their difference is taken out of the features.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from timeflow.course.axis import Clock
from timeflow.course.inference import Posterior
from timeflow.course.model import design_of
from timeflow.course.moments import GroupedGenes
from timeflow.course.pilot import PILOT_CELLS, Groups, ModelSettings, Pilot, sample_rows
from timeflow.course.placement import informed_share
from timeflow.course.profiles import GeneProfiles
from timeflow.course.registration import learn_strays
from timeflow.course.times import TimePrior
from timeflow.course.variational import places
from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.numerics.groups import group_means

_ROUNDS = 8


class Alignment(NamedTuple):
    """Each group's `prior`, the `offsets` of its features, and where it lies.

    It is `in_range` if the control has cells of its stage, and `overlaps` if it also looks like those.
    """

    prior: TimePrior
    offsets: Floats
    in_range: Mask
    overlaps: Mask


class Pace(NamedTuple):
    """Estimates of speed and lag, their standard errors and degrees of freedom, and what was counted."""

    estimate: Floats
    error: Floats
    freedom: float
    unit: str


def align(
    genes: GroupedGenes,
    profiles: GeneProfiles,
    grid: Floats,
    groups: Groups,
    pilot: Pilot,
    posterior: Posterior,
    settings: ModelSettings,
    rng: np.random.Generator,
) -> Alignment:
    """Align each condition by itself, so that none depends on another."""
    prior, n_control = posterior.model.priors.times, groups.n_control
    parts = [Alignment(prior, np.zeros((n_control, pilot.loadings.shape[1])), *np.ones((2, n_control), bool))]
    for condition in range(1, groups.conditions.max() + 1):
        own = np.flatnonzero(groups.conditions == condition)
        rows = np.flatnonzero(np.isin(groups.of_cell, own))
        rows = rows[np.argsort(groups.of_cell[rows], kind="stable")]
        rows = rows[sample_rows(groups.of_cell[rows] - own[0], PILOT_CELLS, rng)]
        cells = _Condition(genes, rows, groups.of_cell[rows] - own[0], profiles, grid)
        reach = partial(_in_range, captures=groups.captures[own], control=prior, clock=pilot.clock)
        parts.append(cells.align(pilot.loadings, posterior, settings.sigma[own], settings.strays, reach))
    priors, *others = zip(*parts, strict=True)
    joined: dict[str, Any] = {
        name: np.concatenate([vars(own)[name] for own in priors]) for name in ("centres", "sigma", "strays")
    }
    return Alignment(replace(prior, **joined), *map(np.concatenate, others))


def _in_range(stages: Floats, captures: Floats, control: TimePrior, clock: Clock) -> Mask:
    """Flag the captures of a condition at whose `stages` the control has cells.

    Profiles level off at their ends, so cells that have passed one look like some from the control's outer
    gap. A capture there has passed the end if the pace of the captures further in says so.
    """
    times, outside = clock.time(stages), np.zeros(len(stages), bool)
    # The start is the end with time reversed.
    for sign, end in ((-1, 0), (1, -1)):
        own, hours = sign * times[::sign], captures[::sign]
        reach = control.centres[end] + sign * control.sigma[end] * np.array([0.5, 1])
        (seen, foreseen), inner = sign * clock.time(reach), sign * clock.time(control.centres[end - sign])
        beyond = own > seen
        for capture in np.flatnonzero(np.maximum.accumulate(own) > inner):
            if len(known := np.flatnonzero(~outside[::sign][:capture])) > 1:
                beyond[capture] |= (
                    np.polyval(np.polyfit(hours[known], own[known], 1), hours[capture]) > foreseen
                )
        outside |= (np.cumsum(beyond) > 0)[::sign]
    return ~outside


def depth_response(logs: Floats) -> Floats:
    """Tell how each ``log(1 + x)`` changes with ``log x``: rare genes hardly, and abundant ones fully."""
    return -np.expm1(-np.maximum(logs, 0))


def common_shift(differences: Floats, response: Floats) -> Floats:
    """Give the part of some `differences`, … × genes, that a change of depth by their median would make.

    If a condition lacks some abundant genes, normalising by each cell's total raises all the others.
    """
    abundant = response >= np.median(response, axis=-1, keepdims=True)
    ratios = np.where(abundant, differences / (response + TINY), np.nan)
    return response * np.nanmedian(ratios, axis=-1, keepdims=True)


class _Condition:
    """The chosen genes of one condition's cells, beside the control's profiles."""

    def __init__(
        self, genes: GroupedGenes, rows: Ints, groups: Ints, profiles: GeneProfiles, grid: Floats
    ) -> None:
        self.values, self.groups, self.grid = genes.centred(rows), groups, grid
        level, self.means = genes.moments.mean[genes.chosen], group_means(self.values, groups)
        self.profiles = profiles.mean[genes.chosen] - level[:, None, None]
        self.uncertainty, self.noise = profiles.sd[genes.chosen] ** 2, profiles.variances[1, genes.chosen]
        scatter = np.maximum(group_means(self.values**2, groups) - self.means**2, self.noise)
        self.variance = scatter / np.bincount(groups)[:, None]
        self.response = group_means(depth_response(self.values + level), groups)

    def align(
        self,
        loadings: Floats,
        posterior: Posterior,
        sigma: Floats,
        strays: bool,
        in_range: Callable[[Floats], Mask],
    ) -> Alignment:
        """Alternate between the places and the genes that differ. A `sigma` of NaN is the control's."""
        model, state, groups = posterior.model, posterior.state.take([0]), self.groups
        control, shares, allowed = model.priors.times, model.priors.shares, np.isnan(sigma) & strays
        stages, expected = self._likeliest_stages(shares)
        prior = replace(control, centres=stages, sigma=np.ones(len(stages))).starting_at(
            stages[groups], groups, allowed
        )
        nearest, features = np.abs(model.times[:, None] - self.grid).argmin(axis=1), self.values @ loadings
        for _ in range(_ROUNDS):
            differences, differs = self._differences(expected, stages, shares, in_range(stages))
            spread = np.where(np.isnan(sigma), np.interp(stages, control.centres, control.sigma), sigma)
            prior, offsets = replace(prior, centres=stages, sigma=spread), differences @ loadings
            cells = posterior.cells(
                design_of(features - offsets[groups], model.basis.device), groups, prior, shares
            )
            if posterior.robust:
                cells.reweigh(state)
            likelihood, (summary, fates, _) = cells.likelihood(state), places(cells, state)
            weights = likelihood * prior.masses(model.edges)[groups]
            expected = np.add.reduce(
                [
                    group_means(weights * fate[:, None], groups) @ own[:, nearest].T
                    for fate, own in zip(fates.T, self.profiles.transpose(2, 0, 1), strict=True)
                ]
            )
            # A posterior mean is shrunk towards the centre by the share that the cell leaves to the prior.
            near = likelihood * prior.normals(model.edges)[groups]
            pull = np.bincount(groups, near @ model.times - near.sum(axis=1) * stages[groups])
            informed = np.bincount(groups, near.sum(axis=1) * informed_share(summary[:, 1], spread[groups]))
            stages = (stages + (pull / (informed + 1)).clip(-spread, spread)).clip(*self.grid[[0, -1]])
            prior, shares = (
                learn_strays(prior, likelihood, groups, model.edges, allowed),
                fates.mean(axis=0) + TINY,
            )
        weight = (self.profiles @ model.priors.shares).var(axis=1) / self.noise
        inside = in_range(prior.centres)
        return Alignment(prior, offsets, inside, inside & (differs @ weight < weight.sum() / 2))

    def _likeliest_stages(self, shares: Floats) -> tuple[Floats, Floats]:
        """Find the time at which most genes look like each group, under errors of Cauchy's distribution."""
        curves, best = (self.profiles @ shares).T, []
        uncertainty = (self.uncertainty @ shares).mean(axis=1)
        for mean, variance, response in zip(self.means, self.variance, self.response, strict=True):
            apart = mean - curves
            best.append(
                np.log(variance + uncertainty + (apart - common_shift(apart, response)) ** 2)
                .sum(axis=1)
                .argmin()
            )
        return self.grid[best], curves[best]

    def _differences(
        self, expected: Floats, stages: Floats, shares: Floats, inside: Mask
    ) -> tuple[Floats, Mask]:
        """Give what sets each group apart from its `expected` means, and flag the genes that do."""
        apart = self.means - expected
        shift = common_shift(apart, self.response)
        uncertainty = (self.uncertainty[:, np.searchsorted(self.grid[:-1], stages)] @ shares).T
        surprise, chance = (apart - shift) ** 2 / (self.variance + uncertainty), 1 / apart.size
        differs = surprise > stats.chi2.isf(chance, 1)
        always = surprise[inside].sum(axis=0) > stats.chi2.isf(chance, max(inside.sum(), 1))
        return np.where(differs | always, apart, shift), differs


def pace(stages: Floats, errors: Floats, captures: Floats, replicates: Ints, is_case: Floats) -> Pace:
    """Fit ``stage = speed × capture − lag`` to samples of a condition and of the control.

    Times count from the condition's first capture. Each sample has a `stage` on the control's axis,
    with the standard error that its cells leave.
    """
    control = ~is_case.astype(bool)
    # The control sets the scale, so any slight warp of the axis is taken out.
    known, place = np.unique(captures[control], return_inverse=True)
    warp = group_means(stages[control], place) - known
    stages = stages - np.interp(stages, np.sort(known + warp), warp)
    lines = np.column_stack([captures, -np.ones(len(captures))])

    sides = [[side & (replicates == r) for r in np.unique(replicates[side])] for side in (~control, control)]
    if len(sides[0]) > 1 and all(np.ptp(captures[own]) > 0 for owns in sides for own in owns):
        # A replicate that was followed through time may have a pace of its own.
        fits = [np.array([np.linalg.lstsq(lines[own], stages[own])[0] for own in owns]) for owns in sides]
        freedom = sum(len(own) - 1 for own in fits)
        variance = sum(((own - own.mean(axis=0)) ** 2).sum(axis=0) for own in fits) / freedom
        return Pace(
            fits[0].mean(axis=0), np.sqrt(variance * sum(1 / len(own) for own in fits)), freedom, "replicates"
        )

    # A capture of the condition is compared with the control's, so the errors of both count.
    times, place = np.unique(captures[~control], return_inverse=True)
    means = group_means(stages[~control], place)
    solver = np.linalg.pinv(lines := np.column_stack([times, -np.ones(len(times))]))
    estimate, reach = solver @ means, np.linalg.norm(solver, axis=1)
    n_case, n_control = (~control).sum() / len(times), control.sum() / len(known)
    within = ((stages[~control] - means[place]) ** 2).sum() + ((stages - captures)[control] ** 2).sum()
    share = 1 / n_case + 1 / n_control
    freedom = len(stages) - len(known) - 2
    if not freedom:
        return Pace(estimate, reach * np.sqrt(share * np.mean(errors**2)), np.inf, "cells")
    variance = (share * within + ((means - lines @ estimate) ** 2).sum()) / freedom
    # A few samples can lie close to a line by chance, but are never surer than their cells make them.
    return Pace(
        estimate,
        reach * np.sqrt(max(variance, share * np.mean(errors**2))),
        freedom,
        "samples",
    )


def interval_and_p(found: Pace, level: float) -> tuple[Floats, Floats]:
    """Give half of each estimate's interval, and the p-values of a speed of 1 and of no lag."""
    distribution = stats.t(found.freedom)
    statistic = np.abs(found.estimate - [1, 0]) / np.maximum(found.error, TINY)
    return distribution.ppf((1 + level) / 2) * found.error, 2 * distribution.sf(statistic)
