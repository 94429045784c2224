"""Tell a marker's positive cells from its noise, and find the cell that a signature describes.

A tail thins out quickly, and its cells are otherwise like those that lack the marker. A population either
forms a plateau or a peak in the marker's histogram, or else differs in the other markers too, so that the
cells most like it in those are bright as well. The second sign holds however rare the population is.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.ndimage import gaussian_filter1d

from timeflow.cytometry.cleaning.modes import peaks_and_valleys
from timeflow.graph.index import Index
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.rows import shuffled_rows

FEWEST_CELLS = 5
"""Fewer cells than this are strays, not a population."""
POSITIVE = 2.5
"""A population is positive this many standard deviations of the noise above the negative level."""
CELLS_SAMPLED = 120_000
"""Of more cells, a random part of this size shows all but the very rarest populations."""

_CELLS_QUERIED = 500  # So many cells have their neighbours looked up, which bounds the cost.
_NEIGHBORS = 10
_BASE_QUANTILE = 0.1
_BINS, _BANDWIDTH = 120, 4
_TAIL = 0.02  # Without a valley, fewer cells than this share are the tail of the others.

# As shares of the way from a marker's negative to its positive level. "Low" is the more lenient, because
# it often means dim, as CD38 is on stem cells.
_HIGH, _LOW = 0.75, 0.5
_TOLERANCE = 0.15  # What noise makes of such a share within one population.
_MOST_NEIGHBORS = 20
_ENOUGH_CELLS = 15  # If so many of a random part match, the other cells are not looked at.
_CELLS_COMPARED = 2_000


@dataclass(frozen=True)
class Levels:
    """A marker's `negative` and `positive` level, and what gives the `denoised` level of some cells."""

    negative: float
    positive: float
    denoised: Callable[[Ints], Floats]

    def share(self, level: Floats) -> Floats:
        """Give 0 at the negative level, and 1 at the positive one."""
        return (level - self.negative) / max(self.positive - self.negative, 1e-30)


def _measured_levels(values: Floats, zero: float = np.inf) -> Levels:
    """Take the values as they are. The negative level is no higher than `zero`, which means no signal."""
    negative = min(float(np.quantile(values, _BASE_QUANTILE)), zero)
    return Levels(negative, _top(values, 2 * FEWEST_CELLS), values.__getitem__)


def population_levels(values: Floats, zero: float, others: Callable[[], Floats]) -> Levels | None:
    """Find a marker's levels, or None if no population is positive.

    `others` gives the cells' coordinates without this marker. The rows must be in a random order.
    """
    measured = _measured_levels(values, zero)
    shares = measured.share(values)
    upper, middle = int(np.sum(shares > 2 / 3)), int(np.sum(np.abs(shares - 1 / 2) <= 1 / 6))
    if 2 * upper >= max(middle, 1):
        return replace(measured, positive=float(np.median(values[shares > 1 / 2])))
    points = others()
    return _levels_among_like_cells(values, points) if points.shape[1] else measured


