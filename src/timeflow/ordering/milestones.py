r"""Make times follow milestones: stages that the user knows a lineage to pass, in order.

A lineage is a line through its milestones, and a cell's guided time is where it projects on that line. With
the distances :math:`a` and :math:`b` to the ends of a stretch of length :math:`l`, its foot and height are

.. math:: f = (a^2 - b^2 + l^2) / 2l, \qquad h^2 = a^2 - f^2.

That is done twice. Distances through the graph follow every bend: they tell which cells are on the way, and
undo a stretch that ran backwards. Mahalanobis distances, in the scatter within the milestones, then let those
markers count that tell the milestones apart (Fisher 1936), unless a straight line misses the cells.
Last, a smooth correction parts the milestones that still overlap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import expit

from timeflow.graph.graph import Graph, Walk
from timeflow.numerics.arrays import TINY, Floats, Ints, Mask, inspected_rows
from timeflow.numerics.groups import renumbered, within_groups
from timeflow.numerics.rows import shuffled_rows
from timeflow.numerics.threads import in_threads, over_rows
from timeflow.ordering.paths.tree import shortest_paths, step_lengths
from timeflow.ordering.tree.fates import Lines

_CORE = 10  # So many cells stand for a milestone in the graph.
_FARTHEST = 3  # Times the median distance from a milestone's centre. Farther cells were named by mistake.
_OFF_ROUTE = 0.5, 1  # The heights, as shares of a route's length, between which a cell leaves it.
_STRAIGHT = 0.5, 0.75  # How well the straight lines must explain the cells, against the graph's times.
_TOLERANCE, _AT_END = 0.5, 4  # Squared heights at which a line's vote falls by e, and that an end holds.
_MISNAMED = 0.05  # The chance that a cell is named by mistake.
_STRAYS = 0.005  # The very farthest cells may be strays.
_CLOSED = 0.75  # A cycle's distances are within this factor of a circle's.
_BINS, _HUBER_ROUNDS = 20, 2


class Route(NamedTuple):
    """The cells of a lineage's `milestones` in order, from the root on, and those to `avoid`."""

    milestones: list[Ints]
    avoid: Ints


class Projection(NamedTuple):
    """Each cell's `time` along the routes, its nearest `route`, and how far it is `on` that, from 0 to 1."""

    time: Floats
    route: Ints
    on: Floats
    heights: Floats  # cells × routes, squared and in units of the `noise`
    noise: float  # the milestones' own squared height


def without_outliers(cells: Ints, points: Floats) -> Ints:
    """Leave out the cells of a milestone that lie far from all its others."""
    distances = _from_centre(cells, points)
    return cells[distances <= _FARTHEST * np.median(distances)] if np.median(distances) else cells


def contradictions(route: Route, time: Floats) -> list[int]:
    """List the milestones that these times put before the one that they should follow."""
    medians = [np.median(time[cells]) for cells in route.milestones]
    return (np.flatnonzero(np.diff(medians) < 0) + 1).tolist()


