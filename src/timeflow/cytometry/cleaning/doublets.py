"""Find the events that are two cells, by their long pulses.

This needs an instrument's linear signals and pulses. For cells that come without them, the lineage tree has a
test of whole populations: :attr:`timeflow.ordering.tree.states.States.doublets`.
"""

import numpy as np
from scipy.special import logit, ndtri

from timeflow.cytometry.cleaning.modes import OUTLIER_SDS, evenly, find_modes, sampled_events
from timeflow.graph.index import Index
from timeflow.graph.kmeans import cluster_labels, kmeans
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_means

# Two cells in a row make a pulse of light at least this much wider than one does.
_WIDER = np.log(1.25)
_HEIGHT_STEP = 0.15
_FEWEST_EVENTS = 20
_COMMON_HEIGHTS = 0.95
# A pulse's height grows with the square of the diameter, and its width at most with the diameter.
_STEEPEST = 0.5

# Two fused ion clouds hold more DNA than a typical cell, and last from a little longer to twice as long.
_MORE_DNA = np.log(1.15)
_USUAL_DNA = np.log(1.5)  # The range below that in which events are surely single cells.
_LONGER = np.log([1.15, 2])
_MODEST = np.log(1.35)
_DNA_BANDWIDTH = 0.08
_DNA_WEIGHT = 4  # so that twice the DNA counts like a marker that is switched on
_EVENTS_PER_GROUP, _MOST_GROUPS = 12, 128
_SUMMED, _QUERIED, _NEIGHBORS = 1_000, 2_500, 10
# Sums make half of any neighbourhood by chance. Over this range, a group turns into one of two types at once.
_AMONG_SUMS = 0.7, 0.9
_POSTERIOR = np.array([0.5, 0.85])


@np.errstate(divide="ignore", invalid="ignore")
def wide_pulses(height: Floats, width: Floats, left: Mask) -> Mask:
    """Flag pulses far wider than others of their height, which large cells are not."""
    flagged = np.zeros(len(height), bool)
    rows = sampled_events(left)
    sample = np.log([height[rows], width[rows]])
    heights, limits = _width_limits(*sample[:, np.isfinite(sample).all(axis=0)])
    if len(heights):
        wide = np.flatnonzero(left & (width > float(np.exp(limits.min()))))
        own = np.log(height[wide])
        limit = np.interp(own, heights, limits) + _STEEPEST * (own - heights[-1]).clip(0)
        flagged[wide] = np.log(width[wide]) > limit
    return flagged


