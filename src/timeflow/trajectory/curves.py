"""Evaluate fitted curves on a grid, and say how much and when each one changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy.ndimage import convolve1d

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.trajectory.bins import CHUNK_VALUES, ROUNDING, Bins, bin_cells
from timeflow.trajectory.smoothness import choose_smoothness
from timeflow.trajectory.splines import BAND_Z, N_SPLINES, Basis, Splines, fit_splines
from timeflow.trajectory.topology import Topology

GRID_POINTS = 200
MIN_CELLS = 10
_PEAK_Z = 3  # A peak could lie at any of about 20 times, so this is its 95% level.
# A time is supported, and a cell is no stray, if this many cells lie within as many steps of the grid.
_NEAR = 5
# Cells multiply as they mature. So a thin start is a rare stage, and a thin end a tail of errors.
_THIN, _LONGEST_TAIL = 0.1, 0.01  # of the usual number of neighbours, and of all cells


@dataclass(frozen=True)
class Curves:
    """One row for each feature. The first three fields have one column for each time of a grid."""

    mean: Floats  # NaN before the first cell and after the last
    error: Floats  # the standard error of `mean`; NaN also in gaps without cells, where `mean` is straight
    supported: Mask  # whether several cells lie near; the fields below rest on these times only
    change: Floats  # the highest lower edge of the 95% band minus the lowest upper edge, or 0
    explained: Floats
    peak_time: Floats
    switch_time: Floats  # the steepest crossing of the level halfway between the lowest and the highest
    direction: Floats  # of that crossing: 1, −1, or 0 for a constant
    smoothness: Floats

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Join the curves of different features."""
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


def has_curve(time: Floats) -> bool:
    """Tell whether cells at these times are enough for a curve."""
    return len(time) >= MIN_CELLS and time.min() < time.max()


def without_strays(time: Floats, weights: Sequence[Floats]) -> tuple[Floats, dict[int, Floats]]:
    """Give cells × lineages weights, in which strays have none, and a grid for each lineage with a curve."""
    table, grids = np.zeros((len(time), len(weights)), order="F"), {}
    for lineage, own in enumerate(weights):
        if has_curve(times := time[rows := np.flatnonzero(own > 0)]):
            rows, times = rows[kept := ~stray_cells(times)], times[kept]
            table[rows, lineage], grids[lineage] = (
                own[rows],
                np.linspace(times.min(), times.max(), GRID_POINTS),
            )
    return table, grids


def tree_curves(
    time: Floats,
    values: Any,
    weights: Floats,
    rows: Ints,
    topology: Topology,
    grids: Mapping[int, Floats],
    n_splines: int = N_SPLINES,
    smoothness: float | None = None,
) -> dict[int, Curves]:
    """Fit the lineages that have `grids` and enough cells among `rows`, together with those they join."""
    curves: dict[int, Curves] = {}
    time, weights = time[rows], weights[rows]
    weights *= [has_curve(time[own > 0]) for own in weights.T]
    for root in topology.spanning(time, weights):
        if root.parent < 0 and (wanted := {own: grids[own] for own in root.lineages if own in grids}):
            joined = weights * np.isin(np.arange(weights.shape[1]), root.lineages)
            curves |= fit_curves(
                bin_cells(time, values, joined, rows, topology), wanted, n_splines, smoothness
            )
    return curves


