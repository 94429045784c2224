"""Test whether features differ between one lineage and the others, and whether they foretell it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_means
from timeflow.stats.genes.score_tests import Measurements, Sample, smooth_test
from timeflow.stats.genes.trends import STAGES, effect, waves

MIN_CELLS = 10  # on each side of a comparison, in each stage
_SLIP = 2  # Times on different branches may be out of step by this many stages.
_MOST_STRETCH = 1.25  # With more, a lineage that ends early would be compared with mature cells.
_STRAYS = 0.02  # The share of cells that may lie before a branch's start, or after its end.
_ONSET_SHARE = 0.25  # of the greatest difference


@dataclass(frozen=True)
class Fork:
    """A lineage's cells and those that have left it, in matching stages. Stage 0 is the trunk."""

    rows: Ints
    own: Mask
    stage: Ints
    times: Floats  # the branch point, and then the mean time of the lineage's cells in each later stage

    @classmethod
    def of(cls, data: Measurements, time: Floats, masks: Mask, lineage: int) -> Self | None:
        """Stage the cells, unless a side has too few. `masks` is cells × lineages."""
        own, rest = masks[:, lineage], masks.any(axis=1) & ~masks[:, lineage]
        if not rest.any():
            return None
        start = float(np.quantile(time[rest], _STRAYS, method="lower"))
        parted = ~masks.all(axis=1) & (time >= start)
        progress = _progress(time, masks, lineage, start)
        sides = (own & parted, rest & parted & (progress <= 1 + 1 / STAGES), own & ~parted)
        parts = [data.thinned(np.flatnonzero(cells), time) for cells in sides]
        if min(map(len, parts[:2])) < MIN_CELLS:
            return None
        rows, later = np.concatenate(parts), np.concatenate(parts[:2])
        stage = np.zeros(len(rows), np.intp)
        stage[: len(later)] = 1 + _stages(progress[later], own[later])
        times = group_means(time[parts[0]], stage[: len(parts[0])] - 1)
        return cls(rows, own[rows], stage, np.r_[start, times])


@dataclass(frozen=True)
class Divergence:
    """How each feature differs from the other lineages."""

    p_value: Floats
    score: Floats  # a signed z-score
    effect: Floats  # in the stage where the difference is clearest
    onset: Floats


def divergence(data: Measurements, fork: Fork) -> Divergence:
    """Compare the two sides of a fork, stage by stage."""
    side, n_stages = fork.own.astype(np.float64), len(fork.times)
    in_stage = np.eye(n_stages)[fork.stage]
    # Lineages drift apart, so the first shape that is tested is a ramp. All are 0 in the trunk.
    shapes = np.sin(np.outer(np.linspace(0, np.pi, n_stages), np.arange(n_stages - 1) + 0.5))

    def columns(target: Floats) -> Floats:
        return target[:, None] * shapes[fork.stage]

    sample = Sample(data, fork.rows, in_stage)
    fit = sample.fit(columns(side))
    difference, n_cells = fit.coefficients @ shapes.T, np.maximum(np.array([side, 1 - side]) @ in_stage, 1)
    pooled, share = fit.null[:, :n_stages], n_cells[0] / n_cells.sum(axis=0)
    levels = np.array([pooled + (1 - share) * difference, pooled - share * difference])
    if not in_stage[:, 0].any():
        levels[..., 0] = levels[..., 1]
    errors = fit.error[:, None] * np.sqrt(len(side) / n_cells[:, None])

    clear = np.sign(difference) * np.maximum(np.abs(difference) - _timing_tolerance(levels, errors), 0)
    z = np.einsum("gij,gj->gi", fit.precision_root, clear @ np.linalg.pinv(shapes).T)
    z[np.isnan(fit.z)] = np.nan
    error, features = np.hypot(*errors), np.arange(len(z))
    peak = 1 + np.abs(clear / np.where(error > 0, error, np.inf))[:, 1:].argmax(axis=1)
    sign = np.sign(difference[features, peak])
    shown = np.log1p(np.maximum(levels, 0)) if sample.counted else levels  # as curves show them
    return Divergence(
        p_value=np.maximum(smooth_test(z), sample.held_out_p(side, columns)),
        score=sign * np.sqrt(np.nansum(z**2, axis=1)),
        effect=effect(
            levels[0, features, peak], levels[1, features, peak], n_cells.min(axis=0)[peak], sample.counted
        ),
        onset=_onset(fork.times, sign[:, None] * (shown[0] - shown[1]), peak),
    )


