"""Grow a pruned tree on each of many resamples of the cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.ordering.tree.skeleton import CLEAR, Skeleton, prune
from timeflow.ordering.tree.states import GAP, Populations, StateGraph, StateSums

_TREES = 30
_LONGEST_ISLAND = 3.0  # In units of the noise. A longer stretch is a trajectory of its own.
_SERIES_VOTES = 5
_POPULATIONS_PER_LINEAGE = 4
_FAR = 3.0  # In units of the noise.
_TOLERANCE = 0.25  # A state is still on a route that is this much farther than the nearest, in squared noise.


class Guide(NamedTuple):
    """The cells or states in which a lineage must `end`, those to pass `via`, and those to `avoid`."""

    end: Ints
    via: Ints
    avoid: Ints
    stages: Sequence[Ints] = ()  # the parts of `via`, if it has several

    def mapped(self, convert: Callable[[Ints], Ints]) -> "Guide":
        """Convert each set of cells. A small stage counts as much as a large one."""
        stages = list(map(convert, self.stages))
        return Guide(
            convert(self.end), np.concatenate(stages or [convert(self.via)]), convert(self.avoid), stages
        )


@dataclass(frozen=True)
class PrunedTree:
    """A `skeleton`, the prominence of its `tips`, and the `squared` distances from states to populations."""

    skeleton: Skeleton
    tips: dict[int, float]
    squared: Floats

    @cached_property
    def projection(self) -> tuple[Floats, Floats]:
        """Project the states on the skeleton."""
        return self.skeleton.project(self.squared)

    def membership(self, tips: Sequence[int], *, or_none: bool = False) -> Floats:
        """Tell, from 0 to 1, how far each state lies on the route to each of `tips` rather than another.

        That is ``exp(−(d² − least d²) / tolerance)``, with the distance d from a route in units of the noise.

        With `or_none`, a last column is for the states that are far from all of them.
        """
        variance = self.skeleton.populations.noise**2
        off_route = [self.projection[0][:, self.skeleton.routes[tip]].min(axis=1) / variance for tip in tips]
        squared = np.column_stack(off_route + [np.full(len(self.squared), _FAR**2)] * or_none)
        return np.exp((squared.min(axis=1, keepdims=True) - squared) / _TOLERANCE)


class Forest:
    """Trees on resamples of the `cells`, each with a fixed seed.

    For each state, `time` is its cells' mean, `roots` counts the origins in it, and `barred` is the share of
    its cells in which no lineage may end.
    """

    def __init__(self, cells: StateGraph, time: Floats, roots: Ints, barred: Floats) -> None:
        self.cells, self.states = cells, cells.states
        self.time, self.roots, self.barred = time, roots, barred
        self._spanning = cache(self._span)

    @classmethod
    def of(cls, cells: StateGraph, time: Floats, origins: Ints, roots: Ints) -> Self:
        """Take the cells' `time`. Paths start at the `origins`, which are some of the user's `roots`."""
        barred = np.maximum(cells.states.doublets, cells.count(roots) / cells.states.size)
        return cls(cells, cells.states.means(time), cells.count(origins), barred)

    @cached_property
    def is_series(self) -> bool:
        """Tell whether the data are islands in a row, as are the samples of a sparse time course."""
        votes = [_is_row_of_islands(self._grow(draw, series=True)) for draw in range(_SERIES_VOTES)]
        return 2 * sum(votes) > len(votes)

    def grow(
        self, *, n_tips: int | None = None, terminals: Sequence[Guide] = (), groups: Ints | None = None
    ) -> list[PrunedTree]:
        """Grow trees with `n_tips` each, or with `terminals` as their first tips, or as the data have it.

        They join the `groups` of states, or else clusters of their own.
        """
        return [self._grow(draw, self.is_series, n_tips, terminals, groups) for draw in range(_TREES)]

    def unpruned(self) -> list[PrunedTree]:
        """Give the trees before they have any tips."""
        return [self._spanning(draw, self.is_series, 1) for draw in range(_TREES)]

    def skeletons(self, count: int) -> list[Skeleton]:
        """Join all the cells, and no resample of them, in each of `count` clusterings."""
        sums = StateSums(*(part.sum(axis=0) for part in self.cells.sums))
        labels = (sums.clustered(np.random.default_rng(draw), islands=False) for draw in range(count))
        return [self._joined(sums.gathered(own), series=False) for own in labels]

    def _joined(self, populations: Populations, series: bool) -> Skeleton:
        roots = np.bincount(populations.of_state, self.roots)
        return Skeleton.spanning(populations, roots, populations.means(self.time), series=series)

    def _span(
        self, draw: int, series: bool, n_tips: int, labels: Ints | None = None, pinned: Sequence[Ints] = ()
    ) -> PrunedTree:
        rng = np.random.default_rng(draw)
        sums = self.cells.sums.resampled(rng)
        if labels is None:
            labels = sums.clustered(rng, islands=series, at_least=_POPULATIONS_PER_LINEAGE * n_tips)
        populations = sums.gathered(labels, pinned)
        squared = cdist(self.states.centre, populations.centre, "sqeuclidean")
        return PrunedTree(self._joined(populations, series), {}, squared)

    def _grow(
        self,
        draw: int,
        series: bool,
        n_tips: int | None = None,
        terminals: Sequence[Guide] = (),
        labels: Ints | None = None,
    ) -> PrunedTree:
        marked = [own for guide in terminals for own in (guide.avoid, guide.via, *guide.stages) if len(own)]
        if terminals or labels is not None:
            grown = self._span(draw, series, 1, labels, [*marked, *(guide.end for guide in terminals)])
        else:
            grown = self._spanning(draw, series, n_tips or 1)
        tree, populations = grown.skeleton, grown.skeleton.populations

        def holding(states: Ints) -> Mask:
            return np.isin(np.arange(len(tree.parent)), populations.of_state[states])

        ends = [int(populations.of_state[terminal.end[0]]) for terminal in terminals]
        for end, terminal in zip(ends, terminals, strict=True):
            # No lineage runs through another's end, unless it is told to.
            avoid, via = holding(terminal.avoid), holding(terminal.via)
            avoid[ends] = ~via[ends]
            avoid[end] = False
            tree = tree.rerouted(end, via=via, avoid=avoid)
        tips = prune(tree, *map(populations.means, (self.time, self.barred)), kept=ends, n_tips=n_tips)
        return PrunedTree(tree, tips, grown.squared)


def _is_row_of_islands(tree: PrunedTree) -> bool:
    if sum(prominence > 1 for prominence in tree.tips.values()) > 1:  # Others are lobes of an island.
        return False
    skeleton = tree.skeleton
    route = skeleton.routes[max(tree.tips, key=tree.tips.__getitem__)]
    gap = route & (skeleton.link < GAP)
    island = (skeleton.routes & gap).sum(axis=1)
    lengths = np.bincount(island, skeleton.step * (route & ~gap))
    noise = skeleton.populations.noise
    return bool(skeleton.step @ gap > CLEAR * noise and lengths.max() < _LONGEST_ISLAND * noise)
