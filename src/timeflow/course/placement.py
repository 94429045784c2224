"""A fitted course, on which new cells can be placed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from timeflow.course.axis import Clock
from timeflow.course.times import TimePrior
from timeflow.numerics.arrays import Floats, Mask
from timeflow.ordering.tree.consensus import MAJORITY, ON_ROUTE
from timeflow.trajectory.model import Prior, Trajectory
from timeflow.trajectory.topology import Topology

INTERVAL = (0.05, 0.95)
DEGREES_OF_FREEDOM = 8


def robust_precision(misfit: Any, n_features: int) -> Any:
    """Give each cell the precision ``(ν + p) / (ν + misfit)``.

    That is its expectation under Student's t noise in p features (Lange et al. 1989). Shallow and damaged
    cells are noisier than others, and would else bend the profiles towards them.
    """
    return (DEGREES_OF_FREEDOM + n_features) / (DEGREES_OF_FREEDOM + misfit)


def informed_share(sd: Floats, sigma: Floats) -> Floats:
    """Give the share of its prior's variance that a cell's values remove. So far it follows the profiles."""
    return np.maximum(1 - (sd / sigma) ** 2, 0)


def widened(summary: Floats, sigma: Floats, edges: Floats, axis_sd: Floats) -> Floats:
    """Add the error of the axis, which has `axis_sd` at the `edges`, to each cell's summary."""
    mean, sd, lower, upper = summary.T
    error = informed_share(sd, sigma) * np.interp(mean, edges, axis_sd)
    reach = ndtri(INTERVAL[1]) * error
    below, above = (np.hypot(half, reach) - np.abs(half) for half in (mean - lower, upper - mean))
    return np.column_stack([mean, np.hypot(sd, error), lower - below, upper + above])


def open_fates(posterior: Floats, shares: Floats) -> tuple[Floats, Mask]:
    """Give the fates without the lineages' `shares` of the cells, so that they are equal while they are open.

    Also put each cell on its likeliest lineage, and on those that explain it nearly as well, however rare.
    """
    evidence = posterior.astype(np.float64) / shares
    masks = (evidence >= ON_ROUTE * evidence.max(axis=1, keepdims=True)) | (posterior > MAJORITY)
    return evidence / evidence.sum(axis=1, keepdims=True), masks


@dataclass(frozen=True)
class Course:
    """The `profiles` of the features at the nodes of a grid, and the prior of the control's captures.

    The first axis of `profiles`, `uncertainty` and `log_variances` holds the fits that are in doubt.
    """

    clock_times: Floats
    clock_readings: Floats
    centres: Floats
    sigma: Floats
    truncate: float
    lattice: Floats
    strays: Floats
    edges: Floats
    axis_sd: Floats
    shares: Floats
    profiles: Floats
    uncertainty: Floats
    log_variances: Floats
    usual_misfit: float

    @property
    def clock(self) -> Clock:
        """What turns times into the readings that the grid is in."""
        return Clock(self.clock_times, self.clock_readings)

    def trajectory(self, tree: Topology) -> Trajectory:
        """Give the model, in the clock's readings, whose curves are the profiles on a `tree` in time."""
        noise = np.exp(self.log_variances[:, 1:].astype(float))
        mean = self.profiles.reshape(len(noise), len(self.edges) - 1, len(self.shares), -1)
        uncertainty = (self.uncertainty / noise).sum(axis=2).reshape(mean.shape[:-1])
        return Trajectory(
            tree.retimed(self.clock.read), self.edges, mean, noise * np.eye(noise.shape[2]), uncertainty
        )

    def place(self, features: Floats, captures: Floats, tree: Topology) -> tuple[Floats, Floats, Floats]:
        """Give each cell's summary in time, its fates and its novelty. A capture time may be NaN."""
        clock = self.clock
        centres = clock.read(captures)
        if len(outside := clock.time(centres[(centres < self.edges[0]) | (centres > self.edges[-1])])):
            first, last = clock.time(self.edges[[0, -1]])
            raise ValueError(
                f"The capture time {outside.min():g} is outside the course, which runs from {first:.3g} to "
                f"{last:.3g}. Check the units, or pass capture_key=False."
            )
        known, kinds = np.unique(np.where(np.isnan(centres), np.inf, centres), return_inverse=True)
        timed = known[np.isfinite(known)]
        nearest = np.abs(timed[:, None] - self.centres).argmin(axis=1)
        sigma = np.interp(timed, self.centres, self.sigma)
        masses = TimePrior(timed, sigma, self.truncate, self.lattice, self.strays[nearest]).masses(self.edges)
        # Without a capture time, a cell is as likely to be anywhere.
        density, is_open = (
            np.vstack([masses / np.diff(self.edges), np.ones(masses.shape[1])]),
            np.full(len(kinds), np.inf),
        )
        fates = np.broadcast_to(self.shares, (len(features), len(self.shares)))
        prior = Prior(np.zeros(len(kinds)), is_open, fates, self.truncate, (density, kinds))
        trajectory = self.trajectory(tree)
        misfit = trajectory.place(features, prior).misfit
        placed = trajectory.place(features, prior, robust_precision(misfit, features.shape[1]), INTERVAL)
        summary = np.column_stack([placed.time, placed.sd, placed.quantiles])
        summary = widened(summary, np.r_[sigma, np.inf][kinds], self.edges, self.axis_sd)
        return clock.summary(summary), placed.fates, np.sqrt(misfit / self.usual_misfit)