def lean(data: Measurements, time: Floats, masks: Mask, lineage: int, fate: Floats) -> tuple[Floats, Floats]:
    """Correlate features with the probability of a `fate` among undecided cells of the same time and branch.

    Give the p-values and the partial correlations, which are NaN if there is nothing to test.
    """
    rows = data.thinned(np.flatnonzero(masks[:, lineage] & (masks.sum(axis=1) > 1)), time)
    if len(rows) < 2 * MIN_CELLS:
        unknown = np.full(data.values.shape[1], np.nan)
        return unknown, unknown
    _, branch = np.unique(masks[rows].sum(axis=1), return_inverse=True)
    sample = Sample(data, rows, np.hstack([np.eye(branch.max() + 1)[branch], waves(time[rows])]))
    z = sample.fit(fate[rows, None]).z
    p = np.maximum(smooth_test(z), sample.held_out_p(fate[rows], lambda proxy: proxy[:, None]))
    return p, z[:, 0] / np.sqrt(len(rows))


def _progress(time: Floats, masks: Mask, lineage: int, start: float) -> Floats:
    """Scale time from 0 at the branch point to 1 at the end of each cell's lineages.

    Lengths that differ far more than speeds do mean that one lineage ends earlier, and are not evened out.
    """
    lengths = np.array([np.quantile(time[cells], 1 - _STRAYS) for cells in masks.T]) - start
    own = max(lengths[lineage], np.finfo(np.float32).tiny)
    lengths = np.clip(lengths, own / _MOST_STRETCH, own * _MOST_STRETCH)
    length = np.where(masks[:, lineage], own, masks @ lengths / np.maximum(masks.sum(axis=1), 1))
    return (time - start) / np.where(length > 0, length, np.inf)


def _stages(progress: Floats, own: Mask) -> Ints:
    """Cut progress into equal stages, and merge neighbours until each has enough cells on both sides."""
    fine = np.minimum(progress * STAGES, STAGES - 1).astype(np.intp)
    counts = np.array([np.bincount(fine[side], minlength=STAGES) for side in (own, ~own)])
    edges = [0]
    for edge in range(1, STAGES):
        if min(*counts[:, edges[-1] : edge].sum(axis=1), *counts[:, edge:].sum(axis=1)) >= MIN_CELLS:
            edges.append(edge)
    return np.searchsorted(edges, fine, side="right") - 1


def _timing_tolerance(levels: Floats, errors: Floats) -> Floats:
    """Give the difference that a slip in time could make, if both sides took the same course.

    Pseudotime runs faster where more genes change, so times on different branches match only roughly.
    A feature that is level on either side, as far as its errors tell, gets no tolerance.
    """
    window = 2 * _SLIP + 1
    change = maximum_filter1d(levels - errors, window) - minimum_filter1d(levels + errors, window)
    return np.maximum(change, 0).min(axis=0)


def _onset(times: Floats, difference: Floats, peak: Ints) -> Floats:
    """Find when the difference, which is 0 at the first time, last rose through a share of its `peak`."""
    features, stages = np.arange(len(peak)), np.arange(len(times))
    level = _ONSET_SHARE * difference[features, peak]
    last = np.where((difference <= level[:, None]) & (stages < peak[:, None]), stages, 0).max(axis=1)
    low, high = difference[features, last], difference[features, last + 1]
    return times[last] + np.diff(times)[last] * (level - low) / np.where(high > low, high - low, np.nan)
