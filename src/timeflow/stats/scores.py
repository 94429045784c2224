"""Scores of an ordering against known stages (Liarou et al. 2025, section 2.3).

`stages` are integer codes from 0, in order of maturity. Infinite times count as last.
"""

from itertools import combinations

import numpy as np
from scipy import stats

from timeflow.numerics.arrays import Floats, Ints

ENTROPY_BINS = 100
MIN_STAGE_CELLS = 10


def stage_cutoffs(time: Floats, stages: Ints, n_stages: int) -> Floats:
    """Find the time at which each stage would end if the ordering were perfect."""
    ends = np.cumsum(np.bincount(stages, minlength=n_stages))
    return np.sort(time)[np.maximum(ends - 1, 0)]


def stage_composition(time: Floats, stages: Ints, n_stages: int) -> Floats:
    """Count the cells of each stage (columns) in each bin (rows) of the ordering.

    Bin q takes as many cells as stage q has. Cells with equal times share their bins in
    proportion, so that row order cannot leak the labels into the result.
    """
    ends = np.cumsum(np.bincount(stages, minlength=n_stages))
    _, tie, ties = np.unique(time, return_inverse=True, return_counts=True)
    before = np.cumsum(ties) - ties
    reached = np.zeros((n_stages + 1, n_stages))
    for row, end in enumerate(ends, start=1):
        share = np.clip((end - before) / ties, 0, 1)
        reached[row] = np.bincount(stages, weights=share[tie], minlength=n_stages)
    return np.diff(reached, axis=0)


def cell_accuracy(composition: Floats) -> float:
    """Give the share of cells that are in the bin of their own stage."""
    return float(np.trace(composition) / composition.sum())


def cell_stage_consistency(composition: Floats) -> float:
    """Give Kendall's τ between the order of the bins and the stage that prevails in each."""
    filled = np.flatnonzero(composition.sum(axis=1) > 0)
    prevailing = composition[filled].argmax(axis=1)
    return float(stats.kendalltau(filled, prevailing).statistic) if np.ptp(prevailing) else 0.0


def auc(earlier: Floats, later: Floats) -> float:
    """Give the chance that a value of `later` exceeds one of `earlier`, ties counting half."""
    earlier, later = np.sort(earlier), np.sort(later)
    wins = np.searchsorted(earlier, later, "left") + np.searchsorted(earlier, later, "right")
    return float(wins.mean() / (2 * len(earlier)))


def stage_concordance(time: Floats, stages: Ints) -> float:
    """Average :func:`auc` over all pairs of stages that have at least 10 cells each."""
    groups = [time[stages == stage] for stage in np.flatnonzero(np.bincount(stages) >= MIN_STAGE_CELLS)]
    pairs = [auc(earlier, later) for earlier, later in combinations(groups, 2)]
    return float(np.mean(pairs)) if pairs else np.nan


def histogram(time: Floats) -> tuple[Ints, Floats]:
    """Count the finite times in 100 equal bins over their range, and give the bins' edges."""
    return np.histogram(time[np.isfinite(time)], bins=ENTROPY_BINS)


def entropy(time: Floats) -> float:
    """Give the Shannon entropy of :func:`histogram`, in nats: at most log 100 = 4.6."""
    return float(stats.entropy(histogram(time)[0]))
