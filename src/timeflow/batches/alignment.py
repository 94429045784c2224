"""Bring batches to one staining, by matching like cells or through anchor samples.

As in CytoNorm (Van Gassen et al. 2020), the anchors are clustered, and each population's quantiles in each
batch are carried to a common goal. Here a correction is kept only as far as it exceeds its sampling error,
and a cell between populations gets a blend of theirs, so that no trajectory is torn at a cluster's edge.
Without anchors, a difference in one population may be biology, so only the curves that all share are used.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse.csgraph import connected_components

from timeflow.batches.quantile_maps import QuantileMaps, Quantiles, SortedCells
from timeflow.batches.staining import (
    CELLS_PER_POPULATION,
    N_KNOTS,
    N_POPULATIONS,
    Partition,
    StainedPopulations,
    garrote,
)
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.outliers import clip_outliers
from timeflow.numerics.rows import shuffled_rows
from timeflow.numerics.threads import in_threads, kernel

_CELLS_PER_BATCH, _LEAST_CELLS_PER_BATCH, _CELLS_IN_ALL = 20_000, 5_000, 200_000
_POOL_CELLS = 40_000
_FEWEST_IN_STRATUM = 100  # Fewer cells cannot link two batches.
LEAST_SUPPORT = 0.25
"""Below this, a batch was moved on to cells that are not its like."""
_MOST_POPULATIONS = 10  # The small ones of the matching are merged to CytoNorm's usual number.
_FEWEST_IN_POPULATION = 20
_CHANCE = 1.0  # The mean square of differences in quantiles, over their sampling variance.
_FAINT = 0.01  # Populations with less than this share of the nearest one's weight are left out of a blend.
_CHUNK = 16_384
PER_MARKER = ("source", "target", "low", "span", "centres", "moves")


@dataclass(frozen=True)
class Batch:
    """Some of a batch's `cells` in random order, and their `strata`. Like cells share a stratum."""

    cells: Floats
    strata: Ints

    @staticmethod
    def draw(values: Floats, rows: list[Ints], strata: Ints) -> "list[Batch]":
        """Sample the `rows` of each batch. Many batches give fewer cells each."""
        most = int(np.clip(_CELLS_IN_ALL // len(rows), _LEAST_CELLS_PER_BATCH, _CELLS_PER_BATCH))
        chosen = [own[shuffled_rows(values[own], most)] for own in rows]
        return [Batch(clip_outliers(values[own]), strata[own]) for own in chosen]

    def only(self, markers: Mask) -> Self:
        """Keep some markers."""
        return replace(self, cells=self.cells.compress(markers, axis=1))


@dataclass(frozen=True)
class PopulationMoves:
    """How far each population's cells move at the partition's knots: batches × populations × markers × knots.

    Each centre of the `partition` belongs to one of the `populations`. A cell weighs them by a Gaussian
    kernel of the given `variance`.
    """

    partition: Partition
    populations: Ints
    variance: float
    moves: Floats

    @classmethod
    def of(cls, anchors: list[Floats], goal: int | None = None) -> Self:
        """Fit the anchors of each batch to those of batch `goal`, or else to their average."""
        pool = np.concatenate(anchors)
        pool = pool[shuffled_rows(pool, _POOL_CELLS)]
        partition = Partition.of(pool, min(N_POPULATIONS, len(pool) // CELLS_PER_POPULATION))
        tree = linkage(partition.centres, "average") if len(partition.centres) > 1 else None
        populations = np.zeros(1, int) if tree is None else fcluster(tree, _MOST_POPULATIONS, "maxclust") - 1
        offsets = (pool - partition.low) / partition.span - partition.centres[partition.assign(pool)]

        found, floored = [], []
        for cells in anchors:
            ranked = SortedCells(cells)
            found.append(ranked.quantiles(populations[partition.assign(cells)], populations.max() + 1))
            floored.append(~np.isnan(ranked.floors))
        wanted = _average(found) if goal is None else found[goal]
        moves = np.stack([_moves(own, wanted, partition.knots) for own in found])
        moves[..., 0] *= ~np.array(floored)[:, None]
        return cls(partition, populations, max(float(np.mean(offsets**2)), 1e-6), moves)

    def apply(self, cells: Floats, batch: int) -> None:
        """Move a batch's float32 cells in place."""
        low, span = self.partition.low, self.partition.span
        moves = np.ascontiguousarray(self.moves[batch])

        def move(start: int) -> None:
            chunk = cells[start : start + _CHUNK]
            closeness = self.partition.closeness(chunk) / np.float32(self.variance)
            _blend(chunk, closeness, self.populations, low, (N_KNOTS - 1) / span, moves)

        in_threads(move, range(0, len(cells), _CHUNK))


@dataclass(frozen=True)
class Alignment:
    """Each batch's curves, as knots in batches × markers × knots, and then the moves of its populations."""

    source: Floats
    target: Floats
    by_population: PopulationMoves | None = None

    @classmethod
    def by_like_cells(
        cls, batches: list[Batch], groups: list[list[int]], goal: int | None, same_mix: bool = False
    ) -> tuple[Self, Floats]:
        """Align the batches within each of the linked `groups`. Also give each one's support."""
        curves: dict[int, QuantileMaps] = {}
        support = np.full(len(batches), np.inf)
        for group in groups:
            own_goal = group.index(goal) if goal in group else None
            found, support[group] = match_batches(
                [batches[b] for b in group], goal=own_goal, same_mix=same_mix
            )
            curves |= dict(zip(group, found, strict=True))
        return cls._of([curves[b] for b in range(len(batches))]), support

    @classmethod
    def by_anchors(cls, anchors: list[Batch], goal: int | None) -> Self:
        """Align batches whose `anchors` are the same material."""
        curves, _ = match_batches(anchors, goal=goal, same_mix=True)
        moved = [own.apply(batch.cells) for own, batch in zip(curves, anchors, strict=True)]
        return replace(cls._of(curves), by_population=PopulationMoves.of(moved, goal))

    @classmethod
    def _of(cls, curves: list[QuantileMaps]) -> Self:
        return cls(np.array([own.source for own in curves]), np.array([own.target for own in curves]))

    def with_failed(self, batches: list[Batch], failed: Mask, goal: int | None) -> Self:
        """Add the markers that were left out because they `failed` in some batches, which stay as they are.

        In such a marker the other batches are aligned with each other, by one curve for all populations.
        """
        sound, arrays = failed.sum(axis=0) == 0, self.to_arrays()
        for name in arrays.keys() & PER_MARKER:
            # Zeros move nothing, and centres at zero have no say in a cell's population.
            wide = np.full((len(sound), *arrays[name].shape[1:]), float(name == "span"))
            wide[sound] = arrays[name]
            arrays[name] = wide
        for marker in np.flatnonzero(~sound & ~failed.all(axis=0)):
            good, used = np.flatnonzero(~failed[:, marker]).tolist(), sound.copy()
            used[marker] = True
            own, own_goal = [batches[b].only(used) for b in good], good.index(goal) if goal in good else None
            curves, _ = self.by_like_cells(own, linked_groups(own), own_goal, self.by_population is not None)
            for name in ("source", "target"):
                arrays[name][marker, good] = getattr(curves, name)[:, used[:marker].sum()]
        return self.from_arrays(arrays) if failed.any() else self

    def apply(self, cells: Floats, batch: int) -> Floats:
        """Give an aligned copy of some cells of one batch."""
        moved = QuantileMaps(self.source[batch], self.target[batch]).apply(cells)
        if self.by_population is not None:
            self.by_population.apply(moved, batch)
        return moved

    def to_arrays(self) -> dict[str, Any]:
        """Name the arrays. Those of :data:`PER_MARKER` have the markers first, so that some can be chosen."""
        arrays = {"source": self.source.swapaxes(0, 1), "target": self.target.swapaxes(0, 1)}
        if (local := self.by_population) is None:
            return arrays
        return arrays | {
            "low": local.partition.low,
            "span": local.partition.span,
            "centres": local.partition.centres.T,
            "moves": local.moves.swapaxes(0, 2),
            "populations": local.populations,
            "variance": local.variance,
        }

    @classmethod
    def from_arrays(cls, stored: Mapping[str, Any], markers: Ints | slice = slice(None)) -> Self:
        """Read what :meth:`to_arrays` gave. With some `markers`, cells find their populations by those."""
        own = {name: np.asarray(stored[name], np.float32)[markers] for name in PER_MARKER if name in stored}
        local = None
        if "moves" in own:
            local = PopulationMoves(
                Partition(own["low"], own["span"], own["centres"].T),
                np.asarray(stored["populations"], np.intp),
                float(stored["variance"]),
                own["moves"].swapaxes(0, 2),
            )
        return cls(own["source"].swapaxes(0, 1), own["target"].swapaxes(0, 1), local)


def linked_groups(batches: list[Batch]) -> list[list[int]]:
    """Group the batches that a chain of shared strata joins."""
    has = _has_strata(batches)
    n_groups, group = connected_components(has @ has.T)
    return [np.flatnonzero(group == i).tolist() for i in range(n_groups)]


def match_batches(
    batches: list[Batch], *, goal: int | None = None, same_mix: bool = False
) -> tuple[list[QuantileMaps], Floats]:
    """Give the curves of linked batches, and each one's :meth:`StainedPopulations.support`.

    All are matched to one batch, and then to their pool, which also has the populations that this one lacks.
    They end at the staining of batch `goal`, or else at their average. With `same_mix`, the search starts
    from the match of their overall quantiles.
    """
    has, support = _has_strata(batches), np.full(len(batches), np.inf)
    first = _most_typical(batches)
    curves = {first: QuantileMaps.identity(Partition.of(batches[first].cells, 1).knots)}
    links = has @ has.T > 0
    while linked := [b for b in range(len(batches)) if b not in curves and links[b, list(curves)].any()]:
        pool = _pool(batches, curves)
        reference = StainedPopulations.of(*pool)
        overall = StainedPopulations.of(*pool, most=1) if same_mix else None
        for b in linked:
            cells, strata = batches[b].cells, batches[b].strata
            curves[b] = reference.fit(cells, strata, overall.fit(cells, strata) if overall else None)
            support[b] = reference.support(cells, curves[b])
    if len(batches) > 2:
        reference = StainedPopulations.of(*_pool(batches, curves))
        curves = {b: reference.fit(batches[b].cells, batches[b].strata, curves[b]) for b in curves}
    elif len(batches) == 2:
        curves[first] = QuantileMaps.identity(curves[1 - first].target)
    sources = [curves[b].source for b in range(len(batches))]
    # The curves share their targets, so the same knot means the same brightness in every batch.
    target = sources[0] + np.mean(np.subtract(sources, sources[0]), axis=0) if goal is None else sources[goal]
    return [QuantileMaps(source, target) for source in sources], support


def _has_strata(batches: list[Batch]) -> Ints:
    """Mark, as batches × strata, where there are enough cells. Each batch has at least its largest."""
    n_strata = max(batch.strata.max() for batch in batches) + 1
    counts = np.array([np.bincount(batch.strata, minlength=n_strata) for batch in batches])
    return (counts >= np.minimum(_FEWEST_IN_STRATUM, counts.max(axis=1, keepdims=True))).astype(int)


def _most_typical(batches: list[Batch]) -> int:
    """Choose the batch that is best stocked with cells wherever the others have theirs."""
    share = -(-_POOL_CELLS // len(batches))
    pool = np.concatenate([batch.cells[:share] for batch in batches])
    partition = Partition.of(pool[shuffled_rows(pool, _POOL_CELLS)], N_POPULATIONS)
    counts = [np.bincount(partition.assign(b.cells), minlength=len(partition.centres)) for b in batches]
    return int((np.log1p(counts) @ np.sum(counts, axis=0)).argmax())


def _pool(batches: list[Batch], curves: Mapping[int, QuantileMaps]) -> tuple[Floats, Ints]:
    share = -(-_POOL_CELLS // len(curves))
    cells = [own.apply(batches[b].cells[:share]) for b, own in curves.items()]
    return np.concatenate(cells), np.concatenate([batches[b].strata[:share] for b in curves])


def _average(found: list[Quantiles]) -> Quantiles:
    counts = np.array([own.counts * (own.counts >= _FEWEST_IN_POPULATION) for own in found])
    shares = (counts > 0) / np.maximum((counts > 0).sum(axis=0), 1)
    values = np.einsum("bp,bmpq->mpq", shares, np.array([own.values for own in found]))
    return Quantiles(values, counts.sum(axis=0))


def _moves(own: Quantiles, wanted: Quantiles, knots: Floats) -> Floats:
    gaps = wanted.values - own.values
    evidence = (gaps**2).sum(axis=2) / np.maximum(own.sampling_variance(wanted).sum(axis=2), 1e-30)
    enough = np.minimum(own.counts, wanted.counts) >= _FEWEST_IN_POPULATION
    gaps *= (garrote(evidence, _CHANCE) * enough)[..., None]
    moves = np.empty((len(own.counts), *knots.shape), np.float32)
    for population, marker in np.ndindex(moves.shape[:2]):
        moves[population, marker] = np.interp(
            knots[marker], own.values[marker, population], gaps[marker, population]
        )
    return moves


@kernel
def _blend(
    cells: Floats, closeness: Floats, populations: Ints, low: Floats, per_unit: Floats, moves: Floats
) -> None:
    n_populations, n_markers, n_knots = moves.shape
    weights, places = np.empty(n_populations, np.float32), np.empty(n_markers, np.float32)
    for row in range(len(cells)):
        nearest = closeness[row].max()
        weights[:] = 0
        for centre, population in enumerate(populations):
            if closeness[row, centre] - nearest > np.log(_FAINT):
                weights[population] += np.exp(closeness[row, centre] - nearest) - _FAINT
        weights /= weights.sum()
        for j in range(n_markers):
            places[j] = min(max((cells[row, j] - low[j]) * per_unit[j], 0), n_knots - 1)
        for population in range(n_populations):
            if weights[population] > 0:
                for j in range(n_markers):
                    knot = min(int(places[j]), n_knots - 2)
                    below, above = moves[population, j, knot], moves[population, j, knot + 1]
                    cells[row, j] += weights[population] * (below + (places[j] - knot) * (above - below))
