"""Estimate how a sample's staining differs from a reference's, whatever its mix of populations.

The reference is cut into small populations, and each cell of the sample joins the nearest. In every
population, a marker's quantiles q in the reference and q′ in the sample are taken to differ by

    q′ − q = h(q) + biology + sampling error,

where the smooth curve h is the staining, which all populations share. Biology has heavy tails, so a change in
a few populations does not bend the curve, and how many cells a population has decides only how precise its
quantiles are. The cells are moved by the curves, join populations again, and the fit is repeated.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from timeflow.batches.quantile_maps import QuantileMaps, Quantiles, SortedCells
from timeflow.graph.kmeans import kmeans
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.outliers import clip_outliers
from timeflow.numerics.rows import shuffled_rows

NOTABLE_SHIFT = 0.08
MIN_CELLS = 200

N_KNOTS = 16
N_POPULATIONS, CELLS_PER_POPULATION = 32, 40
_REFERENCE_CELLS, _KMEANS_CELLS, _SAMPLE_CELLS = 40_000, 8_000, 3_000
FEWEST_IN_POPULATION = 3
_MOST_ROUNDS = 20
# A sorted population that is rare in the reference has less, and a stained sample of one lineage has more.
LEAST_OVERLAP = 0.55
_CHANCE = 5.0  # The evidence for a curve that two samples of the same cells give.

# These are in marker ranges.
_SETTLED = 0.001
_LEAST_BIOLOGY = 0.005  # So that no population, however large, outweighs all the others.
# The prior's standard deviations for a curve's second differences, its first differences and its values.
_BEND, _TILT, _MOVE = 0.005, 0.03, 0.2

_FLATTEST = 0.2  # The least slope of a curve's inverse, which keeps it rising.


@dataclass(frozen=True)
class Partition:
    """Cuts the space of the markers by the nearest of some `centres`, in units of each marker's range."""

    low: Floats
    span: Floats
    centres: Floats

    @classmethod
    def of(cls, cells: Floats, n_centres: int) -> Self:
        """Run k-means on `cells`, which must be in random order."""
        low, high = np.quantile(cells, [0.001, 0.999], axis=0).astype(np.float32)
        span = np.where(high > low, high - low, np.float32(1))
        points = ((cells[:_KMEANS_CELLS] - low) / span).clip(0, 1)
        return cls(low, span, kmeans(points, max(n_centres, 1), np.random.default_rng(0), shuffled=True))

    @property
    def knots(self) -> Floats:
        """Even steps through each marker's range, markers × knots."""
        return self.low[:, None] + self.span[:, None] * np.linspace(0, 1, N_KNOTS)

    def closeness(self, cells: Floats) -> Floats:
        """Give minus half the squared distance to each centre, up to a constant for each cell.

        A blend of populations needs all of these, where an Index would give only the nearest.
        """
        closeness = (cells - self.low) @ (self.centres / self.span).T
        closeness -= (self.centres**2).sum(axis=1) / 2
        return closeness

    def assign(self, cells: Floats) -> Ints:
        """Find each cell's nearest centre."""
        return self.closeness(cells).argmax(axis=1)


@dataclass(frozen=True)
class Staining:
    """The `curves` that align a sample, and the straight line ``values · gain + offset`` nearest to them.

    `shift` is the root mean square of the move, in marker ranges, and positive if the sample is brighter.
    """

    curves: QuantileMaps
    gain: Floats
    offset: Floats
    shift: Floats

    def apply(self, cells: Floats) -> Floats:
        """Give an aligned copy of the sample's cells."""
        return self.curves.apply(cells)


