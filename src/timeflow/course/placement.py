"""A fitted course, on which new cells can be placed."""

from dataclasses import dataclass

import numpy as np
import torch

from timeflow.course.axis import Clock
from timeflow.course.model import GroupedCells, State, design_of
from timeflow.course.priors import TimePrior
from timeflow.course.variational import places
from timeflow.numerics.arrays import Floats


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

    def place(self, features: Floats, captures: Floats) -> tuple[Floats, Floats, Floats]:
        """Give each cell's summary in time, its fates and its novelty. A capture time may be NaN."""
        clock = Clock(self.clock_times, self.clock_readings)
        times, groups = np.unique(captures, return_inverse=True)
        centres = clock.read(times[~np.isnan(times)])
        if len(outside := clock.time(centres[(centres < self.edges[0]) | (centres > self.edges[-1])])):
            first, last = clock.time(self.edges[[0, -1]])
            raise ValueError(
                f"The capture time {outside[0]:g} is outside the course, which runs from {first:.3g} to "
                f"{last:.3g}. Check the units, or pass capture_key=False."
            )
        prior = TimePrior(centres, np.interp(centres, self.centres, self.sigma), self.truncate)
        # Without a capture time, a cell is as likely to be anywhere.
        masses = np.vstack([prior.masses(self.edges), np.diff(self.edges) / np.ptp(self.edges)])
        order = np.argsort(groups, kind="stable")
        cells = GroupedCells.of(
            design_of(features[order], "cpu"), groups[order], self.edges, masses, self.shares
        )
        state = State(*map(torch.as_tensor, (self.profiles, self.uncertainty, self.log_variances)))
        novelty = np.sqrt(cells.reweigh(state).numpy() / self.usual_misfit)
        placed, back = places(cells, state), np.argsort(order)
        return clock.summary(placed.summary[back]), placed.fates[back], novelty[back]
