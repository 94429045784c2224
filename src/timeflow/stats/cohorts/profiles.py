"""Turn the summaries of samples into one smooth curve for each sample, lineage and measure.

A curve's expected value must not depend on the sample's number of cells, or else groups of large and of
small samples would differ. Only its variance does, and that is given beside it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_sums
from timeflow.trajectory.summary import N_BINS, Summary

GRID = np.arange(1, 100, 2) / 100
WIDTHS = np.array([0.025, 0.075, 0.2])
"""Markers are smoothed over the first. A broad, low change in abundance stands out only over the others."""
_GAPS = GRID - (np.arange(N_BINS)[:, None] + 0.5) / N_BINS
_ALL_WINDOWS = np.exp(-0.5 * (_GAPS / WIDTHS[:, None, None]) ** 2)  # widths × bins × times
_WINDOWS = _ALL_WINDOWS[0]
FEWEST_CELLS = 10
"""With fewer cells on a side, their own spread is no guide to the error of their mean."""
_PSEUDOCOUNT = 2  # With this, the logarithm of a Poisson count is unbiased to 0.06, whatever its mean.
_NO_CELLS = 1e-6  # Stands for none, so that an empty window has no weight and yet a finite variance.
# Samples that made a reference fit it better than others do, so differences among small shares of
# unplaced cells mean little. This much is added to each before the logarithm.
_UNPLACED_FLOOR = 0.02
_DECIDED = 0.8
_TINY = 1e-300


@dataclass(frozen=True)
class Profiles:
    """Samples × curves × times: `values`, and the variance that sampling cells gives them.

    `noise` is expected from all samples' cells, so weights made from it do not depend on the values.
    `own_noise` is at least that, and more where the sample's own cells show more: it keeps a few bright
    cells, or a count that is low by chance, from passing for a difference.
    """

    values: Floats
    noise: Floats
    own_noise: Floats
    cells: Floats  # the effective number behind each value
    supported: Mask  # curves × times: whether there are enough cells to test

    def part(self, curves: slice) -> Self:
        """Keep some curves."""
        return type(self)(*(array[..., curves, :] for array in vars(self).values()))

    @property
    def spread(self) -> Floats:
        """Each curve's variance among the samples, whatever its cause."""
        centre = np.average(self.values, axis=0, weights=1 / self.noise)
        return np.average((self.values - centre) ** 2, axis=(0, 2), weights=1 / self.noise)

    def averaged(self, units: Ints, weights: Floats) -> Self:
        """Give each unit the weighted mean of its samples, among which one with few cells counts for less."""
        if units.max() + 1 == len(units):
            return self

        def sums(terms: Floats) -> Floats:
            flat = group_sums(terms.reshape(len(units), -1), units, units.max() + 1)
            return flat.reshape(-1, *terms.shape[1:])

        parts = weights[:, None, None] / (self.spread[:, None] + self.noise)
        parts /= sums(parts)[units]
        noises = sums(parts**2 * self.noise), sums(parts**2 * self.own_noise)
        return type(self)(sums(parts * self.values), *noises, sums(self.cells), self.supported)


def abundance(summary: Summary, arms: Ints) -> Profiles:
    """Give the log₂ density of each lineage's cells along time, for each of the `WIDTHS` in turn.

    It is 0 for cells that are spread evenly. An interaction gets the first width alone: two effects that
    multiply at each time no longer do in a wide window's sum, which would pass for their interaction.
    """
    wholes, squared, parts = (
        summary.counts.sum(axis=2, keepdims=True),
        summary.squared_weights.sum(axis=0),
        [],
    )
    for windows in _ALL_WINDOWS[: 1 if arms.max() > 1 else None]:
        counts = summary.counts @ windows
        variance = np.einsum("lb,lbt->lt", squared, (windows - _usual(counts, wholes)[:, None]) ** 2)
        parts.append(vars(_log_shares(counts, variance + 1, wholes, arms, windows.mean(axis=0))))
    joined = {name: np.concatenate([part[name] for part in parts], axis=-2) for name in parts[0]}
    # A wide window would reach to times at which a lineage has no cells.
    return Profiles(**joined | {"supported": np.tile(parts[0]["supported"], (len(parts), 1))})


def undecided(summary: Summary) -> Mask:
    """Tell at which times each lineage shares its cells with others: where their weights are well below 1."""
    return summary.squared_weights.sum(axis=0) @ _WINDOWS < _DECIDED * (summary.counts.sum(axis=0) @ _WINDOWS)


