"""Fit pyGAM's penalised cubic spline to many features at once, along a line or a tree.

With pyGAM's basis B and second-difference penalty P, a feature's coefficients minimise
``Σ w (y − Bβ)² + λ β'Pβ`` (Eilers and Marx 1996).

Each segment of a tree has such a spline. A branch starts at its parent's last value, and the second
difference across the fork is penalised as its others are. Each lineage has a λ, and a shared segment takes
the greatest, since each of them suits a curve that includes this segment.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse
from scipy.interpolate import BSpline

from timeflow.numerics.arrays import Floats, Ints
from timeflow.trajectory.bins import ROUNDING, Bins
from timeflow.trajectory.topology import Topology

N_SPLINES = 20
BAND_Z = 1.96  # standard errors on each side of a 95% band
DEGREE = 3


class Basis:
    """The splines of a `topology`. A segment's knots are those that `n_splines` give its longest lineage."""

    def __init__(self, topology: Topology, n_splines: int = N_SPLINES) -> None:
        self.topology, self.n_splines = topology, n_splines
        self._spans = np.array([np.ptp([topology.span(own) for own in s.lineages]) for s in topology])
        self._steps = self._spans / (n_splines - DEGREE)
        lengths = np.array([segment.end - segment.start for segment in topology]) / self._steps
        self._sizes = np.ceil(lengths - ROUNDING).clip(min=1).astype(np.intp) + DEGREE
        firsts, unit = np.cumsum(self._sizes) - self._sizes, np.eye(self._sizes.sum())

        bends = [np.diff(own, 2, axis=0) for own in np.split(unit, firsts[1:])]
        # A branch's first coefficient follows from the others, since it starts where its parent ends.
        rules, free = unit.copy(), np.ones(len(unit), bool)
        for index, (branch, step) in enumerate(zip(topology, self._steps, strict=True)):
            if branch.parent >= 0:
                times = branch.start + step * np.array([-1, 0, 0, 1])
                before, end, start, after = self._apart(np.repeat([branch.parent, index], 2), times)
                bends[index] = np.vstack([bends[index], before - end - start + after])
                rules[firsts[index]], free[firsts[index]] = start - end, False
        self._joined = linalg.inv(rules)[:, free]
        self._penalties = np.array([(own @ self._joined).T @ (own @ self._joined) for own in bends])
        band, used = np.tril(np.triu(np.ones_like(unit), -DEGREE), DEGREE), np.abs(self._joined) > ROUNDING
        self.overlaps = np.nonzero(used.T @ band @ used)
        """The pairs of splines that can both matter at one place."""

    def __len__(self) -> int:
        return self._joined.shape[1]

    def at(self, segments: Ints, time: Floats) -> Floats:
        """Give times × splines. Past its knots, a segment's spline goes on straight."""
        return self._apart(segments, time) @ self._joined

    def along(self, lineage: int, time: Floats) -> Floats:
        """Give times × splines on the way to a lineage's end."""
        return self.at(self.topology.segments_at(lineage, time), time)

    def products(self, table: Floats) -> Floats:
        """Multiply the columns of each of the `overlaps`."""
        return table[:, self.overlaps[0]] * table[:, self.overlaps[1]]

    def penalty(self, smoothness: dict[int, Floats]) -> Floats:
        """Give λP for each feature, from the λ of each lineage as if it were alone."""
        # A second difference stands for the square of the curvature times the cube of the knots' distance.
        stiffness = {
            own: values * np.ptp(self.topology.span(own)) ** DEGREE for own, values in smoothness.items()
        }
        stiffest = np.array([np.max([stiffness[own] for own in s.lineages], axis=0) for s in self.topology])
        return np.tensordot(stiffest.T / self._spans**DEGREE, self._penalties, 1)

    def _apart(self, segments: Ints, time: Floats) -> Floats:
        table = np.zeros((len(time), self._sizes.sum()))
        for index in np.unique(segments):
            rows, size, first = segments == index, self._sizes[index], self._sizes[:index].sum()
            place = (time[rows] - self.topology.segments[index].start) / self._steps[index]
            splines = BSpline.construct_fast(np.arange(-DEGREE, size + 1.0), np.eye(size), DEGREE)
            inside = place.clip(0, size - DEGREE)
            table[rows, first : first + size] = splines(inside) + (place - inside)[:, None] * splines(
                inside, 1
            )
        return table


@dataclass(frozen=True)
class Splines:
    """A fitted curve for each feature."""

    basis: Basis
    coefficients: Floats  # features × splines
    covariance: Floats  # features × the basis's overlaps
    misfit: Floats  # bins × features: the cells' mean squared distance from the curve

    def predict(self, time: Floats, lineage: int = 0) -> tuple[Floats, Floats]:
        """Give the curves and their standard errors, features × times."""
        splines = self.basis.along(lineage, time)
        variance = self.covariance @ self.basis.products(splines).T
        return self.coefficients @ splines.T, np.sqrt(np.maximum(variance, 0))


def fit_splines(
    bins: Bins, basis: Basis, smoothness: dict[int, Floats], closer: dict[int, Floats] | None = None
) -> Splines:
    """Fit each feature with its λ on each lineage. The band also holds the curve at the `closer` λ."""
    splines, penalty = basis.at(bins.segment, bins.time), basis.penalty(smoothness)
    total_weight, n_cells = bins.weight.sum(), bins.effective_cells
    weighted, products = bins.weight[:, None] * splines, sparse.csr_array(basis.products(splines))
    left, right = basis.overlaps
    level = bins.weight @ bins.mean / total_weight
    centred = bins.mean - level
    gram, scores = splines.T @ weighted, (centred.T @ weighted)[..., None]
    inverse = np.linalg.inv(gram + penalty)
    coefficients = (inverse @ scores)[..., 0]

    misfit = bins.variance + (centred - splines @ coefficients.T) ** 2
    leverage = products @ inverse[:, left, right].T
    noise = bins.weight @ misfit / np.maximum(n_cells - bins.weight @ leverage, 1)
    # The penalty's term allows for the bias of smoothing (Nychka 1988).
    scatter = penalty * noise[:, None, None]
    # A sandwich estimate, so that the band follows the scatter at each time. A curve is drawn towards
    # lone cells, and their leverage gives back the scatter that this hides.
    hidden = leverage * noise * (n_cells / total_weight * bins.squared_weight / bins.weight)[:, None]
    scatter[:, left, right] += ((products.T * bins.squared_weight) @ (misfit + hidden)).T
    covariance = (inverse @ scatter @ inverse)[:, left, right]
    if closer:
        # Ripples that were smoothed away may be real: (a + b)² ≤ 2a² + 2b².
        rows = np.any([closer[own] < smoothness[own] for own in closer], axis=0)
        less = basis.penalty({own: values[rows] for own, values in closer.items()})
        rippled = np.linalg.solve(gram + less, scores[rows])[..., 0]
        covariance[rows] += 2 * basis.products((rippled - coefficients[rows]) / BAND_Z)
    return Splines(basis, coefficients + level[:, None], covariance, misfit)
