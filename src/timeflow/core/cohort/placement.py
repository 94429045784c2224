"""Place one sample on an atlas, and tell cells that are only unusual from those that belong nowhere on it.

A single cell's distance cannot tell the two apart: an activated monocyte is as far from the reference as an
NK cell that the reference lacks. Their populations can. Noise cancels among a cell and its likes in the same
sample, and what remains is how far they are displaced together.
"""

from dataclasses import dataclass

import numpy as np

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.cohort.atlas import Atlas, average
from timeflow.core.cohort.staining import sampled
from timeflow.core.graph.index import Index

_N_LIKES, _MOST_LIKES = 15, 20_000
_DIMMING = (1, 1 / 2, 0)  # The shares of a bright marker that are tried in turn.
_MANY_BRIGHT = 0.2
# These two are in units of novelty. Healthy populations are displaced by under 0.3, monocytes in a viral
# infection by up to 0.55, and a lineage that the reference lacks by 0.7 or more.
_FOREIGN_POPULATION = 0.6
_FOREIGN_CELL = 1.5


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

    pool, limit = sampled(cells, _MOST_LIKES), max_novelty * atlas.reach(neighbors[novel])
    likes = Index(cells[pool]).search(cells[novel], min(_N_LIKES, len(pool))).indices
    together, alone = (_without_brightest(r) for r in (average(likes, residuals(pool)), residuals(novel)))
    foreign[novel] = (together > _FOREIGN_POPULATION * limit) | (alone > _FOREIGN_CELL * limit)
    away = cells[novel] - average(neighbors[novel], atlas.points)
    means = (away[own].sum(axis=0) / max(own.sum(), 1) for own in (~foreign[novel], foreign[novel]))
    return Placement(neighbors, novelty, novel, foreign, *means)


def _dimmed(atlas: Atlas, cells: Floats, neighbors: Ints, novelty: Floats) -> Ints:
    """Search again for novel cells that are too bright in one marker, lowering it until they fit.

    Otherwise they would lie with whichever cells are brightest in that marker, and not with their likes.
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