@dataclass(frozen=True)
class Guidance:
    """The cells' `points`, and a connected `graph` of them."""

    graph: Graph
    points: Floats
    aside: Mask  # on an arm from another root, which no route describes

    def follow(self, length: Floats, routes: Sequence[Route]) -> tuple[Floats, Lines]:
        """Move the cells that lie on the `routes` from their unguided path `length` to their place there."""
        # The graph's own times count as half a milestone, and so does one of very few cells.
        told = np.array(
            [sum(1 if 2 * len(own) >= _CORE else 0.5 for own in route.milestones[1:]) for route in routes]
        )
        routes = [route._replace(milestones=list(map(self._filled, route.milestones))) for route in routes]
        named = np.concatenate([cells for route in routes for cells in route.milestones])
        along = _projected(routes, in_threads(self._through_graph, routes))
        along = along._replace(on=along.on * ~self.aside)
        is_overruled = [len(route.avoid) > 0 or bool(contradictions(route, length)) for route in routes]
        share = along.on * np.take(is_overruled, along.route)
        length = length + share * (_in_units_of(length, along.time, named) - length)

        whitened = self._whitened(routes)
        measured = [_straight(whitened, route) for route in routes]
        straight = _projected(routes, measured)
        rows = inspected_rows(len(length))
        misfits = [
            _misfit(whitened[rows], t[rows], along.route[rows], along.on[rows])
            for t in (length, straight.time)
        ]
        trusted = float(np.interp(misfits[0] / misfits[1], _STRAIGHT, [0, 1]))
        on = np.maximum(along.on, straight.on) * ~self.aside
        share = on * trusted * (told / (told + 0.5))[along.route]
        # A cell at one route's end, and farther from another's line, is of that end alone.
        to_end = np.min([distances[-1] for distances, _ in measured], axis=0)[:, None] ** 2
        against = np.maximum(straight.heights * straight.noise - to_end, 0)
        allowed = np.exp(-against / 2 * (to_end < _AT_END * straight.noise))
        least = straight.heights.min(axis=1, keepdims=True)
        votes = np.exp((least - straight.heights) / _TOLERANCE)
        lines = Lines(votes, allowed, trusted, (along.on < 0.5) & ~self.aside)
        length = length + share * (_in_units_of(length, straight.time, named) - length)
        # An end alone says nothing of the stages before it, and a loop has no first and last.
        staged = [own for own, _ in routes if len(own) > 2 and own[0][0] != own[-1][0]]
        if not staged:
            return length, lines
        ranked = [[own[shuffled_rows(self.points[own], 2 * _CORE)] for own in route] for route in staged]
        # In full, the correction would follow the few named cells too closely.
        return length + along.on * _ranking_correction(length, whitened, ranked) / 2, lines

    def round_loop(self, root: Ints) -> tuple[list[Ints], bool]:
        """Find three milestones that lead once round a cycle, and tell whether the cells do form one."""
        out = self._distances(self._filled(root))
        last = -1 - int(_STRAYS * len(out))
        far = np.argsort(out)[[last]]
        back = self._distances(self._filled(far))
        one = np.maximum(out, back).argmin()
        across = self._distances(self._filled(np.array([one])))
        other = np.argsort(np.minimum(np.minimum(out, back), across))[last]
        # On a circle, the fourth point is as far from the third as the second is from the root.
        half = out[far[0]]
        is_closed = across[other] > _CLOSED * half and _CLOSED * (out[other] + back[other]) < half
        # Nothing tells the direction, so it is fixed by the values, and not by the order of the rows.
        one, other = sorted((one, other), key=lambda cell: self.points[cell].tolist())
        return [np.array([one]), far, np.array([other])], bool(is_closed)

    @cached_property
    def _denoised(self) -> Floats:
        return Walk(self.graph).average(self.points, 1)

    @cached_property
    def _edges(self) -> Floats:
        return self.graph.lengths(self._denoised)

    def _filled(self, cells: Ints) -> Ints:
        """Add their neighbours to cells that are too few to show their stage's scatter."""
        if 2 * len(cells) >= _CORE:
            return cells
        near = [self.graph.targets[self.graph.starts[cell] : self.graph.starts[cell + 1]] for cell in cells]
        return np.unique(np.concatenate([cells, *near]))

    def _distances(self, cells: Ints, edges: Floats | None = None) -> Floats:
        """Measure through the graph from the centre of some cells."""
        core = cells[np.argsort(_from_centre(cells, self._denoised))[:_CORE]]
        tree = shortest_paths(
            self.graph.starts, self.graph.targets, self._edges if edges is None else edges, core
        )
        return tree.accumulate(step_lengths(tree, self._denoised))

    def _through_graph(self, route: Route) -> tuple[Floats, Floats]:
        """Give the distances from each cell to each milestone, and between consecutive milestones."""
        edges = None
        if len(route.avoid):
            edges = self._edges + self._edges.sum() * np.isin(self.graph.targets, route.avoid).astype(
                np.float32
            )
        distances = np.array([self._distances(cells, edges) for cells in route.milestones])
        steps = np.array(
            [np.median(d[cells]) for d, cells in zip(distances, route.milestones[1:], strict=False)]
        )
        distances[:, route.avoid] = np.nan
        return distances, steps

    def _whitened(self, routes: Sequence[Route]) -> Floats:
        """Take the cells half way to their neighbours' mean, into the units of the milestones' scatter."""
        distinct = {cells.tobytes(): cells for route in routes for cells in route.milestones}.values()
        residuals = np.concatenate(
            [self.points[cells] - self.points[cells].mean(axis=0) for cells in distinct]
        )
        weights = alike = np.concatenate([np.full(len(cells), 1 / len(cells)) for cells in distinct])
        # Huber's weights, since a cell of another stage would widen just the axis that matters.
        for _ in range(_HUBER_ROUNDS):
            scatter = (residuals.T * weights) @ residuals / weights.sum()
            root = np.linalg.cholesky(np.linalg.inv(_shrunk(scatter, _CORE * len(distinct))))
            squared = np.square(residuals @ root).sum(axis=1) + TINY
            weights = alike * np.minimum(1, np.median(squared) / squared)
        return (self.points + self._denoised) @ (root / 2).astype(np.float32)


def _shrunk(scatter: Floats, n_cells: int) -> Floats:
    """Shrink towards a sphere, as far as so few cells cannot tell the axes (OAS; Chen et al. 2010)."""
    trace, squares = np.trace(scatter) + TINY, np.square(scatter).sum()
    excess = (n_cells + 1) * (squares - trace**2 / len(scatter))
    share = (squares + trace**2) / max(excess, squares + trace**2)
    return (1 - share) * scatter + share * trace / len(scatter) * np.eye(len(scatter))


def _from_centre(cells: Ints, points: Floats) -> Floats:
    return np.linalg.norm(points[cells] - np.median(points[cells], axis=0), axis=1)


def _straight(points: Floats, route: Route) -> tuple[Floats, Floats]:
    centres = np.array([np.median(points[cells], axis=0) for cells in route.milestones])
    return cdist(centres, points), np.linalg.norm(np.diff(centres, axis=0), axis=1)


