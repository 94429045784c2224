"""Place new cells among a bounded number of reference cells, and tell how well they fit there.

A cell's novelty is ``d / (u √s)``. Here d is its mean distance to its neighbours in the reference, s is the
mean of their own such distances, and the unit u lets 1% of the reference exceed 1.

A single cell's distance cannot tell a changed cell from a foreign one: an activated monocyte is as far from
the reference as an NK cell that the reference lacks. Their populations can. Noise cancels among a cell and
its neighbours in the same sample, and what remains is how far they are displaced together.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from timeflow.graph.index import Index, Neighbors
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import indicator
from timeflow.numerics.rows import row_hashes, shuffled_rows

N_NEIGHBORS = 10
USUAL_SHARE = 0.99
"""The share of the reference's own cells whose novelty is at most 1."""
_CALIBRATION_CELLS = 20_000
_SAMPLE_NEIGHBORS, _SAMPLE_CELLS = 15, 20_000
_DIMMING = (1, 1 / 2, 0)  # The shares of a bright marker that are tried in turn.
_MANY_BRIGHT = 0.2
# These two are in units of novelty. Healthy populations are displaced by under 0.3, monocytes in a viral
# infection by up to 0.55, and a lineage that the reference lacks by 0.7 or more.
_FOREIGN_POPULATION = 0.6
_FOREIGN_CELL = 1.5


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
        spacing = _other_neighbors(index, points).distances.mean(axis=1)
        sample = population[shuffled_rows(population, _CALIBRATION_CELLS)]
        outlier_score = _outlier_score(_other_neighbors(index, sample), spacing)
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
        found = _other_neighbors(self._index, cells)
        return found.indices, _outlier_score(found, self.spacing) / np.float32(self.unit)


def _other_neighbors(index: Index, cells: Floats) -> Neighbors:
    """Search, leaving out a point that is the cell itself, so that reference cells are judged as new ones."""
    k = min(N_NEIGHBORS, index.n_points - 1)
    found = index.search(cells, k + 1)
    itself = np.flatnonzero(found.distances[:, 0] == 0)
    for array in (found.indices, found.distances):
        array[itself, :-1] = array[itself, 1:]
    return Neighbors(found.indices[:, :-1], found.distances[:, :-1])


def average(neighbors: Ints, table: Floats) -> Floats:
    """Average the rows of `table` over each cell's neighbours."""
    return indicator(neighbors, len(table)).T @ table / neighbors.shape[1]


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


@dataclass(frozen=True)
class Placement:
    """Each cell's nearest points and its novelty. `novel` cells are flagged, and `foreign` ones kept off."""

    neighbors: Ints
    novelty: Floats
    novel: Mask
    foreign: Mask
    # For each marker, the mean distance from their nearest points of the novel cells of either kind.
    kept_displacement: Floats
    foreign_displacement: Floats


def place(atlas: Atlas, cells: Floats, max_novelty: float) -> Placement:
    """Place the `cells` of one sample."""
    neighbors, novelty = atlas.locate(cells)
    too_bright = np.flatnonzero((cells > atlas.ceiling).any(axis=1))
    overshoot = (cells[too_bright] - atlas.ceiling).max(axis=1) / atlas.reach(neighbors[too_bright])
    novelty[too_bright] = np.maximum(novelty[too_bright], 1 + overshoot + np.finfo(np.float32).eps)
    unusual = np.flatnonzero(novelty > 1)
    neighbors[unusual] = _dimmed(atlas, cells[unusual], neighbors[unusual], novelty[unusual])

    novel, foreign = novelty > max_novelty, np.zeros(len(cells), bool)
    if not novel.any():
        return Placement(neighbors, novelty, novel, foreign, *np.zeros((2, cells.shape[1])))

    def residuals(rows: Ints | Mask) -> Floats:
        return np.minimum(cells[rows], atlas.ceiling) - average(neighbors[rows], atlas.points)

    pool, limit = shuffled_rows(cells, _SAMPLE_CELLS), max_novelty * atlas.reach(neighbors[novel])
    in_sample = Index(cells[pool]).search(cells[novel], min(_SAMPLE_NEIGHBORS, len(pool))).indices
    together, alone = (_without_brightest(r) for r in (average(in_sample, residuals(pool)), residuals(novel)))
    foreign[novel] = (together > _FOREIGN_POPULATION * limit) | (alone > _FOREIGN_CELL * limit)
    away = cells[novel] - average(neighbors[novel], atlas.points)
    means = (away[own].sum(axis=0) / max(own.sum(), 1) for own in (~foreign[novel], foreign[novel]))
    return Placement(neighbors, novelty, novel, foreign, *means)


def _dimmed(atlas: Atlas, cells: Floats, neighbors: Ints, novelty: Floats) -> Ints:
    """Search again for novel cells that are too bright in one marker, lowering it until they fit.

    Otherwise they would lie with whichever cells are brightest in that marker, and not with their own type.
    """
    excess = cells - average(neighbors, atlas.points)
    beyond = (cells - atlas.ceiling).max(axis=1) > 0
    bright: Mask = beyond | (excess.max(axis=1) > atlas.reach(neighbors))
    markers = np.where(beyond[:, None], cells - atlas.ceiling, excess).argmax(axis=1)
    # A cell that lands among bright ones shows no excess, so it tries the marker that most others show.
    votes = np.bincount(markers[bright], minlength=1)
    markers[~bright] = votes.argmax()
    rows = np.flatnonzero(bright | (votes.max() > _MANY_BRIGHT * len(cells)))
    for height in _DIMMING:
        if not len(rows):
            break
        dimmed, place = np.minimum(cells[rows], atlas.ceiling), (np.arange(len(rows)), markers[rows])
        dimmed[place] = height * dimmed[place] + (1 - height) * atlas.floor[markers[rows]]
        dimmed[place] = average(atlas.locate(dimmed)[0], atlas.points)[place]
        found, left = atlas.locate(dimmed)
        # A cell that does not fit even so stays where it was.
        fits = left <= np.minimum(novelty[rows], _FOREIGN_CELL)
        neighbors[rows[fits]], novelty[rows[fits]] = found[fits], left[fits]
        rows = rows[novelty[rows] > 1]
    return neighbors


def _without_brightest(residuals: Floats) -> Floats:
    """Give each row's length, leaving out the marker in which it is brightest."""
    return np.sqrt(np.maximum((residuals**2).sum(axis=1) - residuals.max(axis=1).clip(min=0) ** 2, 0))
