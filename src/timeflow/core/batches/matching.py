"""Bring batches to their average staining, by matching like cells."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from timeflow.core.arrays import Floats, Ints
from timeflow.core.cohort.staining import N_POPULATIONS, Populations, sampled
from timeflow.core.outliers import clip_outliers
from timeflow.core.partition import Partition
from timeflow.core.quantile_maps import Curves

_CELLS_PER_BATCH, _LEAST_CELLS_PER_BATCH, _CELLS_IN_ALL = 20_000, 5_000, 200_000
_POOL_CELLS = 40_000
_FEWEST_IN_STRATUM = 100  # Fewer cells cannot link two batches.
LEAST_SUPPORT = 0.25
"""Below this, a batch was moved on to cells that are not its like."""


@dataclass(frozen=True)
class Batch:
    """Some of a batch's `cells` in random order, and their `strata`. Like cells share a stratum."""

    cells: Floats
    strata: Ints

    @staticmethod
    def draw(values: Floats, rows: list[Ints], strata: Ints) -> "list[Batch]":
        """Sample the `rows` of each batch. Many batches give fewer cells each."""
        most = int(np.clip(_CELLS_IN_ALL // len(rows), _LEAST_CELLS_PER_BATCH, _CELLS_PER_BATCH))
        chosen = [own[sampled(values[own], most)] for own in rows]
        return [Batch(clip_outliers(values[own]), strata[own]) for own in chosen]


def linked_groups(batches: list[Batch]) -> list[list[int]]:
    """Group the batches that a chain of shared strata joins."""
    has = _has_strata(batches)
    n_groups, group = connected_components(has @ has.T)
    return [np.flatnonzero(group == i).tolist() for i in range(n_groups)]


def match_batches(
    batches: list[Batch], *, goal: int | None = None, same_mix: bool = False
) -> tuple[list[Curves], Floats]:
    """Give the curves of linked batches, and each one's :meth:`Populations.support`.

    All are matched to one batch, and then to their pool, which also has the populations that this one lacks.
    They end at the staining of batch `goal`, or else at their average. With `same_mix`, the search starts
    from the match of their overall quantiles.
    """
    has, support = _has_strata(batches), np.full(len(batches), np.inf)
    first = _most_typical(batches)
    curves = {first: Curves.identity(Partition.of(batches[first].cells, 1).knots)}
    links = has @ has.T > 0
    while linked := [b for b in range(len(batches)) if b not in curves and links[b, list(curves)].any()]:
        pool = _pool(batches, curves)
        reference, overall = Populations.of(*pool), Populations.of(*pool, most=1) if same_mix else None
        for b in linked:
            cells, strata = batches[b].cells, batches[b].strata
            curves[b] = reference.fit(cells, strata, overall.fit(cells, strata) if overall else None)
            support[b] = reference.support(cells, curves[b])
    if len(batches) > 2:
        reference = Populations.of(*_pool(batches, curves))
        curves = {b: reference.fit(batches[b].cells, batches[b].strata, curves[b]) for b in curves}
    elif len(batches) == 2:
        curves[first] = Curves.identity(curves[1 - first].target)
    sources = [curves[b].source for b in range(len(batches))]
    # The curves share their targets, so the same knot means the same brightness in every batch.
    target = sources[0] + np.mean(np.subtract(sources, sources[0]), axis=0) if goal is None else sources[goal]
    return [Curves(source, target) for source in sources], support


def _has_strata(batches: list[Batch]) -> Ints:
    """Mark, as batches × strata, where there are enough cells. Each batch has at least its largest."""
    n_strata = max(batch.strata.max() for batch in batches) + 1
    counts = np.array([np.bincount(batch.strata, minlength=n_strata) for batch in batches])
    return (counts >= np.minimum(_FEWEST_IN_STRATUM, counts.max(axis=1, keepdims=True))).astype(int)


def _most_typical(batches: list[Batch]) -> int:
    """Choose the batch that is best stocked with cells wherever the others have theirs."""
    share = -(-_POOL_CELLS // len(batches))
    pool = np.concatenate([batch.cells[:share] for batch in batches])
    partition = Partition.of(pool[sampled(pool, _POOL_CELLS)], N_POPULATIONS)
    counts = [np.bincount(partition.assign(b.cells), minlength=len(partition.centres)) for b in batches]
    return int((np.log1p(counts) @ np.sum(counts, axis=0)).argmax())


def _pool(batches: list[Batch], curves: Mapping[int, Curves]) -> tuple[Floats, Ints]:
    share = -(-_POOL_CELLS // len(curves))
    cells = [own.apply(batches[b].cells[:share]) for b, own in curves.items()]
    return np.concatenate(cells), np.concatenate([batches[b].strata[:share] for b in curves])
