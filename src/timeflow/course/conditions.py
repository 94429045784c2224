"""Line the conditions of a time course up with its control, and measure their speed and lag."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.interpolate import CubicSpline
from scipy.spatial.distance import cdist

from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.groups import group_means

_POINTS_PER_GAP = 32
_ROUNDS = 20
_LEAST_SHARE = 1 / 6  # Of the variance that the cells imply. Set so that about 5% of equal conditions differ.


class Pace(NamedTuple):
    """Estimates of speed and lag, their standard errors and degrees of freedom, and what was counted."""

    estimate: Floats
    error: Floats
    freedom: float
    unit: str


def line_up(means: Floats, captures: Floats, conditions: Ints) -> tuple[Floats, Floats]:
    """Find the time at which the control, condition 0, looks like each group, from the groups' `means`.

    Also give what sets each condition apart at all times, such as the gene that was knocked out. Unlike a
    batch's offset, that cannot be read within captures, where it is mixed with the condition's lag.
    """
    is_control, shifts = conditions == 0, np.zeros((conditions.max() + 1, means.shape[1]))
    if is_control.all():
        return captures, shifts
    known = captures[is_control]
    spline = CubicSpline(known, means[is_control], bc_type="natural")
    knots = np.r_[2 * known[0] - known[1], known, 2 * known[-1] - known[-2]]
    times = np.interp(np.arange(0, len(knots) - 1, 1 / _POINTS_PER_GAP), np.arange(len(knots)), knots)
    inside = times.clip(known[0], known[-1])
    path = spline(inside) + (times - inside)[:, None] * spline(inside, 1)
    changes = np.diff(means[is_control], axis=0)
    aside = np.eye(means.shape[1]) - np.linalg.pinv(changes) @ changes
    # The search starts from no lag, with each condition's first capture where the control's is.
    first = np.unique(conditions, return_index=True)[1][1:]
    shifts[1:] = means[first] - spline(captures[first].clip(known[0], known[-1]))
    for _ in range(_ROUNDS):
        nearest = cdist(means - shifts[conditions], path).argmin(axis=1)
        residuals = means - path[nearest]
        shift = group_means(residuals, conditions)
        # Along the control's own changes, a shift is hard to tell from a lag. So it is shrunk by how far the
        # groups agree on one in the other directions.
        scatter = group_means(np.sum((residuals @ aside) ** 2, axis=1), conditions)
        r_squared = np.sum((shift @ aside) ** 2, axis=1) / (scatter + 1e-30)
        shifts[1:] = (shift @ aside + r_squared[:, None] ** 2 * (shift - shift @ aside))[1:]
    return np.where(is_control, captures, times[nearest]), shifts


def pace(stages: Floats, errors: Floats, captures: Floats, replicates: Ints, is_case: Floats) -> Pace:
    """Fit ``stage = first − lag + speed × (capture − first)`` to samples of a condition and of the control.

    Each sample has a `stage` on the control's axis, with the standard error that its cells leave.
    """
    control, first = ~is_case.astype(bool), captures[is_case.astype(bool)].min()
    # The control sets the scale, so any slight warp of the axis is taken out.
    known, place = np.unique(captures[control], return_inverse=True)
    warp = group_means(stages[control], place) - known
    stages = stages - np.interp(stages, np.sort(known + warp), warp)
    lines = np.column_stack([captures - first, -np.ones(len(captures))])
    elapsed = stages - first

    sides = [[side & (replicates == r) for r in np.unique(replicates[side])] for side in (~control, control)]
    if len(sides[0]) > 1 and all(np.ptp(captures[own]) > 0 for owns in sides for own in owns):
        # A replicate that was followed through time may have a pace of its own.
        fits = [np.array([np.linalg.lstsq(lines[own], elapsed[own])[0] for own in owns]) for owns in sides]
        freedom = sum(len(own) - 1 for own in fits)
        variance = sum(((own - own.mean(axis=0)) ** 2).sum(axis=0) for own in fits) / freedom
        return Pace(
            fits[0].mean(axis=0), np.sqrt(variance * sum(1 / len(own) for own in fits)), freedom, "replicates"
        )

    # A capture of the condition is compared with the control's, so the errors of both count.
    times, place = np.unique(captures[~control], return_inverse=True)
    means = group_means(elapsed[~control], place)
    solver = np.linalg.pinv(lines := np.column_stack([times - first, -np.ones(len(times))]))
    estimate, reach = solver @ means, np.linalg.norm(solver, axis=1)
    n_case, n_control = (~control).sum() / len(times), control.sum() / len(known)
    within = ((elapsed[~control] - means[place]) ** 2).sum() + ((stages - captures)[control] ** 2).sum()
    share = 1 / n_case + 1 / n_control
    freedom = len(stages) - len(known) - 2
    if not freedom:
        return Pace(estimate, reach * np.sqrt(share * np.mean(errors**2)), np.inf, "cells")
    variance = (share * within + ((means - lines @ estimate) ** 2).sum()) / freedom
    # The errors of adjacent captures are alike, so a few can lie too close to a line.
    return Pace(
        estimate,
        reach * np.sqrt(max(variance, share * np.mean(errors**2) * _LEAST_SHARE)),
        freedom,
        "samples",
    )


def interval_and_p(found: Pace, level: float) -> tuple[Floats, Floats]:
    """Give half of each estimate's interval, and the p-values of a speed of 1 and of no lag."""
    distribution = stats.t(found.freedom)
    statistic = np.abs(found.estimate - [1, 0]) / np.maximum(found.error, 1e-300)
    return distribution.ppf((1 + level) / 2) * found.error, 2 * distribution.sf(statistic)
