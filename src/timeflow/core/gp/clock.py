"""The axis on which the model measures time."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.interpolate import PchipInterpolator

from timeflow.core.arrays import Floats

_POINTS_PER_GAP = 64
_FAR = 1e4  # In gaps. No prior reaches this far.
_EVEN = 1.01


@dataclass(frozen=True)
class Clock:
    """A rising curve through some `times` and their `readings`. Without any, it reads time as it is."""

    times: Floats = field(default_factory=lambda: np.zeros(0))
    readings: Floats = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(cls, captures: Floats, means: Floats) -> Self:
        """Space the sorted `captures` as the changes between their `means` suggest.

        Experiments capture most often when cells change fastest. If change grows with the gap between two
        captures, the clock is time itself. If it does not, the clock spaces the captures evenly.
        """
        gaps = np.diff(captures)
        if gaps.max() < _EVEN * gaps.min():
            return cls()
        change = np.linalg.norm(np.diff(means, axis=0), axis=1)
        power = np.polyfit(np.log(gaps), np.log(change + 1e-30), 1)[0]
        return cls.with_power(captures, np.clip(np.rint(2 * power) / 2, 0, 1))

    @classmethod
    def with_power(cls, captures: Floats, power: float) -> Self:
        """Raise the gaps between the sorted `captures` to a `power`, and keep their range."""
        if power == 1:
            return cls()
        steps = np.r_[0, np.cumsum(np.diff(captures) ** power)]
        knots = captures[0] + np.ptp(captures) * steps / steps[-1]
        readings = np.interp(
            np.arange((len(knots) - 1) * _POINTS_PER_GAP + 1) / _POINTS_PER_GAP, np.arange(len(knots)), knots
        )
        times = PchipInterpolator(_extended(knots, knots), _extended(captures, captures))(readings)
        return cls(_extended(times, captures), _extended(readings, knots))

    def read(self, times: Floats) -> Floats:
        """Give the readings at some times."""
        return np.interp(times, self.times, self.readings) if len(self.times) else times

    def time(self, readings: Floats) -> Floats:
        """Give the times of some readings."""
        return np.interp(readings, self.readings, self.times) if len(self.times) else readings

    def spread(self, readings: Floats, sd: Floats) -> Floats:
        """Turn standard deviations about some readings into those of time."""
        return (self.time(readings + sd) - self.time(readings - sd)) / 2

    def summary(self, table: Floats) -> Floats:
        """Turn each row's mean, standard deviation and interval into times, keeping the cells' order."""
        if not len(self.times):
            return table
        mean, sd, lower, upper = table.T
        return np.column_stack([self.time(mean), self.spread(mean, sd), self.time(lower), self.time(upper)])


def _extended(values: Floats, knots: Floats) -> Floats:
    """Keep up the pace of the first and the last gap, since cells stray past both ends."""
    return np.r_[knots[0] - _FAR * (knots[1] - knots[0]), values, knots[-1] + _FAR * (knots[-1] - knots[-2])]