def boundary(values: Floats, levels: Levels) -> float | None:
    """Split the cells at the deepest valley between the two levels, or else half way.

    None if that would leave their one peak whole or cut through it: it may be stain as well as background.
    """
    shares, unsaturated = levels.share(values), values < values.max()
    # Counts of zero and saturated events pile up at one value, beside which there is always a valley.
    share = _deepest_valley(shares[unsaturated & (values != 0)]) or _deepest_valley(shares[unsaturated])
    if share is None:
        share, density = 0.5, _density(shares)
        in_peak = density[_BINS // 2] > density.max() / 2 and density[-1] < density.max() / 4
        if in_peak or np.mean(shares < share) < _TAIL:
            return None
    return float(levels.negative + share * (levels.positive - levels.negative))


def _density(shares: Floats) -> Floats:
    return gaussian_filter1d(np.histogram(shares, _BINS, (0, 1))[0].astype(float), _BANDWIDTH)


def _deepest_valley(shares: Floats) -> float | None:
    # The square root gives all counts the same sampling error, of a half.
    height = np.pad(np.sqrt(_density(shares)), 1)
    valleys = peaks_and_valleys(height, 0.5)[1]
    depth = [1 - height[valley] / min(height[:valley].max(), height[valley:].max()) for valley in valleys]
    return (valleys[np.argmax(depth)] - 0.5) / _BINS if valleys else None


def without_marker(points: Floats, values: Floats) -> Floats:
    """Leave out the coordinates that hold a marker's `values`, on whatever scale."""
    cells = np.r_[np.arange(min(len(values), _CELLS_QUERIED)), _highest(values, _CELLS_QUERIED)]
    steps = np.diff(points[cells[np.argsort(values[cells])]], axis=0)
    return points[:, (steps < 0).any(axis=0)]


def _levels_among_like_cells(values: Floats, points: Floats) -> Levels | None:
    index = Index(points)
    k = int(np.clip(len(values) // 20, 1, _NEIGHBORS))

    def expected(cells: Ints) -> Floats:
        # The nearest is the cell itself.
        return values[index.search(points[cells], k + 1).indices[:, 1:]].mean(axis=1)

    usual = expected(np.arange(min(len(values), _CELLS_QUERIED)))
    noise = np.std((values[: len(usual)] - usual)[usual <= np.median(usual)])
    negative = float(np.quantile(usual, _BASE_QUANTILE))

    def denoised(own: Floats, alike: Floats) -> Floats:
        # A geometric mean is high only if both are. A rare cell's neighbours are never all of its kind.
        return negative + np.sqrt(np.maximum(own - negative, 0) * np.maximum(alike - negative, 0))

    bright = _highest(values, _CELLS_QUERIED)
    own, alike = values[bright], expected(bright)
    if _top(np.minimum(own, alike)) - negative <= POSITIVE * noise:
        return None
    positive = float(np.median(np.sort(denoised(own, alike))[-FEWEST_CELLS:]))
    return Levels(negative, positive, lambda cells: denoised(values[cells], expected(cells)))


@dataclass(frozen=True)
class Match:
    """A typical `cell` of the population that comes closest to a signature, and the markers that it fails."""

    cell: int
    n_cells: int
    """How many of the cells that were queried do match."""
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

    def score(self, margins: Floats) -> Floats:
        """Rank cells by their worst marker. As in gating, low markers that are low enough count no more."""
        worst = margins[:, self.deciding].min(axis=1)
        if not (leading := self.deciding & self.high).any():
            return worst
        return np.where(worst < 0, worst, margins[:, leading].min(axis=1))


def match_signature(markers: Floats, high: Mask, zeros: Floats, points: Floats, among: Mask) -> Match:
    """Find the population, `among` the cells, that is `high` in some `markers` and low in the rest.

    A cell's level counts only as far as its neighbours in `points` bear it out, since the most extreme
    events are noise or debris. `zeros` are the markers' values in the absence of any signal.
    """
    order = shuffled_rows(points)  # So that row order does not break the ties.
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
            reached = _top(around(_highest(values, _CELLS_QUERIED // 5))[:, marker])
            found = replace(found, positive=min(found.positive, reached))
        levels.append(found or _measured_levels(values))
        absent[marker] = high[marker] and not found
    signature = _Signature(levels, high, absent if absent.all() else ~absent)

    # The very brightest events may be debris that has the population for its neighbours.
    if (usual := np.all([values[cells] <= _top(values) for values in markers.T], axis=0)).any():
        cells = cells[usual]
    cells = cells[_highest(signature.score(signature.margins(markers[cells].T)), _CELLS_QUERIED)]
    # High markers need the neighbours. Low ones may part a rare population from its neighbours.
    margins = np.minimum(
        signature.margins(own.denoised(cells) for own in levels) + _TOLERANCE * high,
        signature.margins(around(cells).T) + _TOLERANCE * ~high,
    )
    score = signature.score(margins)
    best = _highest(score, FEWEST_CELLS)
    enough = max(float(np.median(score[best])) - _TOLERANCE, 0)
    alike = np.flatnonzero(score >= min(float(score[best].min()), enough))
    core = alike[_highest(margins[alike].sum(axis=1), max(FEWEST_CELLS, len(alike) // 2))]
    missed = ~absent & (np.median(margins[best], axis=0) < 0)
    return Match(most_typical(cells[core], points), int(np.sum(score >= 0)), absent, missed)


def most_typical(cells: Ints, points: Floats) -> int:
    """Pick the one of `cells` around which the others crowd most."""
    cells = cells[shuffled_rows(points[cells])]
    group = points[cells[:_CELLS_COMPARED]]
    distances = Index(group).search(points[cells], min(len(group), FEWEST_CELLS + len(group) // 10)).distances
    return int(cells[distances.mean(axis=1).argmin()])


def _top(values: Floats, count: int = FEWEST_CELLS) -> float:
    """Give the value that `count` cells reach, or a twentieth of them if that is fewer."""
    rank = len(values) - max(1, min(count, len(values) // 20))
    return float(np.partition(values, rank)[rank])


def _highest(values: Floats, count: int) -> Ints:
    """Find the positions of the `count` greatest values, in no order."""
    return np.argpartition(values, max(0, len(values) - count))[-count:]
