"""Find the stains of a sample that have failed, or are unlike those of the other samples.

A sample may lack the cells that are positive for a marker, so a histogram cannot tell. Here cells are grouped
by all their other markers. In each group, the marker's quantiles q′ in the sample are set against their mean
q in the rest of the study, and one line is fitted to all groups:

    q′ − q = offset + (slope − 1) · (q − the sample's mean of q).

The slope of a failed stain is near 0: cells that are bright elsewhere are as dim as all others.
"""

from dataclasses import dataclass

import numpy as np

from timeflow.batches.quantile_maps import SortedCells
from timeflow.batches.staining import (
    CELLS_PER_POPULATION,
    FEWEST_IN_POPULATION,
    LEAST_OVERLAP,
    MIN_CELLS,
    N_POPULATIONS,
    NOTABLE_SHIFT,
    Partition,
)
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import cross_counts, group_means
from timeflow.numerics.outliers import clip_outliers
from timeflow.numerics.rows import shuffled_rows

_CELLS_IN_ALL, _CELLS_PER_SAMPLE = 30_000, 2_000
_MOST_MARKERS = 6
_FAILED = 1 / 3  # of the slope, and of the way from the background to the brightest cells
_OUTLYING = 5  # times the usual sample's distance from the median one


@dataclass(frozen=True)
class OddStains:
    """Samples × markers: the stains that have `failed`, and the `shift` of other odd ones, in ranges."""

    failed: Mask
    shift: Floats


def find_odd_stains(
    values: Floats, rows: list[Ints], strata: Ints | None = None, *, shifts: bool = True
) -> OddStains:
    """Judge the samples, each given by its `rows`. Cells of different `strata` are never compared.

    An odd stain misleads the grouping for the other markers. So the worst is left out, and the others are
    judged anew. Without `shifts`, only failed stains are looked for.
    """
    shape = len(rows), values.shape[1]
    odd = OddStains(np.zeros(shape, bool), np.zeros(shape))
    judged = np.flatnonzero([len(own) >= MIN_CELLS for own in rows])
    if len(judged) < 2:
        return odd
    most = int(np.clip(_CELLS_IN_ALL // len(judged), MIN_CELLS, _CELLS_PER_SAMPLE))
    drawn = [rows[s][shuffled_rows(values[rows[s]], most)] for s in judged]
    sample, chosen = np.repeat(np.arange(len(drawn)), list(map(len, drawn))), np.concatenate(drawn)
    cells = clip_outliers(values[chosen])
    stratum = np.zeros_like(chosen) if strata is None else strata[chosen]
    background, top = np.quantile(cells, [0.1, 0.999], axis=0)
    is_dim = group_means(cells, sample) - background < _FAILED * (top - background)
    markers = list(range(shape[1]))
    for _ in range(min(len(markers) - 1, _MOST_MARKERS)):
        offset, slope, spread = _lines(cells[:, markers], sample, stratum)
        tilt, is_judged = (slope - 1) * spread, spread > 0
        failed = (slope < _FAILED) & is_dim[:, markers] & (-tilt > NOTABLE_SHIFT)
        offset, tilt = (own - _median(own, is_judged) for own in (offset, tilt))
        size = np.hypot(offset, tilt) * is_judged
        shifted = shifts & (size > np.maximum(NOTABLE_SHIFT, _OUTLYING * _median(size, is_judged)))
        if not (failed | shifted).any():
            break
        worst = int((size * (failed | shifted)).max(axis=0).argmax())
        marker = markers.pop(worst)
        odd.failed[judged, marker] = failed[:, worst]
        odd.shift[judged, marker] = (np.copysign(size, offset) * (shifted & ~failed))[:, worst]
    return odd


def _lines(cells: Floats, sample: Ints, stratum: Ints) -> Floats:
    """Give the offset, the slope and the standard deviation of q, each as samples × markers.

    A sample whose mix of cells is far from that of the rest, such as a sorted one, gets the line q′ = q.
    """
    n_centres = min(N_POPULATIONS, len(cells) // CELLS_PER_POPULATION)
    partition = Partition.of(cells[shuffled_rows(cells)], n_centres)
    closeness, points = partition.closeness(cells), (cells - partition.low) / partition.span
    shape = sample.max() + 1, (stratum.max() + 1) * len(partition.centres)
    lines = []
    for own, centres in zip(points.T, partition.centres.T, strict=True):
        nearest = (closeness - np.outer(own, centres) + centres**2 / 2).argmax(axis=1)
        groups = stratum * len(centres) + nearest
        counts = cross_counts(sample, groups, shape)
        found = SortedCells(own[:, None]).quantiles(sample * shape[1] + groups, counts.size).values
        found = found.reshape(*shape, -1)
        weights = np.where(counts >= FEWEST_IN_POPULATION, counts, 0.0)[..., None]
        others = weights.sum(axis=0) - weights
        expected = ((weights * found).sum(axis=0) - weights * found) / np.maximum(others, 1)
        shared = np.minimum(_shares(weights), _shares(others))
        lines.append(
            _fit(expected, found - expected, shared * (shared.sum(axis=1, keepdims=True) > LEAST_OVERLAP))
        )
    return np.stack(lines, axis=2)


def _median(values: Floats, among: Mask) -> Floats:
    return np.ma.median(np.ma.masked_where(~among, values), axis=0).filled(0)


def _shares(counts: Floats) -> Floats:
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-30)


def _fit(expected: Floats, gaps: Floats, weights: Floats) -> Floats:
    """Regress each sample's `gaps` on the `expected` quantiles, by weighted least squares."""

    def mean(values: Floats) -> Floats:
        return (_shares(weights) * values).sum(axis=1).mean(axis=1)

    centred = expected - mean(expected)[:, None, None]
    variance = mean(centred**2)
    return np.array([mean(gaps), 1 + mean(centred * gaps) / np.maximum(variance, 1e-30), np.sqrt(variance)])