def shares(summary: Summary, arms: Ints) -> Profiles:
    """Give the log₂ share of the cells without a time, and then of each lineage, as curves of one time."""
    counts, squared = (sums.sum(axis=2, keepdims=True) for sums in (summary.counts, summary.squared_weights))
    wholes = np.repeat(counts[:, :1], counts.shape[1], axis=1)
    wholes[:, 0, 0] = summary.cells
    squared[:, 0] = np.maximum(wholes[:, 0] - counts[:, 0], 0)
    counts[:, 0] = squared[:, 0] + _UNPLACED_FLOOR * wholes[:, 0]
    # A binomial sum of weights, each of 1 at most, varies less than a Poisson count of the same mean.
    variance = (squared.sum(axis=0) + 1) * np.maximum(1 - _usual(counts, wholes), 0.05)
    return _log_shares(counts, variance, wholes, arms, unit=1.0)


def _usual(counts: Floats, wholes: Floats) -> Floats:
    return np.maximum(counts.sum(axis=0), _TINY) / np.maximum(wholes.sum(axis=0), 1)


def _log_shares(
    counts: Floats, variance: Floats, wholes: Floats, arms: Ints, unit: Floats | float
) -> Profiles:
    """Give log₂(counts / wholes / unit), without the bias that the logarithm has for few cells.

    For a count k with the expected value λ, the logarithm of k / λ is taken as
    (1 + a/λ) · log((k + a) / (λ + a)) + 1 / 2(λ + a). That has a mean of 0 and a slope of 1 for any λ.
    `variance` is that of all samples' counts together.
    """
    usual, dispersion = _usual(counts, wholes), variance / (counts.sum(axis=0) + 1)
    observed, expected = counts / dispersion, np.maximum(usual * wholes / dispersion, _NO_CELLS)
    padded = expected + _PSEUDOCOUNT
    ratio = (observed + _PSEUDOCOUNT) / padded
    logarithm = padded / expected * np.log(ratio) + 0.5 / padded
    noise = 1 / expected / np.log(2) ** 2
    sides = _members(arms)
    found, awaited = (np.tensordot(sides, cells, 1) for cells in (counts, usual * wholes))
    supported = (found.max(axis=0) >= FEWEST_CELLS) & (awaited.min(axis=0) >= FEWEST_CELLS / 10)
    values = np.log2(usual / unit) + logarithm / np.log(2)
    # With this power, the error of a low count is that which its Poisson deviance implies.
    own_noise = noise / np.minimum(ratio, 1) ** (2 / 3)
    return Profiles(values, noise, own_noise, expected, supported)


def expression(summary: Summary, arms: Ints) -> Profiles:
    """Give each marker's mean along time, lineage by lineage.

    A sample is measured against all samples' mean in each narrow bin before it is smoothed. So cells that
    pile up on one side of a window, where a marker is higher, do not pass for a change in the marker.
    """
    measured = summary.measured[:, None, :, None]
    totals, scatter = (
        np.where(measured, sums.swapaxes(2, 3), 0) for sums in (summary.totals, summary.scatter)
    )
    counts = summary.counts[:, :, None] * measured
    pooled = totals.sum(axis=0) / np.maximum(counts.sum(axis=0), _TINY)
    excess = totals - counts * pooled
    near = np.maximum(_smoothed(summary.counts)[:, :, None] * measured, _TINY)
    deviation = _smoothed(excess) / near
    scatter = np.maximum(_smoothed(scatter + excess**2 / np.maximum(counts, _TINY)) - near * deviation**2, 0)

    # Kish's effective number of cells. The 0.1 keeps one cell in a window's far tail from counting as one.
    cells = np.maximum(near**2 / (summary.squared_weights @ _WINDOWS**2 + 0.1)[:, :, None], _NO_CELLS)
    freedom = (near * (1 - 1 / np.maximum(cells, 1))).sum(axis=0)
    # One cell's worth of the lineage's variance is added, for windows in which a marker happens to be flat.
    overall = scatter.sum(axis=(0, 3)) / np.maximum(freedom.sum(axis=2), _TINY)
    varies = (overall > 1e-12 * (pooled**2).max(axis=2))[..., None]
    variance = np.where(varies, (scatter.sum(axis=0) + overall[..., None]) / (freedom + 1), 1)
    own = np.maximum(scatter / near, variance)

    supported = varies & (np.tensordot(_members(arms), cells, 1).min(axis=0) >= FEWEST_CELLS)
    values = _smoothed(totals.sum(axis=0)) / near.sum(axis=0) + deviation
    shape = len(values), len(summary.lineages) * len(summary.markers), len(GRID)
    arrays = (array.reshape(shape) for array in (values, variance / cells, own / cells, cells))
    return Profiles(*arrays, supported=supported.reshape(shape[1:]))  # type: ignore[misc]


def _members(arms: Ints) -> Mask:
    return np.unique(arms)[:, None] == arms


def _smoothed(sums: Floats) -> Floats:
    return (sums.reshape(-1, N_BINS) @ _WINDOWS).reshape(*sums.shape[:-1], len(GRID))
