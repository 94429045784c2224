"""Summarise the cell graph as a few hundred small states, and the edges between them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.graph.graph import Graph
from timeflow.core.graph.index import group_means, kmeans, nearest_centre
from timeflow.core.graph.walk import Walk
from timeflow.core.rows import row_hashes

_MAX_STATES, _CELLS_PER_STATE, _FEWEST_CELLS = 300, 25, 5
_SAMPLE = 40_000
_COUNTED_AT_ONCE = 20_000
_DENOISING = 3
_NEARBY_SHARE = 0.04
_PARTS_TRIED, _DOUBLET_MISFIT = 60, 0.4
_MOST_DOUBLETS = 0.15  # More than this are a shape that only looks like them.
_FEWEST_FEATURES = 8  # With fewer, any point looks like the sum of some two others.


@dataclass(frozen=True)
class States:
    """Each cell's state in `of_cell`; each state's `size` and `centre`; and the `edges` between each two."""

    of_cell: Ints
    size: Ints
    centre: Floats
    edges: Floats
    noise: float
    """The usual distance from a cell to its state's centre."""

    def means(self, values: Floats) -> Floats:
        """Average the cells' values in each state."""
        return group_means(self.of_cell, values)

    @cached_property
    def volume(self) -> Floats:
        """Count the edges at each state's cells."""
        return self.edges.sum(axis=1)

    @cached_property
    def separation(self) -> Floats:
        """Measure between each two states, in units of the noise."""
        return cdist(self.centre, self.centre) / max(self.noise, 1e-30)

    @cached_property
    def doublets(self) -> Mask:
        """Flag the states that look like two larger ones at once: each marker as bright as in either."""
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


def find_states(graph: Graph, walk: Walk, values: Floats) -> States:
    """Cluster the denoised cells. The result depends on neither a seed nor the order of the rows."""
    denoised = walk.average(values, _DENOISING)
    sampled = np.argsort(row_hashes(values))[:_SAMPLE]
    sample = denoised[sampled]
    centres = kmeans(sample, _spread_seeds(sample, min(_MAX_STATES, max(2, len(sample) // _CELLS_PER_STATE))))
    sizes = np.bincount(nearest_centre(centres, sample), minlength=len(centres))
    centres = centres[sizes >= min(_FEWEST_CELLS, sizes.max())]
    state = np.unique(nearest_centre(centres, denoised), return_inverse=True)[1].astype(np.int32)

    centres = group_means(state, values)
    noise = np.median(np.linalg.norm(values[sampled] - centres[state[sampled]], axis=1))
    # With few features states are much narrower than the cloud, so a small share of all cells is the floor.
    pairs = centres[state[sampled]] - centres[state[np.roll(sampled, 1)]]
    floor = np.quantile(np.linalg.norm(pairs, axis=1), _NEARBY_SHARE)
    return States(state, np.bincount(state), centres, _edges_between(graph, state), float(max(noise, floor)))


def _edges_between(graph: Graph, state: Ints) -> Floats:
    n_states = int(state.max()) + 1
    counts = np.zeros(n_states**2)
    for start in range(0, graph.n_points, _COUNTED_AT_ONCE):
        rows = slice(start, start + _COUNTED_AT_ONCE)
        pairs = np.repeat(state[rows] * n_states, graph.degrees[rows])
        pairs += state[graph.targets[graph.starts[start] :][: len(pairs)]]
        counts += np.bincount(pairs, minlength=len(counts))
    return counts.reshape(n_states, n_states)


def _spread_seeds(points: Floats, n_seeds: int) -> Floats:
    """Seed k-means as k-means++ does, which gives a rare lineage more than its share of the states."""
    rng = np.random.default_rng(0)
    seeds, squared = [0], np.full(len(points), np.inf)
    while len(seeds) < n_seeds:
        offsets = points - points[seeds[-1]]
        squared = np.minimum(squared, np.einsum("ij,ij->i", offsets, offsets))
        if not squared.any():
            break
        seeds.append(rng.choice(len(points), p=squared / squared.sum()))
    return points[seeds]
