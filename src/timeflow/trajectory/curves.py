"""Evaluate fitted curves on a grid, and say how much and when each one changes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from scipy.ndimage import convolve1d

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.trajectory.splines import BAND_Z, N_SPLINES, Bins, fit_splines

GRID_POINTS = 200
_BLOCK_VALUES = 500_000
_PEAK_Z = 3  # A peak could lie at any of about 20 times, so this is its 95% level.
# A time is supported if this many cells lie within this share of the span from it.
_SUPPORT_CELLS, _SUPPORT_REACH = 5, 0.025
_SLICES, _WINDOW = 200, 11  # A cell's neighbours in time are those within 2.5% of the span.
_FEWEST_CELLS = 5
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


def fit_curves(
    bins: Bins, grid: Floats, n_splines: int = N_SPLINES, smoothness: float | None = None
) -> Curves:
    """Fit all features of `bins`, and evaluate them on an evenly spaced `grid`."""
    first, last = bins.span
    step = grid[1] - grid[0]
    inside = (grid > first - step) & (grid < last + step)
    gap = bins.in_gap(grid)
    # The ends of each gap are the times of cells, and between them a spline could swing anywhere.
    after = np.searchsorted(bins.time, grid[gap])
    before_gap, after_gap = bins.time[after - 1], bins.time[after]
    across = (grid[gap] - before_gap) / (after_gap - before_gap)
    near = (np.abs(grid[:, None] - bins.time) <= max(_SUPPORT_REACH * (last - first), step)) & inside[:, None]
    cells_near = near @ (bins.weight**2 / bins.squared_weight)
    # Very small data sets have few cells near any time.
    supported = cells_near >= min(_SUPPORT_CELLS, cells_near.max() / 10)

    def fit(features: Ints, straight: bool) -> Curves:
        chosen = replace(bins, mean=bins.mean[:, features], variance=bins.variance[:, features])
        splines = fit_splines(chosen, n_splines, smoothness, straight=straight)
        mean, error = splines.predict(grid)
        if gap.any():
            (left, left_error), (right, right_error) = splines.predict(before_gap), splines.predict(after_gap)
            mean[:, gap], error[:, gap] = left + (right - left) * across, np.maximum(left_error, right_error)
        landmarks = _landmarks(grid[supported], mean[:, supported], error[:, supported])
        mean[:, ~inside] = error[:, ~inside | gap] = np.nan
        return Curves(
            mean=mean,
            error=error,
            supported=np.tile(supported, (len(mean), 1)),
            explained=splines.explained,
            smoothness=splines.smoothness,
            **landmarks,
        )

    parts = []
    n_features = bins.mean.shape[1]
    for block in np.array_split(np.arange(n_features), -(-n_features * n_splines**2 // _BLOCK_VALUES)):
        parts.append(curves := fit(block, straight=False))
        if smoothness is None and (false := _false_peaks(curves, inside, supported)).any():
            lines = fit(block[false], straight=True)
            for field in fields(Curves):
                getattr(curves, field.name)[false] = getattr(lines, field.name)
    return Curves.stack(parts)


def _false_peaks(curves: Curves, inside: Mask, supported: Mask) -> Mask:
    """Find the curves with a peak that nowhere stand clearly above their lowest level.

    λ takes the scatter to be the same at all times, so a few counts where cells are few make a peak.
    The standard errors know better.
    """
    drawn, mean, error = curves.mean[:, inside], curves.mean[:, supported], curves.error[:, supported]
    peaked = drawn.max(axis=1) > drawn[:, [0, -1]].max(axis=1)
    return peaked & (np.fmax.reduce(mean - _PEAK_Z * error, 1) <= np.fmin.reduce(mean + BAND_Z * error, 1))


def _landmarks(time: Floats, mean: Floats, error: Floats) -> dict[str, Floats]:
    low, high = mean.min(axis=1), mean.max(axis=1)
    varies = high - low > 1e-9 * np.maximum(np.abs(low), np.abs(high))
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
    place = np.minimum((time - time.min()) / np.ptp(time) * _SLICES, _SLICES - 1).astype(np.intp)
    counts = np.bincount(place, minlength=_SLICES)
    near = convolve1d(counts, np.ones(_WINDOW), mode="reflect")
    thin = _THIN * len(time) * _WINDOW / _SLICES
    # A window reaches back into the crowd, and a slice alone is noisy, so either may show a thin stretch.
    trailing = np.logical_and.accumulate((np.minimum(near, _WINDOW * counts) < thin)[::-1])
    trailing &= np.cumsum(counts[::-1]) <= _LONGEST_TAIL * len(time)
    strays = ((near < min(_FEWEST_CELLS, thin)) | trailing[::-1])[place]
    return strays if np.ptp(time[~strays]) else np.zeros_like(strays)
