"""The correlation of a profile between two places, and a short basis that reproduces it."""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.distance import cdist

from timeflow.core.arrays import Floats
from timeflow.core.gp.tree import Tree

MAX_RANK = 128
_FEWEST_ANCHORS, _MOST_ANCHORS, _ANCHORS_PER_LENGTH_SCALE = 48, 256, 16
_MIN_RANK = 8
_ROUNDING = 1e-13


@dataclass(frozen=True)
class Kernel:
    """Matérn-3/2: ``(1 + √3 r) exp(−√3 r)``, with ``r`` the distance on a `tree` over the `length_scale`.

    With a period Ω, times lie on a circle of diameter Ω/2, so that the distance is ``Ω/2 · |sin(πΔ/Ω)|``.
    """

    length_scale: float
    period: float | None = None
    tree: Tree = field(default_factory=Tree)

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
        n_anchors = int(min(wanted, max(_MOST_ANCHORS // len(self.tree), _FEWEST_ANCHORS // 2)))
        start = 0 if self.period else times[0]
        anchors = np.linspace(start, start + span, n_anchors, endpoint=not self.period)
        values, vectors = np.linalg.eigh(self(anchors, anchors))
        shares = values / len(values)
        rank = rank or max(np.sum(shares > weakest), _MIN_RANK * len(self.tree))
        # Ties are kept together: on a circle, each sine needs its cosine.
        kept = shares > max(shares[-min(rank, MAX_RANK, len(shares))] * (1 - 1e-6), _ROUNDING)
        return self(times, anchors) @ (vectors[:, kept] / np.sqrt(values[kept]))

    def _points(self, times: Floats) -> Floats:
        if self.period is None:
            return self.tree.points(times)
        angle = 2 * np.pi * times / self.period
        return self.period / 4 * np.column_stack([np.cos(angle), np.sin(angle)])
