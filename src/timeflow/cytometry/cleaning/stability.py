"""Find the stretches of an acquisition in which the signals or the rate of events left their steady state.

Events are binned in time, and each bin is summed up by its mean rank in each channel, so that the scale of
the values does not matter. Optimal partitioning (Jackson et al. 2005) joins bins into stretches of constant
mean. A stretch is unstable if it lies further from the typical one than sampling and wander explain.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import binary_dilation

from timeflow.cytometry.cleaning.modes import OUTLIER_SDS, evenly, robust_sd
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_means

_FEWEST_BINS, _MOST_BINS = 10, 500
_FEWEST_PER_BIN, _SAMPLED_PER_BIN = 50, 300
_RANK_LEVELS = 6
# In a channel's standard deviations: a shift that is just visible, and one that moves a gate. The fluidics
# and the lasers act on many channels at once, so a mild shift counts only if this share of them show it.
_MILD_SHIFT, _GROSS_SHIFT = 0.2, 0.6
_SHARED_BY = 0.25
_SURGE = 2.5  # times the usual rate
# As shares of the events. A mild change that lasts longer is how this instrument runs.
_LONGEST_MISHAP, _LONGEST_TRANSITION = 0.2, 0.05


def unstable_events(time: Floats, signals: Floats, witnesses: Sequence[Floats] = ()) -> Mask:
    """Flag clogs, surges and drift. `signals` are events × channels, on any rising scale.

    `witnesses` are channels, such as scatter, that can confirm a shift in the signals but do not matter
    themselves. If most events are unstable, no part is more right than another, and none is flagged.
    """
    n_events = len(time)
    n_bins = min(_MOST_BINS, n_events // _FEWEST_PER_BIN)
    flagged = np.zeros(n_events, bool)
    if n_bins < _FEWEST_BINS:
        return flagged
    order = np.arange(n_events) if (time[1:] >= time[:-1]).all() else np.argsort(time, kind="stable")
    edges = np.linspace(0, n_events, n_bins + 1).astype(np.intp)
    per_bin = min(_SAMPLED_PER_BIN, n_events // n_bins)
    rows = order[edges[:-1, None] + np.diff(edges)[:, None] * np.arange(per_bin) // per_bin]
    means = np.hstack([mean_ranks(block, rows) for block in (signals, *(w[:, None] for w in witnesses))])
    scores = means * per_bin**0.5
    lengths = np.diff(partition(scores, _penalty(scores)))
    unstable = _shifted(means, lengths, noise=per_bin**-0.5, n_signals=signals.shape[1])
    unstable = _with_transitions(unstable, lengths)
    unstable |= _surging(time[order[edges.clip(max=n_events - 1)]], time[rows[n_bins // 2]])
    if unstable.mean() <= 0.5:
        flagged[order] = np.repeat(unstable, np.diff(edges))
    return flagged


def mean_ranks(signals: Floats, rows: Ints) -> Floats:
    """Average the standardised rank of each channel over each row of `rows`, which is bins × events."""
    sample = np.ascontiguousarray(signals.take(rows.ravel(), axis=0).T)
    inspected = evenly(rows.size, 5_000)
    ordered = np.sort(sample[:, inspected], axis=1)
    cuts = ordered[:, (ordered.shape[1] * (np.arange(_RANK_LEVELS) + 0.5) / _RANK_LEVELS).astype(np.intp)]
    ranks = np.zeros(sample.shape, np.uint8)
    for cut in cuts.T:
        ranks += sample > cut[:, None]
    spread = ranks[:, inspected].std(axis=1)
    means = ranks.reshape(len(ranks), *rows.shape).sum(axis=2, dtype=np.uint16).T / rows.shape[1]
    return (means - means.mean(axis=0)) / np.where(spread > 0, spread, np.inf)


def partition(values: Floats, penalty: float) -> Ints:
    """Find the edges that minimise the squared error about each stretch's mean, plus `penalty` for each."""
    sums = np.vstack([np.zeros(values.shape[1]), np.cumsum(values, axis=0)])
    products = sums @ sums.T
    index = np.arange(len(sums))
    squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
    explained = squares / (index[:, None] - index).clip(1)
    best, previous = np.zeros(len(sums)), np.zeros(len(sums), np.intp)
    for stop in index[1:]:
        costs = best[:stop] - explained[stop, :stop]
        previous[stop] = costs.argmin()
        best[stop] = costs[previous[stop]] + penalty
    edges = [len(values)]
    while edges[-1]:
        edges.append(previous[edges[-1]])
    return np.array(edges[::-1])


def _penalty(scores: Floats) -> float:
    """Bound the squared error that one edge explains by chance in correlated channels.

    The bound is that of Laurent and Massart (2000), at the level of Schwarz's criterion.
    """
    steps = np.diff(scores, axis=0).clip(-OUTLIER_SDS, OUTLIER_SDS)
    variances = np.linalg.eigvalsh(steps.T @ steps / (2 * len(steps)))
    level = np.log(len(scores))
    return variances.sum() + 2 * level**0.5 * np.linalg.norm(variances) + 2 * level * max(variances.max(), 1)


def _shifted(means: Floats, lengths: Ints, *, noise: float, n_signals: int) -> Mask:
    """Judge the bins by the stretches of these `lengths` that they lie in."""
    stretch = np.repeat(np.arange(len(lengths)), lengths)
    levels, error = group_means(means, stretch)[stretch], noise / np.sqrt(lengths[stretch, None])
    shift = np.abs(levels - np.median(levels, axis=0))
    wander = np.quantile(shift, 1 - _LONGEST_MISHAP, axis=0)
    shift[shift < OUTLIER_SDS * np.hypot(error, robust_sd(levels))] = 0
    moved = shift > np.clip(2 * wander, _MILD_SHIFT, _GROSS_SHIFT)
    grave = (shift > _GROSS_SHIFT).any(axis=1) | (moved.mean(axis=1) >= _SHARED_BY)
    return grave & moved[:, :n_signals].any(axis=1)


def _surging(edge_times: Floats, some_times: Floats) -> Mask:
    """Flag brief bursts. A speed that the operator chose lasts longer."""
    durations = np.diff(edge_times.astype(np.float64))
    steps = np.concatenate([durations, np.diff(some_times)])
    tick = steps.min(where=steps > 0, initial=np.inf)
    usual, fast = np.quantile(durations, [0.5, _LONGEST_MISHAP])
    return (durations + tick) * _SURGE < min(usual, 1.5 * fast)


def _with_transitions(unstable: Mask, lengths: Ints) -> Mask:
    """Add the brief stretches next to a disturbance, where the signals only pass their usual level."""
    stretches = unstable[lengths.cumsum() - 1]
    brief = lengths <= min(_LONGEST_TRANSITION * len(unstable), unstable.sum() / 2)
    return np.repeat(binary_dilation(stretches, mask=brief), lengths)
