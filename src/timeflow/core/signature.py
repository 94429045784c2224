"""Find the cell that a marker signature, such as CD34 high and CD38 low, describes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.graph.index import Index
from timeflow.core.levels import (
    CELLS_ASKED,
    CELLS_SAMPLED,
    FEWEST_CELLS,
    Levels,
    highest,
    measured_levels,
    population_levels,
    top,
    without_marker,
)
from timeflow.core.rows import row_hashes

# As shares of the way from a marker's negative to its positive level. "Low" is the more lenient, because
# it often means dim, as CD38 is on stem cells.
_HIGH, _LOW = 0.75, 0.5
_TOLERANCE = 0.15  # What noise makes of such a share within one population.
_MOST_NEIGHBORS = 20
_ENOUGH_CELLS = 15  # If so many of a random part match, the other cells are not looked at.
_CELLS_COMPARED = 2_000


@dataclass(frozen=True)
class Match:
    """A typical `cell` of the population that comes closest to a signature, and the markers that it fails."""

    cell: int
    n_cells: int
    """How many of the cells that were asked do match."""
    absent: Mask
    """Markers that should be high, for which no population is positive. They only break ties."""
    missed: Mask
    """Other markers, in which that population is not at the wanted level."""


@dataclass(frozen=True)
class _Signature:
    levels: list[Levels]
    high: Mask
    deciding: Mask

    def margins(self, columns: Iterable[Floats]) -> Floats:
        """Give cells × markers: how far each value lies on the right side of its marker's limit."""
        shares = np.column_stack(
            [own.share(values) for own, values in zip(self.levels, columns, strict=True)]
        )
        return np.where(self.high, shares - _HIGH, _LOW - shares)

    def merit(self, margins: Floats) -> Floats:
        """Rank cells by their worst marker. As in gating, low markers that are low enough count no more."""
        worst = margins[:, self.deciding].min(axis=1)
        if not (leading := self.deciding & self.high).any():
            return worst
        return np.where(worst < 0, worst, margins[:, leading].min(axis=1))


def match_signature(markers: Floats, high: Mask, zeros: Floats, points: Floats, among: Mask) -> Match:
    """Find the population, `among` the cells, that is `high` in some `markers` and low in the rest.

    A cell is credited only with what its neighbours in `points` bear out, since the most extreme events are
    noise or debris. `zeros` are the markers' values in the absence of any signal.
    """
    order = np.argsort(row_hashes(points))  # So that row order does not break the ties.
    if len(order) > CELLS_SAMPLED and among[some := order[:CELLS_SAMPLED]].any():
        match = _match(markers[some], high, zeros, points[some], among[some])
        if match.n_cells >= _ENOUGH_CELLS and not match.absent.any():
            return replace(match, cell=int(some[match.cell]))
    match = _match(markers[order], high, zeros, points[order], among[order])
    return replace(match, cell=int(order[match.cell]))


def _match(markers: Floats, high: Mask, zeros: Floats, points: Floats, among: Mask) -> Match:
    """Match cells whose rows are in a random order."""
    cells = np.flatnonzero(among)
    index, k = Index(points), int(np.clip(np.sqrt(len(cells)) / 8, 1, _MOST_NEIGHBORS))

    def around(some: Ints) -> Floats:
        return markers[index.search(points[some], k).indices].mean(axis=1)

    levels, absent = [], np.zeros_like(high)
    for marker, values in enumerate(markers.T):
        others = partial(without_marker, points, values)
        found = population_levels(values, zeros[marker], others) if high[marker] else None
        if found:
            # No more is asked than the brightest neighbourhoods reach, which dropouts and rarity dim.
            reached = top(around(highest(values, CELLS_ASKED // 5))[:, marker])
            found = replace(found, positive=min(found.positive, reached))
        levels.append(found or measured_levels(values))
        absent[marker] = high[marker] and not found
    signature = _Signature(levels, high, absent if absent.all() else ~absent)

    # The very brightest events may be debris that has the population for its neighbours.
    if (usual := np.all([values[cells] <= top(values) for values in markers.T], axis=0)).any():
        cells = cells[usual]
    cells = cells[highest(signature.merit(signature.margins(markers[cells].T)), CELLS_ASKED)]
    # High markers need the neighbours. Low ones may part a rare population from its neighbours.
    margins = np.minimum(
        signature.margins(own.credited(cells) for own in levels) + _TOLERANCE * high,
        signature.margins(around(cells).T) + _TOLERANCE * ~high,
    )
    merit = signature.merit(margins)
    best = highest(merit, FEWEST_CELLS)
    enough = max(float(np.median(merit[best])) - _TOLERANCE, 0)
    alike = np.flatnonzero(merit >= min(float(merit[best].min()), enough))
    core = alike[highest(margins[alike].sum(axis=1), max(FEWEST_CELLS, len(alike) // 2))]
    missed = ~absent & (np.median(margins[best], axis=0) < 0)
    return Match(most_typical(cells[core], points), int(np.sum(merit >= 0)), absent, missed)


def most_typical(cells: Ints, points: Floats) -> int:
    """Pick the one of `cells` around which the others crowd most."""
    cells = cells[np.argsort(row_hashes(points[cells]))]
    group = points[cells[:_CELLS_COMPARED]]
    distances = Index(group).search(points[cells], min(len(group), FEWEST_CELLS + len(group) // 10)).distances
    return int(cells[distances.mean(axis=1).argmin()])