def fit_curves(
    bins: Bins, grids: Mapping[int, Floats], n_splines: int = N_SPLINES, smoothness: float | None = None
) -> dict[int, Curves]:
    """Fit all features to one tree, and evaluate them on the evenly spaced `grids` of some lineages."""
    basis, n_features = Basis(bins.topology, n_splines), bins.mean.shape[1]
    n_blocks = min(n_features, -(-n_features * len(basis) * n_splines // CHUNK_VALUES))
    parts: dict[int, list[Curves]] = {lineage: [] for lineage in grids}
    for block in map(bins.of_features, np.array_split(np.arange(n_features), n_blocks)):
        if smoothness is None:
            splines, chosen = _fit_smoothly(block, basis)
        else:
            chosen = dict.fromkeys(bins.topology.lineages, np.full(block.mean.shape[1], smoothness))
            splines = fit_splines(block, basis, chosen)
        for lineage, grid in grids.items():
            parts[lineage].append(_evaluated(block, splines, chosen[lineage], lineage, grid))
    return {lineage: Curves.stack(own) for lineage, own in parts.items()}


def _fit_smoothly(bins: Bins, basis: Basis) -> tuple[Splines, dict[int, Floats]]:
    """Fit with the λ that each lineage calls for, and give those too."""
    choices = {
        own: choose_smoothness(bins.of_lineage(own), basis.n_splines) for own in bins.topology.lineages
    }
    likeliest = {lineage: choice.likeliest for lineage, choice in choices.items()}
    chosen = {lineage: choice.chosen for lineage, choice in choices.items()}
    splines, again = fit_splines(bins, basis, chosen, likeliest), np.zeros(bins.mean.shape[1], bool)
    for lineage, choice in choices.items():
        again |= (false := _false_peaks(bins, splines, lineage))
        chosen[lineage][false] = choice.straight
    if len(rows := np.flatnonzero(again)):
        stiff, closer = (
            {own: values[rows] for own, values in table.items()} for table in (chosen, likeliest)
        )
        lines = fit_splines(bins.of_features(rows), basis, stiff, closer)
        splines.coefficients[rows], splines.covariance[rows] = lines.coefficients, lines.covariance
        splines.misfit[:, rows] = lines.misfit
    return splines, chosen


def _evaluated(bins: Bins, splines: Splines, smoothness: Floats, lineage: int, grid: Floats) -> Curves:
    mean, error, supported = _drawn(bins, splines, lineage, grid)
    landmarks = _landmarks(grid[supported], mean[:, supported], error[:, supported])
    error[:, bins.gaps(grid, lineage)[0]] = np.nan
    weight = bins.weight * bins.on(lineage) / bins.weight[bins.on(lineage)].sum()
    level = weight @ bins.mean
    total = weight @ (bins.variance + (bins.mean - level) ** 2)
    explained = (total - weight @ splines.misfit) / np.where(total > (ROUNDING * level) ** 2, total, np.inf)
    return Curves(
        mean=mean,
        error=error,
        supported=np.tile(supported, (len(mean), 1)),
        explained=explained.clip(0, 1),
        smoothness=smoothness,
        **landmarks,
    )


def _drawn(bins: Bins, splines: Splines, lineage: int, grid: Floats) -> tuple[Floats, Floats, Mask]:
    """Give a lineage's curves and errors, which are NaN past its cells, and the times with cells near."""
    (first, last), step, own = bins.topology.span(lineage), grid[1] - grid[0], bins.on(lineage)
    inside = (grid > first - step) & (grid < last + step)
    mean, error = splines.predict(grid, lineage)
    # The ends of each gap are the times of cells, and between them a spline could swing anywhere.
    gap, before, after = bins.gaps(grid, lineage)
    (left, left_error), (right, right_error) = (splines.predict(ends, lineage) for ends in (before, after))
    mean[:, gap] = left + (right - left) * (grid[gap] - before) / (after - before)
    error[:, gap] = np.maximum(left_error, right_error)
    mean[:, ~inside] = error[:, ~inside] = np.nan

    near = np.abs(grid[:, None] - bins.time[own]) <= max(_NEAR * (last - first) / GRID_POINTS, step)
    cells_near = inside * (near @ (bins.weight**2 / bins.squared_weight)[own])
    # Very small data sets have few cells near any time.
    return mean, error, cells_near >= min(_NEAR, _THIN * cells_near.max())


def _false_peaks(bins: Bins, splines: Splines, lineage: int) -> Mask:
    """Find the curves with a peak that nowhere stand clearly above their lowest level.

    λ takes the scatter to be the same at all times, so a few counts where cells are few make a peak.
    The standard errors know better.
    """
    mean, error, supported = _drawn(
        bins, splines, lineage, np.linspace(*bins.topology.span(lineage), GRID_POINTS)
    )
    peaked = mean.max(axis=1) > mean[:, [0, -1]].max(axis=1) + ROUNDING * np.abs(mean).max(axis=1)
    lower, upper = (mean - _PEAK_Z * error)[:, supported], (mean + BAND_Z * error)[:, supported]
    return peaked & (lower.max(axis=1) <= upper.min(axis=1))


def _landmarks(time: Floats, mean: Floats, error: Floats) -> dict[str, Floats]:
    low, high = mean.min(axis=1), mean.max(axis=1)
    varies = high - low > ROUNDING * np.maximum(np.abs(low), np.abs(high))
    change = (mean - BAND_Z * error).max(axis=1) - (mean + BAND_Z * error).min(axis=1)

    excess = mean - ((low + high) / 2)[:, None]
    crosses = (excess[:, :-1] > 0) != (excess[:, 1:] > 0)
    slopes = np.diff(mean, axis=1) / np.diff(time)
    rows, steepest = np.arange(len(mean)), (np.abs(slopes) * crosses).argmax(axis=1)
    slope = np.where(varies, slopes[rows, steepest], np.nan)
    return {
        "change": np.maximum(change, 0) * varies,
        "peak_time": np.where(varies, time[mean.argmax(axis=1)], np.nan),
        "switch_time": np.where(change > 0, time[steepest] - excess[rows, steepest] / slope, np.nan),
        "direction": np.sign(np.nan_to_num(slope)),
    }


def stray_cells(time: Floats) -> Mask:
    """Flag cells with hardly a neighbour in time, and those that trail behind the last crowd."""
    window = 2 * _NEAR + 1
    place = np.minimum((time - time.min()) / np.ptp(time) * GRID_POINTS, GRID_POINTS - 1).astype(np.intp)
    counts = np.bincount(place, minlength=GRID_POINTS)
    near = convolve1d(counts, np.ones(window), mode="reflect")
    thin = _THIN * len(time) * window / GRID_POINTS
    # A window reaches back into the crowd, and a slice alone is noisy, so either may show a thin stretch.
    trailing = np.logical_and.accumulate((np.minimum(near, window * counts) < thin)[::-1])
    trailing &= np.cumsum(counts[::-1]) <= _LONGEST_TAIL * len(time)
    strays = ((near < min(_NEAR, thin)) | trailing[::-1])[place]
    return strays if np.ptp(time[~strays]) else np.zeros_like(strays)
