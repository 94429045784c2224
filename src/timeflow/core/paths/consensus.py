"""The consensus of many path trees, through cells that are denoised to several degrees.

docs/timeflow.md gives the reasons for each part, and what it adds.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numba import njit

from timeflow.core.arrays import Floats, Ints
from timeflow.core.graph.graph import Graph, Walk
from timeflow.core.paths.ordering import Ordering, step_lengths
from timeflow.core.paths.scaling import unit_scale
from timeflow.core.paths.tree import Tree, shortest_paths
from timeflow.core.threads import in_threads
from timeflow.progress import progress_bar


@dataclass(frozen=True)
class Route:
    """How one tree prices an edge: ((length + contour × density change) × exp(−ridge × density)) ** power."""

    power: int
    ridge: float
    contour: float


@dataclass(frozen=True)
class Recipe:
    """The method's settings. There is one set for all data; benchmarks vary them to see what each adds."""

    scales: tuple[int, ...] = (2, 6, 14, 30)
    """After how many steps of denoising trees are grown."""
    routes: tuple[Route, ...] = (Route(2, 0.5, 0), Route(2, 0.8, 0.7), Route(3, 0.2, 0.7), Route(4, 0.5, 0))
    """The trees at each scale. The first at the last scale is the one that is stored."""
    spacing_share: float = 0.5
    """The weight of the neighbours' spacing beside the given density, in the estimate of crowding."""
    spread: float = 0.8
    """How much denoising favours sparse neighbours, which keeps rare states from sinking into dense ones."""
    dwell: float = 0.35
    """How much longer a step takes where cells crowd: they pile up where they change slowly."""
    smoothing: int = 2
    """Steps of averaging of the times over neighbours."""


_LEAST_STEP = 0.03  # Of the mean length: without it, paths meander through tight clumps for free.
_MIN_POPULATION = 20


def consensus_ordering(
    graph: Graph,
    points: Floats,
    spacing: Floats,
    log_density: Floats | None,
    roots: Ints,
    recipe: Recipe = Recipe(),  # noqa: B008
) -> Ordering:
    """Average the path lengths of the trees. Their disagreement and the local noise give the uncertainty."""
    even = Walk(graph, np.ones(graph.n_points))
    crowding = _crowding(log_density, spacing, recipe.spacing_share)
    sources = _core_of(roots, graph, even)
    walk = Walk(graph, np.exp(-recipe.spread * even.average(crowding, 2)) / graph.degrees)
    del even

    lengths: list[Floats] = []
    state, done = np.column_stack([points, crowding]), 0
    with progress_bar("Growing path trees", len(recipe.scales)) as bar:
        for scale in recipe.scales:
            state, done = walk.average(state, scale - done), scale
            denoised = _Denoised.of(graph, state)
            grown = in_threads(partial(denoised.grow, sources, recipe.dwell), recipe.routes)
            lengths += [length for _, length in grown]
            bar.update()

    # Denoising shortens paths, so the trees are brought to one scale before they vote.
    sizes = np.array([max(length.mean(), 1e-30) for length in lengths])
    rough = np.column_stack(lengths) * (sizes.mean() / sizes).astype(np.float32)
    votes = walk.average(rough, recipe.smoothing)
    length = votes.mean(axis=1, dtype=np.float64)
    residual = walk.average((rough.mean(axis=1) - length) ** 2, recipe.smoothing)
    sd = np.sqrt(votes.var(axis=1) + residual, dtype=np.float64)
    length[roots] = sd[roots] = 0
    time, unit = unit_scale(length)
    return Ordering(length, time, np.minimum(sd / unit, 0.5), grown[0][0], denoised.costs(recipe.routes[0]))


def _standardised(values: Floats) -> Floats:
    """Give z-scores within ±3, which a few wild values do not move."""
    tame = values.clip(*np.quantile(values, [0.002, 0.998]))
    if tame.std() <= 1e-6 * np.abs(tame).max():
        return np.zeros(len(values), np.float32)
    return ((values - tame.mean()) / tame.std()).clip(-3, 3).astype(np.float32)


def _crowding(log_density: Floats | None, spacing: Floats, spacing_share: float) -> Floats:
    """Blend two estimates of log density: the flow's is smooth, and the spacing's owes nothing to a seed."""
    if log_density is None:
        return np.zeros(len(spacing), np.float32)
    blend = (1 - spacing_share) * _standardised(log_density) - spacing_share * _standardised(np.log(spacing))
    return _standardised(blend)


def _core_of(roots: Ints, graph: Graph, walk: Walk) -> Ints:
    """Drop the strays of a root population: one mislabelled cell among mature ones would start a false origin."""
    if len(roots) < _MIN_POPULATION:
        return roots
    company = walk.average(np.bincount(roots, minlength=graph.n_points), 8)[roots]
    component = np.unique(graph.components()[roots], return_inverse=True)[1]
    typical = np.bincount(component, company) / np.bincount(component)
    return roots[company >= 0.75 * typical[component]]


@dataclass(frozen=True)
class _Denoised:
    """The cells at one scale, with each edge's length and change in density relative to their means."""

    graph: Graph
    points: Floats
    crowding: Floats
    relief: Floats
    lengths: Floats
    changes: Floats

    @classmethod
    def of(cls, graph: Graph, state: Floats) -> "_Denoised":
        points, crowding = np.ascontiguousarray(state[:, :-1]), np.ascontiguousarray(state[:, -1])
        lengths, changes = graph.lengths(points), graph.lengths(crowding)
        for values in (lengths, changes):
            values /= max(values.mean(), 1e-30)
        return cls(graph, points, crowding, _standardised(crowding), lengths, changes)

    def costs(self, route: Route) -> Floats:
        tolls = np.exp(-route.ridge / 2 * self.relief)
        edges = self.graph.starts, self.graph.targets, self.lengths, self.changes
        return _price(*edges, tolls, np.float32(route.contour), route.power)

    def grow(self, sources: Ints, dwell: float, route: Route) -> tuple[Tree, Floats]:
        tree = shortest_paths(self.graph.starts, self.graph.targets, self.costs(route), sources)
        slowness = np.exp(dwell / 2 * (self.crowding + self.crowding[tree.parents]))
        return tree, tree.accumulate(step_lengths(tree, self.points) * slowness).astype(np.float32)


@njit(cache=True, nogil=True)
def _price(
    starts: Ints, targets: Ints, lengths: Floats, changes: Floats, tolls: Floats, contour: float, power: int
) -> Floats:
    costs = np.empty_like(lengths)
    for point in range(len(tolls)):
        for edge in range(starts[point], starts[point + 1]):
            step = lengths[edge] + contour * changes[edge] + np.float32(_LEAST_STEP)
            step *= tolls[point] * tolls[targets[edge]]
            costs[edge] = step**power
    return costs
