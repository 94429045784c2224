"""Summarise cells as a few hundred small states, and those as the few dozen populations that a tree joins.

Cells are dealt into folds once, and summed by fold and state. A resample is then a choice of folds, so
its cost does not grow with the number of cells.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from timeflow.graph.graph import Graph, Walk
from timeflow.graph.index import lloyd, nearest_centre
from timeflow.graph.kmeans import cluster_labels, kmeans_seeds
from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.numerics.groups import cross_counts, group_means, group_sums, renumbered
from timeflow.numerics.rows import row_hashes, shuffled_rows

_MAX_STATES, _CELLS_PER_STATE = 300, 5
_SAMPLE, _SEED_SAMPLE, _SEED_VALUES = 40_000, 10_000, 1_000_000
_DENOISING = 2
_NEARBY_SHARE = 0.04
_PARTS_TRIED, _DOUBLET_MISFIT = 20, 0.4
_MOST_DOUBLETS = 0.15  # More than this are a shape that only looks like them.
_FEWEST_FEATURES = 8  # With fewer, any point looks like the sum of some two others.

GAP = 0.012  # Groups of cells that share fewer of their edges have hardly a cell between them.
_FOLDS = 8
_LEFT_OUT = 0.02  # The weight of the cells outside a resample, so that no state is ever empty.
_POPULATIONS = 23  # With many more, a wide cloud falls into lobes that look like branches.
_RESOLUTION = 0.6  # Populations are at least this far apart, in units of the noise.
# Islands stay whole, at twice that. Each has a few odd cells, which are alike and would bridge them.
_ODD_CELLS = 0.03
_FEW_CELLS = 10  # The centre of so small a part of one is mostly noise, so it merges from farther away.


@dataclass(frozen=True)
class States:
    """Each cell's state in `of_cell`, and each state's `size` and `centre`."""

    of_cell: Ints
    size: Ints
    centre: Floats
    noise: float
    """The usual distance from a cell to its state's centre."""

    @classmethod
    def of(cls, state: Ints, values: Floats, sampled: Ints | None = None) -> Self:
        """Describe the states of some cells. The noise is that of the `sampled` ones."""
        sampled = shuffled_rows(values, _SAMPLE) if sampled is None else sampled
        centres = group_means(values, state)
        noise = np.median(np.linalg.norm(values[sampled] - centres[state[sampled]], axis=1))
        # With few features states are much narrower than the cloud, so a small share of cells is the floor.
        pairs = centres[state[sampled]] - centres[state[np.roll(sampled, 1)]]
        floor = np.quantile(np.linalg.norm(pairs, axis=1), _NEARBY_SHARE)
        return cls(state.astype(np.int32), np.bincount(state), centres, float(max(noise, floor)))

    def means(self, values: Floats) -> Floats:
        """Average the cells' values in each state."""
        return group_means(values, self.of_cell)

    @cached_property
    def separation(self) -> Floats:
        """Measure between each two states, in units of the noise."""
        return cdist(self.centre, self.centre) / max(self.noise, TINY)

    @cached_property
    def doublets(self) -> Mask:
        """Flag the states that look like two larger ones at once: each marker as bright as in either.

        Cleaning finds single doublets, but needs the pulses and linear signals, which these cells may lack.
        """
        flagged = np.zeros(len(self.size), bool)
        if self.centre.shape[1] < _FEWEST_FEATURES:
            return flagged
        for state, centre in enumerate(self.centre):
            distances = self.separation[state]
            parts = np.flatnonzero((distances > 2) & (self.size > self.size[state]))
            too_bright = np.linalg.norm(np.maximum(self.centre[parts] - centre, 0), axis=1)
            parts = parts[np.argsort(too_bright)[:_PARTS_TRIED]]
            misfit = centre - np.maximum(self.centre[parts, None], self.centre[parts])
            # Two cells' light adds up, so all markers are a little brighter still.
            misfit -= misfit.mean(axis=2, keepdims=True).clip(0, 2 * self.noise / len(centre) ** 0.5)
            nearer_part = np.minimum.outer(distances[parts], distances[parts]) * self.noise
            flagged[state] = (np.linalg.norm(misfit, axis=2) < _DOUBLET_MISFIT * nearer_part).any()
        return flagged & (self.size[flagged].sum() <= _MOST_DOUBLETS * self.size.sum())


