"""The axis of the model: its clock, and the correlation of a profile between two places."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.spatial.distance import cdist

from timeflow.course.moments import ROUNDING
from timeflow.numerics.arrays import EPSILON, TINY, Floats
from timeflow.trajectory.topology import Topology

_POINTS_PER_GAP = 64
_FAR = 1e4  # In gaps. No prior reaches this far.
MAX_RANK = 128
_FEWEST_ANCHORS, _MOST_ANCHORS, _ANCHORS_PER_LENGTH_SCALE = 48, 256, 16
_MIN_RANK = 8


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
        if np.allclose(gaps / gaps[0], 1):
            return cls()
        change = np.linalg.norm(np.diff(means, axis=0), axis=1)
        power = np.polyfit(np.log(gaps), np.log(change + TINY), 1)[0]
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


@dataclass(frozen=True)
class Kernel:
    """Matérn-3/2: ``(1 + √3 r) exp(−√3 r)``, with ``r`` the distance on a `tree` over the `length_scale`.

    With a period Ω, times lie on a circle of diameter Ω/2, so that the distance is ``Ω/2 · |sin(πΔ/Ω)|``.
    """

    length_scale: float
    period: float | None = None
    tree: Topology = field(default_factory=Topology)

    def __call__(self, left: Floats, right: Floats) -> Floats:
        """Correlate each node at the times `left` (rows) with each at the times `right` (columns)."""
        scaled = np.sqrt(3) * cdist(self._points(left), self._points(right)) / self.length_scale
        return (1 + scaled) * np.exp(-scaled)

    def basis(self, times: Floats, weakest: float, rank: int | None = None) -> Floats:
        """Give ``B``, nodes × functions, such that ``B @ B.T`` is close to ``self(times, times)``.

        The functions are the `rank` leading eigenfunctions or, by default, those that each hold more than
        the share `weakest` of the variance. They are found on evenly spaced anchors, and extended to
        `times`, which are sorted, by Nyström's formula.
        """
        span = self.period or times[-1] - times[0]
        wanted = max(_ANCHORS_PER_LENGTH_SCALE * span / self.length_scale, 2 * (rank or 0), _FEWEST_ANCHORS)
        n_anchors = int(min(wanted, max(_MOST_ANCHORS // self.tree.n_lineages, _FEWEST_ANCHORS // 2)))
        start = 0 if self.period else times[0]
        anchors = np.linspace(start, start + span, n_anchors, endpoint=not self.period)
        values, vectors = np.linalg.eigh(self(anchors, anchors))
        shares = values / len(values)
        rank = rank or max(np.sum(shares > weakest), _MIN_RANK * self.tree.n_lineages)
        # Ties are kept together: on a circle, each sine needs its cosine.
        kept = shares > max(shares[-min(rank, MAX_RANK, len(shares))] * (1 - EPSILON), ROUNDING)
        return self(times, anchors) @ (vectors[:, kept] / np.sqrt(values[kept]))

    def _points(self, times: Floats) -> Floats:
        """Place the nodes, each time's lineages side by side, in a space with an axis for each branch.

        Lineages coincide until they part, and then drift apart. A kernel of this distance is a valid one,
        which that of the distance along the tree need not be.
        """
        if self.period is not None:
            angle = 2 * np.pi * times / self.period
            return self.period / 4 * np.column_stack([np.cos(angle), np.sin(angle)])
        leads_to, starts = self.tree.leads_to, np.array([segment.start for segment in self.tree])
        is_branch, n_lineages = ~leads_to.all(axis=1), self.tree.n_lineages
        since = np.maximum(times[:, None, None] - starts[is_branch], 0) * leads_to[is_branch].T
        return np.column_stack([np.repeat(times, n_lineages), since.reshape(len(times) * n_lineages, -1)])