def _projected(routes: Sequence[Route], measured: Sequence[tuple[Floats, Floats]]) -> Projection:
    """Project the cells on each stretch, and average the places on those that are about as near."""
    times, heights, owners = [], [], []
    for index, (route, (distances, steps)) in enumerate(zip(routes, measured, strict=True)):
        is_open = not np.array_equal(route.milestones[0], route.milestones[-1])
        for step, (to_start, to_end) in enumerate(pairwise(distances)):
            length = steps[step] or steps.max() + TINY
            foot = (to_start**2 - to_end**2 + length**2) / (2 * length)
            # Cells before the first milestone and after the last are still in order.
            first, last = is_open and step == 0, is_open and step == len(steps) - 1
            place = foot.clip(-np.inf if first else 0, np.inf if last else length)
            heights.append(np.maximum(to_start**2 - 2 * place * foot + place**2, 0))
            times.append(steps[:step].sum() + place)
            owners.append(index)
    squared = np.nan_to_num(heights, nan=1 / TINY)
    least, nearest, spans = (
        squared.min(axis=0),
        squared.argmin(axis=0),
        np.array([s.sum() for _, s in measured]),
    )
    named = np.concatenate([cells for route in routes for cells in route.milestones])
    noise = np.median(least[named]) + TINY
    time, route = np.nan_to_num(times), np.take(owners, nearest)
    weights = np.exp(2 * (least - squared) / noise)
    if not is_open:  # The two ends of a loop are near each other, and their times have no mean.
        weights *= np.abs(time - time[nearest, np.arange(len(nearest))]) < spans[route] / 2
    height = np.sqrt(np.maximum(least - noise, 0)) / np.maximum(spans[route], TINY)
    by_route = np.minimum.reduceat(squared, np.searchsorted(owners, range(len(routes)))).T / noise
    on = np.interp(height, _OFF_ROUTE, [1, 0])
    return Projection(np.average(time, axis=0, weights=weights), route, on, by_route, noise)


def _ranking_correction(time: Floats, points: Floats, stages: list[list[Ints]]) -> Floats:
    r"""Bend the times where the milestones' cells overlap, by preference learning (Chu & Ghahramani 2005).

    The correction :math:`g` has a Gaussian-process prior. Each pair of an earlier and a later cell is in
    order with the probability :math:`\epsilon + (1 - 2\epsilon)\,\mathrm{sigmoid}(\Delta (t + g) / m)`.
    """
    cells = np.unique(np.concatenate([own for route in stages for own in route]))
    weights = np.zeros((len(cells), len(cells)))
    for route in stages:
        for earlier, later in combinations(route, 2):
            weights[np.ix_(np.searchsorted(cells, earlier), np.searchsorted(cells, later))] = (
                _CORE / len(earlier) / len(later)
            )
    first, second = np.nonzero(weights)

    unit, width = max(time[cells].std(), TINY), points[cells].var(axis=0).sum() / 2 + TINY
    variances, axes = np.linalg.eigh(np.exp(-cdist(points[cells], points[cells], "sqeuclidean") / width))
    variances = variances.clip(np.spacing(np.float32(1)))
    basis, margin, start = axes * variances**0.5, 0.5, time[cells] / unit

    def loss(coefficients: Floats) -> tuple[float, Floats]:
        guided = (start + basis @ coefficients) / margin
        ordered = expit(guided[second] - guided[first])
        chance = _MISNAMED + (1 - 2 * _MISNAMED) * ordered
        pull = weights[first, second] * (1 - 2 * _MISNAMED) * ordered * (1 - ordered) / chance / margin
        by_cell = np.bincount(second, pull, len(cells)) - np.bincount(first, pull, len(cells))
        return coefficients @ coefficients / 2 - weights[first, second] @ np.log(
            chance
        ), coefficients - by_cell @ basis

    dual = (
        unit * axes @ (minimize(loss, np.zeros(len(cells)), jac=True, method="L-BFGS-B").x / variances**0.5)
    )
    correction = np.empty(len(points))

    def evaluate(start: int, stop: int) -> None:
        correction[start:stop] = (
            np.exp(-cdist(points[start:stop], points[cells], "sqeuclidean") / width) @ dual
        )

    over_rows(evaluate, len(points))
    return correction


def _in_units_of(length: Floats, time: Floats, named: Ints) -> Floats:
    """Give guided times the mean and spread that the milestones' cells had, so that other branches fit on."""
    scale = length[named].std() / max(time[named].std(), TINY)
    return (time - time[named].mean()) * scale + length[named].mean()


def _misfit(points: Floats, time: Floats, route: Ints, weights: Floats) -> float:
    """Give the cells' mean squared distance from the others of their route and time."""
    bins = renumbered(route * _BINS + time.argsort().argsort() * _BINS // len(time))
    return (
        float(np.average(np.square(within_groups(points, bins)).sum(axis=1), weights=weights + TINY)) + TINY
    )
