"""A fitted course, on which new cells can be placed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from timeflow.course.axis import Clock
from timeflow.numerics.arrays import Floats
from timeflow.trajectory.model import Prior, Trajectory
from timeflow.trajectory.topology import Topology

INTERVAL = (0.05, 0.95)
_DEGREES_OF_FREEDOM = 8


def robust_precision(misfit: Any, n_features: int) -> Any:
    """Give each cell the precision ``(ν + p) / (ν + misfit)``.

    That is its expectation under Student's t noise in p features (Lange et al. 1989). Shallow and damaged
    cells are noisier than others, and would else bend the profiles towards them.
    """
    return (_DEGREES_OF_FREEDOM + n_features) / (_DEGREES_OF_FREEDOM + misfit)


@dataclass(frozen=True)
class Course:
    """The `profiles` of the features at the nodes of a grid, and the prior of the control's captures.

    The first axis of `profiles`, `uncertainty` and `log_variances` holds the orderings that are in doubt.
    """

    clock_times: Floats
    clock_readings: Floats
    centres: Floats
    sigma: Floats
    truncate: float
    edges: Floats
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
        # Without a capture time, a cell is as likely to be anywhere.
        is_open = np.isnan(centres)
        sigma = np.where(is_open, np.inf, np.interp(centres, self.centres, self.sigma))
        fates = np.broadcast_to(self.shares, (len(features), len(self.shares)))
        prior = Prior(np.where(is_open, self.edges[0], centres), sigma, fates, self.truncate)
        trajectory = self.trajectory(tree)
        misfit = trajectory.place(features, prior).misfit
        placed = trajectory.place(features, prior, robust_precision(misfit, features.shape[1]), INTERVAL)
        summary = np.column_stack([placed.time, placed.sd, placed.quantiles])
        return clock.summary(summary), placed.fates, np.sqrt(misfit / self.usual_misfit)
