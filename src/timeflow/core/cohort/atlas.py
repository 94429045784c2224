"""Find where new cells lie among a bounded number of reference cells, and how well they fit there."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from timeflow.core.arrays import Floats, Ints
from timeflow.core.graph.index import Index, Neighbors
from timeflow.core.rows import row_hashes

N_NEIGHBORS = 10
USUAL_SHARE = 0.99
"""The share of the reference's own cells whose novelty is at most 1."""
_CALIBRATION_CELLS = 20_000


@dataclass(frozen=True)
class Atlas:
    """Distinct `points` in random order, each one's mean distance to its neighbours, and novelty's unit."""

    points: Floats
    spacing: Floats
    unit: float

    @classmethod
    def of(cls, points: Floats, population: Floats) -> Self:
        """Calibrate on the `population` from which the points were chosen."""
        index = Index(points)
        spacing = other_neighbors(index, points).distances.mean(axis=1)
        sample = population[shuffled(population)[:_CALIBRATION_CELLS]]
        outlier_score = _outlier_score(other_neighbors(index, sample), spacing)
        return cls(points, spacing, float(np.quantile(outlier_score, USUAL_SHARE)))

    @cached_property
    def _index(self) -> Index:
        return Index(self.points)

    @cached_property
    def floor(self) -> Floats:
        """Each marker's least value."""
        return self.points.min(axis=0)

    @cached_property
    def ceiling(self) -> Floats:
        """Each marker's greatest value."""
        return self.points.max(axis=0)

    def reach(self, neighbors: Ints) -> Floats:
        """Give the distance from each cell's `neighbors` at which its novelty is 1."""
        return np.maximum(self.unit * np.sqrt(average(neighbors, self.spacing)), np.float32(1e-15))

    def locate(self, cells: Floats) -> tuple[Ints, Floats]:
        """Give each cell's nearest points, nearest first, and its novelty."""
        found = other_neighbors(self._index, cells)
        return found.indices, _outlier_score(found, self.spacing) / np.float32(self.unit)


def other_neighbors(index: Index, cells: Floats) -> Neighbors:
    """Search, leaving out a point that is the cell itself, so that reference cells are judged as new ones."""
    k = min(N_NEIGHBORS, index.n_points - 1)
    found = index.search(cells, k + 1)
    itself = np.flatnonzero(found.distances[:, 0] == 0)
    for array in (found.indices, found.distances):
        array[itself, :-1] = array[itself, 1:]
    return Neighbors(found.indices[:, :-1], found.distances[:, :-1])


def average(neighbors: Ints, table: Floats) -> Floats:
    """Average the rows of `table` over each cell's neighbours."""
    n_cells, k = neighbors.shape
    entries = np.ones(neighbors.size, table.dtype), neighbors.ravel(), np.arange(0, neighbors.size + 1, k)
    return sparse.csr_array(entries, (n_cells, len(table))) @ table / k


def shuffled(cells: Floats) -> Ints:
    """Give a random order that depends on the cells' values alone."""
    return np.argsort(row_hashes(cells), kind="stable")


def choose_points(cells: Floats, strata: Ints, n_points: int) -> Ints:
    """Draw distinct cells, each stratum in proportion to the root of its size, so that rare stages stay."""
    hashes, distinct = np.unique(row_hashes(cells), return_index=True)
    priority = hashes / 2.0**64 * np.sqrt(np.bincount(strata))[strata[distinct]]
    return distinct[np.sort(np.argsort(priority, kind="stable")[:n_points])]


def _outlier_score(found: Neighbors, spacing: Floats) -> Floats:
    """Measure the distance to the neighbours, half way between absolute and relative to their own spacing.

    By absolute distance all sparse populations look new. By relative distance, nothing near them does.
    """
    local = np.maximum(average(found.indices, spacing), np.float32(1e-30))
    return found.distances.mean(axis=1) / np.sqrt(local)
