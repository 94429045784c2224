"""Test whether features change along a time."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.stats.genes.score_tests import Measurements, Sample, smooth_test

STAGES = 8
_WAVES = 6
_PRIOR_COUNT = 2  # keeps a stage without counts from giving an endless ratio, as in edgeR
_UNSTABLE_P = 0.01
_LEAST_STABLE_SHARE = 0.1  # of all counts, or the size factors would be mostly noise
_SHIFT_STEPS = 10


def waves(time: Floats) -> Floats:
    """Give cosines of the rank of time, from slow to fast. Unlike splines, they bound the leverage."""
    return np.cos(np.outer((stats.rankdata(time) - 0.5) / len(time), np.pi * np.arange(1, _WAVES + 1)))


def trend_test(data: Measurements, rows: Ints, time: Floats) -> tuple[Floats, Floats]:
    """Give each feature's p-value, and its effect from the lowest stage to the highest."""
    rows = data.thinned(rows, time)
    sample = Sample(data, rows, np.ones((len(rows), 1)))
    p = np.maximum(smooth_test(sample.fit(waves(time[rows])).z), sample.held_out_p(time[rows], waves))
    _, stage = np.unique(stats.rankdata(time[rows], "min") * STAGES // (len(rows) + 1), return_inverse=True)
    in_stage = np.eye(stage.max() + 1)[stage]
    fit = sample.fit(in_stage)
    levels = fit.null[:, :1] + fit.coefficients - fit.coefficients @ in_stage.mean(axis=0)[:, None]
    return p, effect(levels.max(axis=1), levels.min(axis=1), len(rows) / STAGES, sample.counted)


def effect(level: Floats, baseline: Floats, n_cells: Floats | float, counted: bool) -> Floats:
    """Give the difference of two means, each of `n_cells`. For counts, give the log₂ of their ratio."""
    if not counted:
        return level - baseline
    prior = _PRIOR_COUNT / n_cells
    return np.log2((np.maximum(level, 0) + prior) / (np.maximum(baseline, 0) + prior))


def stable_genes(data: Measurements, lineages: Sequence[Ints], time: Floats) -> Mask:
    """Find the genes whose counts keep their ratios to each other in all lineages, to take size factors from.

    A cell's total will not do: where a few genes grow to much of it, all others seem to fall.
    """
    change = np.max([_change_beyond_common(data, rows, time) for rows in lineages], axis=0)
    order, counts = np.argsort(change), data.values.T @ np.ones(len(time), np.float32)
    enough = order[np.searchsorted(np.cumsum(counts[order]), _LEAST_STABLE_SHARE * counts.sum())]
    return change <= max(special.chdtri(_WAVES, _UNSTABLE_P), change[enough])


def drifts(sizes: Floats, lineages: Sequence[Ints], time: Floats) -> bool:
    """Tell whether the cells' sizes change along any lineage, by a score test of their logs."""
    for rows in lineages:
        logs, design = np.log1p(sizes[rows]), waves(time[rows])
        logs, design = logs - logs.mean(), design - design.mean(axis=0)
        if (
            logs @ design @ np.linalg.lstsq(design, logs)[0]
            > special.chdtri(_WAVES, _UNSTABLE_P) * logs.var()
        ):
            return True
    return False


def _change_beyond_common(data: Measurements, rows: Ints, time: Floats) -> Floats:
    """Find the relative change that most genes share, by mean shift. Give each gene's χ² distance from it."""
    fit = Sample(data, rows, np.ones((len(rows), 1))).fit(waves(time[rows]))
    z, response = np.nan_to_num(fit.z), fit.precision_root * fit.null[:, :1, None]
    information = response.transpose(0, 2, 1) @ response
    precision = np.trace(information, axis1=1, axis2=2)
    if not precision.any():
        return np.zeros(len(z))
    precise = precision >= np.median(precision[precision > 0])
    common = np.median(fit.coefficients[precise] / fit.null[precise, :1], axis=0)
    for _ in range(_SHIFT_STEPS):
        distance = np.sum((z - response @ common) ** 2, axis=1)
        near = distance < special.chdtri(_WAVES, _UNSTABLE_P)
        pull = np.einsum("gij,gi->j", response[near], z[near])
        common = np.linalg.lstsq(information[near].sum(axis=0), pull)[0]
    return distance
