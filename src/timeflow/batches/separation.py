"""Find samples whose cells lie apart only because their staining differs.

Such samples are parallel copies: they share few neighbours, and a curve for each marker makes them coincide.
Curves can carry any plain cloud of cells on to any other, as with sorted populations, so more is asked.
Either the shared shape has structure, which shuffling each marker destroys, or it is long, many markers have
moved, and the match is all but perfect. A move along the shape never counts: a course of time makes one.
"""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist, squareform

from timeflow.batches.alignment import LEAST_SUPPORT
from timeflow.batches.staining import MIN_CELLS, StainedPopulations
from timeflow.graph.index import Index
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.groups import cross_counts
from timeflow.numerics.outliers import clip_outliers
from timeflow.numerics.rows import shuffled_rows

# These are levels of `mixing`.
SPLIT = 0.1
"""Below about half of this, paths keep to one sample, which becomes a lineage of its own."""
_APART, _TOGETHER, _ALIKE = 0.45, 0.6, 0.9

_ELONGATED = 1.6  # The longest axis of a cloud of cells over its median one.
_MARKERS_OF_A_GATE = 3  # Neighbouring gates differ in no more markers than this, by the participation ratio.

_CELLS_IN_ALL, _CELLS_PER_GROUP = 6_000, 1_000
_NEIGHBORS = 10
_FEWEST_IN_SAMPLE, _MOST_SAMPLES, _MOST_PAIRS = 50, 200, 4


@dataclass(frozen=True)
class ParallelCopies:
    """A group of samples and a smaller one, their :func:`mixing`, and the second's shift in each feature."""

    first: Ints
    second: Ints
    mixing: float
    shift: Floats


def find_parallel_copies(values: Floats, rows: list[Ints]) -> ParallelCopies | None:
    """Look among the samples, each given by its `rows`, for the two groups that staining parts the most."""
    sizes = np.array([len(own) for own in rows])
    samples = np.sort(
        np.argsort(-sizes, kind="stable")[: min((sizes >= _FEWEST_IN_SAMPLE).sum(), _MOST_SAMPLES)]
    )
    if len(samples) < 2:
        return None
    draws = [_draw(values[rows[sample]]) for sample in samples]
    groups = [group for group in _mixed_groups(draws) if sizes[samples[group]].sum() >= MIN_CELLS]
    if len(groups) < 2:
        return None
    groups.sort(key=lambda group: -sizes[samples[group]].sum())
    pools = [_draw(np.concatenate([draws[i] for i in group])) for group in groups]
    nearest = np.argsort(pdist([pool.mean(axis=0) for pool in pools]))[:_MOST_PAIRS]
    found = []
    for one, other in np.transpose(np.triu_indices(len(groups), 1))[nearest]:
        before = mixing(pools[one], pools[other])
        if before < _APART and (shift := _staining(pools[one], pools[other], before)) is not None:
            found.append(ParallelCopies(samples[groups[one]], samples[groups[other]], before, shift))
    return min(found, key=lambda copies: copies.mixing, default=None)


def _staining(one: Floats, other: Floats, before: float) -> Floats | None:
    """Give the mean shift of `other`, if staining explains how it differs from `one`."""
    _, lengths, axes = np.linalg.svd((one - one.mean(axis=0)) / np.sqrt(len(one)), full_matrices=False)
    structured = mixing(one, np.random.default_rng(0).permuted(one, axis=0)) < _APART
    if not structured and (before >= SPLIT or lengths[0] < _ELONGATED * np.median(lengths)):
        return None
    reference = StainedPopulations.of(one)
    curves = reference.fit(other)
    moved = curves.apply(other)
    shift = (other - moved).mean(axis=0, dtype=float)
    lengthwise = abs(shift @ axes[0]) > max(lengths[0], np.linalg.norm(shift) / np.sqrt(2))
    if lengthwise or reference.support(other, curves) < LEAST_SUPPORT:
        return None
    if not structured and _could_be_gates(shift, np.concatenate([one, other])):
        return None
    return shift if mixing(one, moved) > (_TOGETHER if structured else _ALIKE) else None


def _could_be_gates(shift: Floats, cells: Floats) -> bool:
    """Tell whether only a few markers differ, or one is negative in one set and positive in the other."""
    widest = np.ptp(np.quantile(cells, [0.01, 0.99], axis=0), axis=0).max()
    return bool(in_few_markers(shift) or np.abs(shift).max() > widest / 2)


def in_few_markers(shift: Floats) -> bool:
    """Tell whether a shift lies in as few markers as set neighbouring gates apart."""
    return bool(np.sum(shift**2) ** 2 <= _MARKERS_OF_A_GATE * np.sum(shift**4))


def _draw(cells: Floats) -> Floats:
    return clip_outliers(cells[shuffled_rows(cells, _CELLS_PER_GROUP)])


def mixing(one: Floats, other: Floats) -> float:
    """Tell how often a cell's neighbours are of the other set: 0 if never, and 1 if as often as by chance."""
    n = min(len(one), len(other))
    return float(_links([one[:n], other[:n]])[0, 1])


def _links(sets: list[Floats]) -> Floats:
    """Give the chance of a link between the cells of each two sets, over that of a link within them."""
    label = np.repeat(np.arange(len(sets)), [len(cells) for cells in sets])
    points = np.concatenate(sets)
    order = shuffled_rows(points)
    index = Index(points[order])
    label = label[order][index.order]
    found = label[index.link(min(_NEIGHBORS, len(points) - 1)).indices]
    sizes = np.bincount(label)
    rates = cross_counts(label[:, None], found, (len(sets), len(sets))) / np.outer(sizes, sizes)
    within = np.diag(rates)[:, None] + np.diag(rates)
    return (rates + rates.T) / np.maximum(within, 1e-30)


def _mixed_groups(draws: list[Floats]) -> list[Ints]:
    """Join the samples whose cells mix, such as those of one batch."""
    share = max(_CELLS_IN_ALL // len(draws), _FEWEST_IN_SAMPLE)
    dissimilarity = 1 - _links([cells[:share] for cells in draws]).clip(max=1)
    group = fcluster(linkage(squareform(dissimilarity, checks=False), "average"), 1 - _APART, "distance")
    return [np.flatnonzero(group == number) for number in np.unique(group)]
