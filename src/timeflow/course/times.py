"""The distribution of the true times of each capture: a normal about its time, and strays anywhere.

``p_k(τ) = (1 − Σ_j w_kj) N(τ; k, σ_k²) + Σ_j w_kj N(τ; c_j, s_j²)``

The first term alone is the prior of Reid and Wernisch (2016). It ties the axis to the capture times. The
others lie on a lattice along the whole course, and hold the cells that stalled or ran ahead.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import ndtr

from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.numerics.groups import cross_counts, group_sums

TRUNCATE = 3.0
FIRST_SIGMA = 0.4  # In gaps between captures: adjacent ones overlap a little.
_POINTS_PER_GAP, _MOST_POINTS = 3, 64
_STRAYS = 0.01  # The share that is kept open for strays, however few were seen.
_MANY_STRAYS = 0.1
_MOST_STRAYS = 0.8  # The normal keeps the rest, since it alone ties the axis to the capture time.


@dataclass(frozen=True)
class TimePrior:
    """A normal about each group's centre, cut off at `truncate` times its `sigma`, and its share of `strays`.

    `strays` is groups × points of the `lattice`.
    """

    centres: Floats
    sigma: Floats
    truncate: float
    lattice: Floats = field(default_factory=lambda: np.zeros(0))
    strays: Floats = field(default_factory=lambda: np.zeros((1, 0)))

    @property
    def lower(self) -> Floats:
        """The start of each group's normal."""
        return self.centres - self.truncate * self.sigma

    @property
    def upper(self) -> Floats:
        """The end of each group's normal."""
        return self.centres + self.truncate * self.sigma

    @property
    def is_loose(self) -> bool:
        """Whether the learned normals are twice their usual width, and the last capture holds early cells."""
        is_wide = np.median(self.sigma / np.gradient(self.centres)) > 2 * FIRST_SIGMA
        reaches = self.lower[-1] < self.centres[0] or self.strays[-1].sum() > _MANY_STRAYS
        return bool(self.strays.any() and is_wide and reaches)

    def masses(self, edges: Floats) -> Floats:
        """Give the probability of each bin, groups × bins."""
        return self.normals(edges) + self.strays @ self.components(edges)

    def normals(self, edges: Floats) -> Floats:
        """Give the part of :meth:`masses` that is not of strays."""
        inside = np.clip(edges, self.lower[:, None], self.upper[:, None])
        return _normal_masses(inside, self.centres, self.sigma) * (1 - self.strays.sum(axis=1, keepdims=True))

    def components(self, edges: Floats) -> Floats:
        """Give the strays' distribution about each point of the lattice, points × bins."""
        spacing = np.gradient(self.lattice) if len(self.lattice) else self.lattice
        return _normal_masses(edges, self.lattice, spacing)

    def with_strays(self, counts: Floats | Ints, allowed: Mask) -> Self:
        """Take the strays of the `allowed` groups from `counts`, groups × points, beyond their normals.

        A last column counts the other cells. Half a cell less at each point, as in variational Bayes with a
        sparse Dirichlet prior, empties the points that hold none.
        """
        beyond = (self.lattice < self.lower[:, None]) | (self.lattice > self.upper[:, None])
        shares = beyond * np.maximum(counts[:, :-1] - 0.5, 0) / counts.sum(axis=1, keepdims=True)
        shares /= np.maximum(shares.sum(axis=1, keepdims=True) / _MOST_STRAYS, 1)
        return replace(
            self, strays=beyond * allowed[:, None] * ((1 - _STRAYS) * shares + _STRAYS / len(self.lattice))
        )

    def starting_at(self, times: Floats, groups: Ints, allowed: Mask) -> Self:
        """Count strays among first guesses of the cells' `times`."""
        nearest = np.abs(times[:, None] - self.lattice).argmin(axis=1)
        counts = cross_counts(groups, nearest, (len(self.centres), len(self.lattice) + 1))
        return self.with_strays(counts, allowed)

    def counts(self, likelihood: Floats, groups: Ints, edges: Floats) -> Floats:
        """Give the expected counts for :meth:`with_strays`, from a `likelihood` of cells × bins."""
        parts = np.column_stack(
            [
                likelihood @ self.components(edges).T * self.strays[groups],
                np.sum(likelihood * self.normals(edges)[groups], axis=1),
            ]
        )
        return group_sums(parts / (parts.sum(axis=1, keepdims=True) + TINY), groups, len(self.centres))


def lattice(captures: Floats) -> Floats:
    """Spread points from the first to the last of the sorted `captures`, as many in each gap."""
    n_gaps = len(captures) - 1
    steps = np.linspace(0, n_gaps, min(_POINTS_PER_GAP * n_gaps + 1, _MOST_POINTS))
    return np.interp(steps, np.arange(len(captures)), captures)


def _normal_masses(edges: Floats, centres: Floats, sd: Floats) -> Floats:
    masses = np.diff(ndtr((edges - centres[:, None]) / sd[:, None]))
    return masses / masses.sum(axis=1, keepdims=True)