def _width_limits(heights: Floats, widths: Floats) -> tuple[Floats, Floats]:
    """Find the widest single cell at each common height. All are logarithms."""
    common = np.argsort(heights)[: int(_COMMON_HEIGHTS * len(heights))]
    steps, starts, counts = np.unique(heights[common] // _HEIGHT_STEP, return_index=True, return_counts=True)
    filled = counts >= _FEWEST_EVENTS
    if not filled.any():
        return np.empty(0), np.empty(0)
    # Doublets leave the narrow half of the pulses alone, so the spread is measured there.
    parts = np.split(widths[common], starts[1:])
    lower, middle = np.transpose([np.quantile(parts[step], [0.25, 0.5]) for step in np.flatnonzero(filled)])
    spreads = (middle - lower) / ndtri(0.75)
    # Where single cells differ this much, the width is noise.
    if np.median(spreads) > _WIDER:
        return np.empty(0), np.empty(0)
    limits = middle + np.maximum(_WIDER, OUTLIER_SDS * spreads)
    # Among high pulses doublets may be the majority, so the limit rises no faster than single cells can.
    centres, chief = (steps[filled] + 0.5) * _HEIGHT_STEP, counts[filled].argmax()
    rise = _STEEPEST * centres[chief:]
    limits[chief:] = np.minimum.accumulate(limits[chief:] - rise) + rise
    return centres, limits


@np.errstate(divide="ignore", invalid="ignore")
def fused_clouds(dna: Floats, length: Floats, left: Mask, signals: Floats, noise: float) -> Mask:
    """Flag events that are rich in DNA and, like others of their phenotype, last too long for one cell.

    A cell in G2 has twice the DNA too, but an ordinary length. One event's length says little, so the rich
    events are grouped by their `signals`. A group's mean length gives its share of doublets, which is the
    prior in Bayes' rule for each of its events. So does having the markers of two types of cell.

    With that prior π, a length that is x too long, a variance σ² and a doublet's usual excess δ, the log odds
    of a doublet are ``logit π + δ (x − δ/2) / σ²``.
    """
    flagged = np.zeros(len(dna), bool)
    log_dna, log_length = np.log(dna), np.log(length)
    known = np.flatnonzero(left & np.isfinite(log_dna + log_length))
    if len(known) < 4 * _FEWEST_EVENTS:
        return flagged
    sample = known[evenly(len(known))]
    modes = find_modes(log_dna[sample], bandwidth=_DNA_BANDWIDTH)
    most = max(modes, key=lambda mode: mode.share).peak + _MORE_DNA
    singles = sample[(log_dna[sample] <= most) & (log_dna[sample] > most - _USUAL_DNA)]
    rich = known[log_dna[known] > most]
    if len(rich) == 0 or len(singles) < _FEWEST_EVENTS:
        return flagged
    (dna_variance, covariance), (_, variance) = np.cov(log_dna[singles], log_length[singles])
    if not min(dna_variance, variance) > 0:
        return flagged
    # A brighter cloud stays above the threshold for longer.
    slope = np.clip(covariance / dna_variance, 0, _STEEPEST)
    excess = log_length[rich] - log_length[singles].mean() - slope * (log_dna[rich] - log_dna[singles].mean())

    group = _groups(np.column_stack([np.arcsinh(signals[rich] / noise), _DNA_WEIGHT * log_dna[rich]]))
    # Less one standard error, so that a few long events prove nothing.
    longer = (group_means(excess, group) - np.sqrt(variance / np.bincount(group))).clip(0)[group]
    mixed = _of_two_types(signals, rich, group, sample[log_dna[sample] <= most], noise)[group]
    # The longest groups hold only doublets, and show how much longer these are.
    shift = np.clip(np.average(longer, weights=longer + 1e-9), *_LONGER)
    # Large cells have somewhat more DNA and longer events too, so a group like that must be longer still.
    modest = (group_means(log_dna[rich], group) < most + _MODEST)[group]
    shift = np.where(modest, max(shift, _MODEST), shift)
    log_odds = logit(np.fmin(np.fmax(longer / shift, mixed), 0.99)) + shift * (excess - shift / 2) / variance
    # The more a length tells, the surer we can afford to be.
    flagged[rich] = log_odds > np.clip(shift**2 / (2 * variance), *logit(_POSTERIOR))
    return flagged


def _of_two_types(signals: Floats, rich: Ints, group: Ints, usual: Ints, noise: float) -> Floats:
    """Tell, from 0 to 1, if each group is more like two `usual` events added up than like one grown larger.

    This is how Scrublet (Wolock et al. 2019) finds doublets among transcriptomes.
    """
    rng, one = np.random.default_rng(0), signals[usual[evenly(len(usual), _SUMMED)]]
    made = np.vstack([one * rng.uniform(1, 2, (len(one), 1)), one + rng.permutation(one)])
    queried = evenly(len(rich), _QUERIED)
    index = Index(_finite(np.arcsinh(made / noise)))
    nearest = index.search(_finite(np.arcsinh(signals[rich[queried]] / noise)), _NEIGHBORS).indices
    sums = np.bincount(group[queried], (nearest >= len(one)).mean(axis=1), group.max() + 1)
    counts = np.bincount(group[queried], minlength=len(sums))
    return np.interp(sums / np.maximum(counts, _EVENTS_PER_GROUP / 2), _AMONG_SUMS, [0, 1])


def _groups(points: Floats) -> Ints:
    points = _finite(points)
    sample = points[evenly(len(points), 10_000)]
    n_groups = np.clip(len(points) // _EVENTS_PER_GROUP, 1, _MOST_GROUPS)
    return cluster_labels(kmeans(sample, n_groups, np.random.default_rng(0)), points)


def _finite(points: Floats) -> Floats:
    return np.nan_to_num(points.astype(np.float32, copy=False), copy=False, posinf=0, neginf=0)