def find_states(
    walk: Walk, values: Floats, *, cells_per_state: int = 25, groups: Ints | None = None
) -> States:
    """Cluster the denoised cells. The result depends on neither a seed nor the order of the rows.

    Each of the `groups` of cells gets at least one state in which it prevails.
    """
    denoised = walk.average(values, _DENOISING)
    sampled = shuffled_rows(values, _SAMPLE)
    sample = denoised[sampled]
    n_states = min(_MAX_STATES, max(2, len(sample) // cells_per_state))
    # Seeding reads its cells once for each seed, so with many features it takes few enough for the cache.
    seeding = sample[: np.clip(_SEED_VALUES // sample.shape[1], 2 * n_states, _SEED_SAMPLE)]
    centres = lloyd(sample, kmeans_seeds(seeding, np.random.default_rng(0).random(n_states)))
    sizes = np.bincount(nearest_centre(centres, sample), minlength=len(centres))
    centres = centres[sizes >= min(math.isqrt(cells_per_state), sizes.max())]  # Far smaller ones dissolve.
    state = nearest_centre(centres, denoised)
    if groups is not None:
        prevails = np.isin(groups, commonest(state, groups)[state])
        state = np.where(prevails, state, len(centres) + groups)
    return States.of(renumbered(state), values, sampled)


def commonest(state: Ints, groups: Ints) -> Ints:
    """Find the group that has the most cells in each state."""
    return cross_counts(state, groups, (int(state.max()) + 1, int(groups.max()) + 1)).argmax(axis=1)


@dataclass(frozen=True)
class Populations:
    """Each state's population in `of_state`, and what the resampled cells tell of each population."""

    of_state: Ints
    size: Floats
    centre: Floats
    variance: Floats
    """The mean squared distance of its cells from its centre."""
    edges: Floats
    """The graph's edges between each two."""
    state_size: Floats

    def means(self, values: Floats) -> Floats:
        """Average the states' values in each population."""
        return group_means(values, self.of_state, self.state_size)

    @cached_property
    def noise(self) -> float:
        """Give the usual distance from a cell to its population's centre."""
        return max(float(np.average(self.variance, weights=self.size)), TINY) ** 0.5

    @cached_property
    def distances(self) -> Floats:
        """Measure between each two centres."""
        return cdist(self.centre, self.centre)

    @cached_property
    def volume(self) -> Floats:
        """Count the edges at each population's cells."""
        return np.maximum(self.edges.sum(axis=1), TINY)

    @cached_property
    def connectivity(self) -> Floats:
        """Give the edges between each two, over the geometric mean of their volumes."""
        return self.edges / np.sqrt(np.outer(self.volume, self.volume))


class StateSums(NamedTuple):
    """By state: the `size`, the `sums` and summed `squares` of the values, and the `edges` to each state.

    Those of :meth:`by_fold` have a leading axis of folds.
    """

    size: Floats
    sums: Floats
    squares: Floats
    edges: Floats

    @classmethod
    def by_fold(cls, graph: Graph, values: Floats, states: States) -> Self:
        """Deal the cells into folds by their values, so that the order of the rows does not matter."""
        n_states, n_bins = len(states.size), _FOLDS * len(states.size)
        fold = (row_hashes(values) >> np.uint64(20)) % np.uint64(_FOLDS)
        cell_bin = fold.astype(np.intp) * n_states + states.of_cell
        sums, squares, edges = (
            np.zeros((n_bins, values.shape[1])),
            np.zeros(n_bins),
            np.zeros((n_bins, n_states)),
        )
        for start in range(0, len(values), _SAMPLE):
            rows = slice(start, start + _SAMPLE)
            bins, chunk = cell_bin[rows], values[rows].astype(float)
            sums += group_sums(chunk, bins, n_bins)
            squares += np.bincount(bins, np.vecdot(chunk, chunk), n_bins)
            sources = np.repeat(bins, graph.degrees[rows])
            targets = states.of_cell[graph.targets[graph.starts[start] :][: len(sources)]]
            edges += cross_counts(sources, targets, (n_bins, n_states))
        parts = np.bincount(cell_bin, minlength=n_bins).astype(float), sums, squares, edges
        return cls(*(np.stack(np.split(part, _FOLDS)) for part in parts))

    def resampled(self, rng: np.random.Generator) -> Self:
        """Take a random half of the folds, which varies as much as a new sample of all the cells would."""
        weights = np.where(rng.permutation(_FOLDS) < _FOLDS // 2, 1, _LEFT_OUT)
        weights /= weights.mean()
        return type(self)(*(np.tensordot(weights, part, axes=1) for part in self))

    def gathered(self, labels: Ints, pinned: Sequence[Ints] = ()) -> Populations:
        """Make a population of the states with each label, and one of each set of `pinned` states."""
        labels = labels.copy()
        for states in pinned:
            labels[states] = labels.max() + 1
        labels = renumbered(labels)
        members, size, centre, variance = self._moments(labels)
        edges = members @ self.edges @ members.T
        return Populations(labels, size, centre, variance, (edges + edges.T) / 2, self.size)

    def clustered(self, rng: np.random.Generator, *, islands: bool, at_least: int = 2) -> Ints:
        """Label the states by k-means, and merge the clusters that noise blurs, or all within an island."""
        # Each resample has up to twice as many, so that no one number decides.
        wanted = min(_POPULATIONS, self.size.sum() ** 0.5) * 2 ** rng.random()
        n_clusters = int(max(at_least, wanted))
        points = self.sums / self.size[:, None]
        seeds = kmeans_seeds(points, rng.random(n_clusters), self.size)
        labels = cluster_labels(lloyd(points, seeds, self.size, rounds=2), points)
        _, size, centres, variance = self._moments(labels)
        limit = (_RESOLUTION * (1 + islands)) ** 2 * np.average(variance, weights=size)
        return _merged(centres, size, float(limit), islands, at_least)[labels]

    def _moments(self, labels: Ints) -> tuple[Floats, Floats, Floats, Floats]:
        # So few states are summed faster by a dense matrix than by group_sums.
        members = np.eye(labels.max() + 1)[:, labels]
        size = members @ self.size
        centre = members @ self.sums / size[:, None]
        return members, size, centre, np.maximum(members @ self.squares / size - (centre**2).sum(axis=1), 0)


@dataclass(frozen=True)
class StateGraph:
    """Cells with their `values` and a `walk` among them, their `states`, and those states' `sums` by fold."""

    walk: Walk
    values: Floats
    states: States
    sums: StateSums

    @classmethod
    def of(cls, graph: Graph, values: Floats, states: Ints | None = None, groups: Ints | None = None) -> Self:
        """Take each cell's state from `states`, or find it as :func:`find_states` does."""
        walk = Walk(graph)
        if states is None:
            found = find_states(walk, values, cells_per_state=_CELLS_PER_STATE, groups=groups)
        else:
            found = States.of(states, values)
        return cls(walk, values, found, StateSums.by_fold(graph, values, found))

    @cached_property
    def edges(self) -> Floats:
        """Count the graph's edges between each two states."""
        return self.sums.edges.sum(axis=0)

    @cached_property
    def steps(self) -> Floats:
        """Give the chance that a walk steps from each state to each."""
        return self.edges / (self.edges.sum(axis=1, keepdims=True) + TINY)

    @cached_property
    def continua(self) -> Ints:
        """Number each cell's unbroken stretch: the states that more than a few stray cells join."""
        is_joined = np.sqrt(self.steps * self.steps.T) > GAP
        return connected_components(is_joined, directed=False)[1][self.states.of_cell]

    def count(self, cells: Ints) -> Ints:
        """Count some cells in each state."""
        return np.bincount(self.states.of_cell[cells], minlength=len(self.states.size))


def _merged(centres: Floats, size: Floats, limit: float, islands: bool, fewest: int) -> Ints:
    """Merge the closest two clusters for as long as their squared distance is under `limit`."""
    labels = np.arange(len(size))
    while len(size) > fewest:
        inflation = islands * (_FEW_CELLS / size + (_ODD_CELLS * size.sum() / size) ** 2)
        squared = cdist(centres, centres, "sqeuclidean") / (1 + inflation + inflation[:, None])
        np.fill_diagonal(squared, np.inf)
        one, other = sorted(divmod(int(squared.argmin()), len(size)))
        if squared[one, other] > limit:
            break
        centres[one] += (centres[other] - centres[one]) * size[other] / (size[one] + size[other])
        size[one] += size[other]
        kept = np.arange(len(size)) != other
        centres, size = centres[kept], size[kept]
        labels = np.where(labels == other, one, labels - (labels > other))
    return labels
