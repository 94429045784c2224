"""Find the events that are two cells, by their long pulses.

This needs an instrument's linear signals and pulses. For cells that come without them, the lineage tree has a
test of whole populations: :attr:`timeflow.ordering.tree.states.States.doublets`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logit, ndtri
from typing_extensions import override

from timeflow.cytometry.cleaning.cuts import Columns, Cut
from timeflow.cytometry.cleaning.modes import OUTLIER_SDS, evenly, find_modes, sampled_events
from timeflow.graph.index import Index, nearest_centre
from timeflow.graph.kmeans import kmeans
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_means, renumbered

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


@dataclass(frozen=True)
class WidePulses(Cut):
    """Pulses far wider than others of their height, which large cells are not.

    It reads heights and widths. The `limits` at some `heights` are logarithms, as those are.
    """

    tolerance = 1.1
    heights: Floats
    limits: Floats
    width: float

    @classmethod
    @override
    def learn(cls, columns: Columns, noise: float) -> Self:
        logs = np.log(columns)
        heights, widths = logs[:, np.isfinite(logs).all(axis=0)]
        return cls(*_width_limits(heights, widths), float(np.median(columns[1])))

    @property
    @override
    def landmark(self) -> float:
        return self.width

    @override
    def flag(self, columns: Columns) -> Mask:
        height, width = columns
        flagged = np.zeros(len(height), bool)
        if len(self.heights):
            wide = np.flatnonzero(width > float(np.exp(self.limits.min())))
            own = np.log(height[wide])
            limit = np.interp(own, self.heights, self.limits) + _STEEPEST * (own - self.heights[-1]).clip(0)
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


def relative_clouds(dna: Floats, length: Floats, left: Mask) -> tuple[Floats, Floats] | None:
    """Give the logarithms of DNA and length, over those of the file's commonest cells.

    Each tube is stained for DNA by itself, and the instrument's tuning sets the length.
    """
    log_dna, log_length = np.log(dna), np.log(length)
    if len(rows := sampled_events(left, log_dna, log_length)) < _FEWEST_EVENTS:
        return None
    log_dna -= max(find_modes(log_dna[rows], bandwidth=_DNA_BANDWIDTH), key=lambda mode: mode.share).peak
    return log_dna, log_length - log_length[rows[_are_single(log_dna[rows])]].mean()


def _are_single(log_dna: Floats) -> Mask:
    return (log_dna <= _MORE_DNA) & (log_dna > _MORE_DNA - _USUAL_DNA)


@dataclass(frozen=True)
class FusedClouds(Cut):
    """Events that are rich in DNA and, like others of their phenotype, last too long for one cell.

    It reads :func:`relative_clouds` and the markers. A cell in G2 has twice the DNA too, but an ordinary
    length. One event's length says little, so the rich events are grouped round some `centres`. How much
    `longer` a group is gives its share of doublets, which is the prior in Bayes' rule for each of its events.
    So does being `mixed` of two types of cell.

    With that prior π, a length that is x too long, a `variance` σ² and a doublet's usual `shift` δ, the
    log odds of a doublet are ``logit π + δ (x − δ/2) / σ²``.
    """

    most_events = 200_000  # Only the rich ones count, and they are shared among many groups.
    noise: float
    variance: float
    line: Floats  # a single cell's length, as a polynomial of its DNA
    centres: Floats
    longer: Floats
    mixed: Floats
    shift: Floats

    @classmethod
    @override
    def learn(cls, columns: Columns, noise: float) -> Self:
        dna, length, signals = columns
        singles, rich = _are_single(dna), np.flatnonzero(dna > _MORE_DNA)
        few = len(rich) == 0 or singles.sum() < 4 * _FEWEST_EVENTS
        (dna_variance, covariance), (_, variance) = (
            np.eye(2) if few else np.cov(dna[singles], length[singles])
        )
        if few or not min(dna_variance, variance) > 1e-9:
            return cls(noise, 0, *np.empty((5, 0)))
        # A brighter cloud stays above the threshold for longer.
        slope = np.clip(covariance / dna_variance, 0, _STEEPEST)
        line = np.array([slope, -slope * dna[singles].mean()])
        points = _phenotypes(dna[rich], signals[rich], noise)
        n_groups = np.clip(len(rich) // _EVENTS_PER_GROUP, 1, _MOST_GROUPS)
        centres = kmeans(points[evenly(len(rich), 10_000)], n_groups, np.random.default_rng(0))
        group = renumbered(nearest := nearest_centre(centres, points))
        # Less one standard error, so that a few long events prove nothing.
        excess = length[rich] - np.polyval(line, dna[rich])
        longer = (group_means(excess, group) - np.sqrt(variance / np.bincount(group))).clip(0)
        # The longest groups hold only doublets, and show how much longer these are.
        shift = np.clip(np.average(longer[group], weights=longer[group] + 1e-9), *_LONGER)
        # Large cells have somewhat more DNA and longer events too, so a group like that must be longer still.
        shift = np.where(group_means(dna[rich], group) < _MORE_DNA + _MODEST, max(shift, _MODEST), shift)
        mixed = _of_two_types(signals, rich, group, np.flatnonzero(dna <= _MORE_DNA), noise)
        return cls(noise, float(variance), line, centres[np.unique(nearest)], longer, mixed, shift)

    @override
    def flag(self, columns: Columns) -> Mask:
        dna, length, signals = columns
        flagged = np.zeros(len(dna), bool)
        rich = np.flatnonzero((dna > _MORE_DNA) & np.isfinite(dna + length))
        if not (self.variance and len(rich)):
            return flagged
        group = nearest_centre(self.centres, _phenotypes(dna[rich], signals[rich], self.noise))
        excess, shift = length[rich] - np.polyval(self.line, dna[rich]), self.shift[group]
        # Where this file's events are clearly shorter than their group's, they are cells that others lack.
        counts = np.bincount(group)[group]
        longest = np.bincount(group, excess)[group] / counts + OUTLIER_SDS * np.sqrt(self.variance / counts)
        prior = np.fmax(np.fmin(self.longer[group], longest) / shift, self.mixed[group])
        log_odds = logit(np.fmin(prior, 0.99)) + shift * (excess - shift / 2) / self.variance
        # The more a length tells, the surer we can afford to be.
        flagged[rich] = log_odds > np.clip(shift**2 / (2 * self.variance), *logit(_POSTERIOR))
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


def _phenotypes(log_dna: Floats, signals: Floats, noise: float) -> Floats:
    return _finite(np.column_stack([np.arcsinh(signals / noise), _DNA_WEIGHT * log_dna]))


def _finite(points: Floats) -> Floats:
    return np.nan_to_num(points.astype(np.float32, copy=False), copy=False, posinf=0, neginf=0)
