"""Summarise the cells as a few hundred small states."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.graph.index import group_means, kmeans, nearest_centre
from timeflow.core.graph.walk import Walk
from timeflow.core.rows import row_hashes
from timeflow.core.seeds import spread_seeds

_MAX_STATES = 300
_SMALLEST = 0.2  # A state with less than this share of the usual size is dissolved.
_SAMPLE, _SEED_SAMPLE, _SEED_VALUES = 40_000, 10_000, 1_000_000
_DENOISING = 2
_NEARBY_SHARE = 0.04
_PARTS_TRIED, _DOUBLET_MISFIT = 60, 0.4
_MOST_DOUBLETS = 0.15  # More than this are a shape that only looks like them.
_FEWEST_FEATURES = 8  # With fewer, any point looks like the sum of some two others.


@dataclass(frozen=True)
class States:
    """Each cell's state in `of_cell`, and each state's `size` and `centre`."""

    of_cell: Ints
    size: Ints
    centre: Floats
    noise: float
    """The usual distance from a cell to its state's centre."""

    def means(self, values: Floats) -> Floats:
        """Average the cells' values in each state."""
        return group_means(self.of_cell, values)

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


def find_states(
    walk: Walk, values: Floats, *, cells_per_state: int = 25, groups: Ints | None = None
) -> States:
    """Cluster the denoised cells. The result depends on neither a seed nor the order of the rows.

    Each of the `groups` of cells gets at least one state in which it prevails.
    """
    denoised = walk.average(values, _DENOISING)
    sampled = np.argsort(row_hashes(values))[:_SAMPLE]
    sample = denoised[sampled]
    n_states = min(_MAX_STATES, max(2, len(sample) // cells_per_state))
    # Seeding reads its cells once for each seed, so with many features it takes few enough for the cache.
    seeding = sample[: np.clip(_SEED_VALUES // sample.shape[1], 4 * n_states, _SEED_SAMPLE)]
    centres = kmeans(sample, spread_seeds(seeding, n_states, np.random.default_rng(0)))
    sizes = np.bincount(nearest_centre(centres, sample), minlength=len(centres))
    centres = centres[sizes >= min(max(2, _SMALLEST * cells_per_state), sizes.max())]
    state = nearest_centre(centres, denoised)
    if groups is not None:
        prevails = np.isin(groups, commonest(state, groups)[state])
        state = np.where(prevails, state, len(centres) + groups)
    state = np.unique(state, return_inverse=True)[1].astype(np.int32)

    centres = group_means(state, values)
    noise = np.median(np.linalg.norm(values[sampled] - centres[state[sampled]], axis=1))
    # With few features states are much narrower than the cloud, so a small share of all cells is the floor.
    pairs = centres[state[sampled]] - centres[state[np.roll(sampled, 1)]]
    floor = np.quantile(np.linalg.norm(pairs, axis=1), _NEARBY_SHARE)
    return States(state, np.bincount(state), centres, float(max(noise, floor)))


def commonest(state: Ints, groups: Ints) -> Ints:
    """Find the group that has the most cells in each state."""
    shape = int(state.max()) + 1, int(groups.max()) + 1
    counts = np.bincount(np.ravel_multi_index((state, groups), shape), minlength=shape[0] * shape[1])
    return counts.reshape(shape).argmax(axis=1)