@dataclass(frozen=True)
class StainedPopulations:
    """A reference: each marker's quantiles in each population of each stratum, and its floor or NaN.

    Strata, numbered from 0, are kinds of cells that are never compared with each other.
    """

    partition: Partition
    quantiles: Quantiles
    floors: Floats

    @classmethod
    def of(cls, cells: Floats, strata: Ints | None = None, *, most: int = N_POPULATIONS) -> Self:
        """Describe the reference's `cells`, in at `most` so many populations."""
        rows = shuffled_rows(cells, _REFERENCE_CELLS)
        cells = clip_outliers(cells[rows].astype(np.float32))
        strata = np.zeros_like(rows) if strata is None else strata[rows]
        affordable = len(cells) // (CELLS_PER_POPULATION * len(np.unique(strata)))
        partition = Partition.of(cells, min(most, affordable))
        n_centres, ranked = len(partition.centres), SortedCells(cells)
        groups = strata * n_centres + partition.assign(cells)
        return cls(partition, ranked.quantiles(groups, (strata.max() + 1) * n_centres), ranked.floors)

    def match(self, cells: Floats) -> Staining:
        """Estimate a sample's staining. With too few like cells, the shift is NaN and nothing moves."""
        cells = clip_outliers(cells[shuffled_rows(cells, _SAMPLE_CELLS)].astype(np.float32))
        enough = min(len(cells), self.quantiles.counts.sum()) >= MIN_CELLS
        if not enough or self.support(cells, curves := self.fit(cells)) < LEAST_OVERLAP:
            unmoved = np.outer([1, 0, np.nan], np.ones(cells.shape[1]))
            return Staining(QuantileMaps.identity(self.partition.knots), *unmoved)
        excess = (cells - curves.apply(cells)).astype(float)
        centred, mean = cells - cells.mean(axis=0, dtype=float), excess.mean(axis=0)
        variance = centred.var(axis=0)
        tilt = np.divide((centred * excess).mean(axis=0), variance, out=0 * mean, where=variance > 0)
        shift = np.copysign(np.sqrt((excess**2).mean(axis=0)), mean) / self.partition.span
        return Staining(curves, 1 - tilt, tilt * cells.mean(axis=0) - mean, shift)

    def fit(
        self, cells: Floats, strata: Ints | None = None, start: QuantileMaps | None = None
    ) -> QuantileMaps:
        """Fit the curves from all of `cells` to the reference's knots. `start` is a first guess."""
        knots, span, n_groups = self.partition.knots, self.partition.span[:, None], len(self.quantiles.counts)
        first_group = 0 if strata is None else strata * len(self.partition.centres)
        ranked = SortedCells(cells)
        at_floor = ranked.floors - self.floors
        curves = start or QuantileMaps.identity(knots)
        moves: Floats = np.zeros(knots.shape)
        for _ in range(_MOST_ROUNDS):
            # One more group takes the strata that the reference lacks.
            groups = np.minimum(first_group + self.partition.assign(curves.apply(cells)), n_groups)
            found, before = ranked.quantiles(groups, n_groups + 1), moves
            moves, evidence = self._regress(Quantiles(found.values[:, :-1], found.counts[:-1]), before)
            curves = _curves(knots, span * moves, at_floor)
            if np.sqrt(np.mean((moves - before) ** 2)) < _SETTLED:
                break
        return _curves(knots, span * moves * garrote(evidence, _CHANCE)[:, None], at_floor)

    def support(self, cells: Floats, curves: QuantileMaps) -> float:
        """Tell how well the sample's shape bears the `curves` out, from 0 to infinity.

        Any one population can be moved on to any other, but many cannot by chance. So this is the sample's
        spread over the length of its move, times the share of the reference's mix that it then has.
        """
        moved, span = curves.apply(cells), self.partition.span
        move, spread = np.mean(((moved - cells) / span) ** 2), (moved / span).var(axis=0).mean()
        expected = self.quantiles.counts.reshape(-1, len(self.partition.centres)).sum(axis=0)
        found = np.bincount(self.partition.assign(moved), minlength=len(expected))
        overlap = np.minimum(found / found.sum(), expected / expected.sum()).sum()
        return float(overlap * np.sqrt(spread / move)) if move > 0 else np.inf

    @cached_property
    def _basis(self) -> Floats:
        """Each knot's weight in the interpolation at each quantile, markers × groups × levels × knots."""
        low, span = self.partition.low[:, None, None], self.partition.span[:, None, None]
        places = ((self.quantiles.values - low) / span).clip(0, 1) * (N_KNOTS - 1)
        return np.maximum(1 - np.abs(places[..., None] - np.arange(N_KNOTS)), 0)

    def _regress(self, found: Quantiles, moves: Floats) -> tuple[Floats, Floats]:
        """Improve h, as its `moves` at the knots in marker ranges, by reweighted least squares.

        Also give each marker's evidence: the weighted sum of squares that its curve explains.
        """
        shared = np.minimum(found.counts, self.quantiles.counts) >= FEWEST_IN_POPULATION
        n_markers, span = len(moves), self.partition.span[:, None, None]
        if not shared.any():
            return np.zeros_like(moves), np.zeros(n_markers)
        gaps = ((found.values - self.quantiles.values) / span)[:, shared]
        sampling = (found.sampling_variance(self.quantiles) / span**2)[:, shared]
        basis = self._basis[:, shared].reshape(n_markers, -1, N_KNOTS)
        for _ in range(2):
            errors = gaps - (basis @ moves[..., None]).reshape(gaps.shape)
            weights = _robust_weights(errors, sampling, found.counts[shared])
            weighted = (basis * weights.reshape(n_markers, -1, 1)).transpose(0, 2, 1)
            scores = weighted @ gaps.reshape(n_markers, -1, 1)
            moves = np.linalg.solve(weighted @ basis + _PRIOR_PRECISION, scores)[..., 0]
        return moves, (moves * scores[..., 0]).sum(axis=1)


def garrote(evidence: Floats, chance: float) -> Floats:
    """Give the share of an estimate to keep: none if `chance` explains it, and nearly all far beyond that.

    This is the non-negative garrote, ``max(0, 1 − chance / evidence)`` (Breiman 1995).
    """
    return 1 - chance / np.maximum(evidence, chance)


def _robust_weights(errors: Floats, sampling: Floats, counts: Ints) -> Floats:
    """Weigh each quantile by its precision, and less where its marker or its whole population fits badly.

    The weights are those of Student's t. A population that is off in many markers is a foreign one.
    """
    votes = 1 + np.minimum(counts, CELLS_PER_POPULATION) // 5
    typical = np.median(np.repeat((errors**2).mean(axis=2), votes, axis=1), axis=1)
    variance = sampling + (_LEAST_BIOLOGY**2 + typical / 2)[:, None, None]
    misfit = (errors**2 / variance).mean(axis=2, keepdims=True)
    return 1 / (variance * (1 + misfit / 2) * (1 + misfit.mean(axis=0) / 2) ** 2)


def _curves(knots: Floats, moves: Floats, at_floor: Floats) -> QuantileMaps:
    """Invert h. A floor goes to the floor, and a knot that is too near the one before it is raised."""
    moves[:, 0] = np.where(np.isnan(at_floor), moves[:, 0], at_floor)
    ramp = _FLATTEST * (knots - knots[:, :1])
    return QuantileMaps(np.maximum.accumulate(knots + moves - ramp, axis=1) + ramp, knots)


def _prior_precision() -> Floats:
    spreads = {0: _MOVE * np.sqrt(N_KNOTS), 1: _TILT, 2: _BEND}
    rows = np.vstack([np.diff(np.eye(N_KNOTS), order, axis=0) / sd for order, sd in spreads.items()])
    return rows.T @ rows


_PRIOR_PRECISION = _prior_precision()
