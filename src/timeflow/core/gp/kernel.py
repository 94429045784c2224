"""The correlation of a profile between two pseudotimes, and a short basis that reproduces it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from timeflow.core.arrays import Floats

MAX_RANK = 128
_ANCHORS = 256
_GAPS_BEYOND = 3
_MIN_RANK = 8
_ROUNDING = 1e-13


@dataclass(frozen=True)
class Kernel:
    """Matérn-3/2: ``(1 + √3 r) exp(−√3 r)`` with ``r = |Δ| / length_scale``.

    With a period Ω, ``|Δ|`` becomes ``Ω/2 · |sin(πΔ/Ω)|``. That is the length of a chord of a circle,
    which keeps the kernel positive definite. With `landmarks`, Δ is read on :meth:`clock`.
    """

    length_scale: float
    period: float | None = None
    landmarks: Floats | None = None

    @classmethod
    def for_captures(cls, captures: Floats, length_scale: float | None, period: float | None) -> Self:
        """Fill in the length scale, if it is None, from the period or else from the sorted capture times."""
        if length_scale is not None:
            return cls(length_scale, period)
        if period is not None:
            return cls(period / 2, period)
        return cls(float(np.ptp(captures) / 4), landmarks=captures)

    def clock(self, times: Floats) -> Floats:
        """Map times halfway to an axis on which the sorted `landmarks` are evenly spaced.

        Experiments capture most often when things change fastest, so profiles may bend faster there.
        """
        if self.landmarks is None:
            return times
        even = np.linspace(self.landmarks[0], self.landmarks[-1], len(self.landmarks))
        # Cells stray past the first and last landmarks, so the pace there is kept up for a few more gaps.
        uneven, even = (
            np.r_[x[0] - _GAPS_BEYOND * (x[1] - x[0]), x, x[-1] + _GAPS_BEYOND * (x[-1] - x[-2])]
            for x in (self.landmarks, even)
        )
        return times + np.interp(times, uneven, even - uneven) / 2

    def __call__(self, left: Floats, right: Floats) -> Floats:
        """Correlate each time of `left` (rows) with each of `right` (columns)."""
        return self._correlate(self.clock(left), self.clock(right))

    def basis(self, times: Floats, weakest: float, rank: int | None = None) -> Floats:
        """Give ``B``, times × functions, such that ``B @ B.T`` is close to ``self(times, times)``.

        The functions are the `rank` leading eigenfunctions or, by default, those that each hold more than
        the share `weakest` of the variance. They are found on evenly spaced anchors, and extended to
        `times`, which are sorted, by Nyström's formula.
        """
        clock = self.clock(times)
        if self.period is None:
            anchors = np.linspace(clock[0], clock[-1], _ANCHORS)
        else:
            anchors = np.linspace(0, self.period, _ANCHORS, endpoint=False)
        values, vectors = np.linalg.eigh(self._correlate(anchors, anchors))
        shares = values / _ANCHORS
        rank = rank or max(np.sum(shares > weakest), _MIN_RANK)
        # Ties are kept together: on a circle, each sine needs its cosine.
        kept = shares > max(shares[-min(rank, MAX_RANK)] * (1 - 1e-6), _ROUNDING)
        return self._correlate(clock, anchors) @ (vectors[:, kept] / np.sqrt(values[kept]))

    def _correlate(self, left: Floats, right: Floats) -> Floats:
        gap = np.subtract.outer(left, right)
        if self.period is not None:
            gap = self.period / 2 * np.sin(np.pi * gap / self.period)
        scaled = np.sqrt(3) * np.abs(gap) / self.length_scale
        return (1 + scaled) * np.exp(-scaled)
