"""The consensus of many path trees, through cells that are denoised to several degrees.

Two estimates of log density take part. The choice between two routes is a jump, and a jump that hangs on
the training seed would change the result from run to run. So routes mostly follow `knn_density`, which
comes from the spacing of the neighbours, and `density` sets the pace along them. That is a flow's if the user
fitted one, and otherwise the neighbours' again. benchmarks/ablation.py shows what each part adds.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from timeflow.graph.graph import EdgeCost, Graph, Walk, edge_lengths
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.threads import in_threads
from timeflow.ordering.paths.refinement import times_on_curves, unit_scale
from timeflow.ordering.paths.tree import Ordering, PathTree, shortest_paths, step_lengths
from timeflow.ordering.roots import without_strays
from timeflow.progress import progress_bar

_FLOW_IN_LEVEL = 0.25  # Against 1 for knn_density. With more, the seed can decide where a gap is crossed.
_OUTLIER_SPACING = 4  # Times the spacing that 95% of cells stay within.


@dataclass(frozen=True, kw_only=True)
class Route:
    """What an edge costs in one tree, and how long it takes to cross.

    The cost is ((length + contour·|Δ density|) · exp(−ridge·knn_density)) ** power. The time is
    length · exp(slowdown·density): cells pile up where they change slowly.
    """

    power: Literal[1, 2]
    ridge: float
    contour: float
    slowdown: float


@dataclass(frozen=True)
class Recipe:
    """The method's settings. There is one set for all data; benchmarks vary them to see what each adds."""

    scales: tuple[int, ...] = (2, 6, 12)
    """After how many steps of denoising trees are grown."""
    routes: tuple[Route, ...] = (
        # With much less ridge against its contour, paths go round a dense stage and not through it.
        Route(power=2, ridge=0.5, contour=0.8, slowdown=0.35),
        Route(power=2, ridge=0, contour=0, slowdown=0.1),
    )
    """The trees at each scale: one density-driven and one nearly geometric, since neither suits all data.

    The first at the last scale is the one that is stored.
    """
    spread: float = 1.0
    """How much denoising favours sparse neighbours, which keeps rare states from sinking into dense ones."""
    curves: bool = True
    """Whether the times are then refined on a curve for each lineage."""


RECIPE = Recipe()


def consensus_ordering(
    graph: Graph,
    points: Floats,
    spacing: Floats,
    log_density: Floats | None,
    roots: Ints,
    recipe: Recipe = RECIPE,
) -> Ordering:
    """Average the path lengths of the trees. Then place the cells on their lineages' curves."""
    density = knn_density = np.zeros(len(points), np.float32)
    if log_density is not None:
        density, knn_density = _standardised(log_density), _standardised(-np.log(spacing))
    sources = without_strays(roots, graph, points)
    # A cell far from all others must not drag its neighbours along.
    weights = np.clip(_OUTLIER_SPACING * np.quantile(spacing, 0.95) / spacing.astype(float), 1e-3, 1) ** 2
    walk = Walk(graph, weights * np.exp(-recipe.spread * Walk(graph).average(knn_density, 2)) / graph.degrees)

    lengths: list[Floats] = []
    state, done = np.column_stack([points, density, knn_density]), 0
    edges = np.empty(len(graph.targets), np.float32)
    with progress_bar("Growing path trees", len(recipe.scales)) as bar:
        for scale in recipe.scales:
            state, done = walk.smooth(state, scale - done), scale
            denoised = _Denoised(graph, state, edges)
            grown = in_threads(partial(denoised.grow, sources), recipe.routes)
            lengths += [length for _, length in grown]
            bar.update()
    costs = denoised.edge_cost(recipe.routes[0]).costs(graph.starts, graph.targets, edges)
    del state, denoised

    # Denoising shortens paths, so the trees are brought to one scale before they vote.
    sizes = np.array([max(length.mean(), 1e-30) for length in lengths])
    length: Floats = np.zeros(len(points))
    for size, own in zip(sizes, lengths, strict=True):
        length += own * (sizes.mean() / size / len(sizes))
    del lengths
    sd: Floats = np.full(len(length), np.nan)
    if recipe.curves:
        length, sd = times_on_curves(graph, points, length, sources)
    length[roots] = sd[roots] = 0
    time, unit = unit_scale(length)
    return Ordering(length, time, np.minimum(sd / unit, 0.5), grown[0][0], costs)


def _standardised(values: Floats) -> Floats:
    """Give z-scores within ±3, which a few wild values do not move."""
    clipped = values.clip(*np.quantile(values, [0.002, 0.998]))
    if clipped.std() <= 1e-6 * np.abs(clipped).max():
        return np.zeros(len(values), np.float32)
    return ((values - clipped.mean()) / clipped.std()).clip(-3, 3).astype(np.float32)


class _Denoised:
    """The cells at one scale. `state` has their markers, and in its last two columns density and knn_density.

    The edges' lengths are written to `lengths`, which all scales share since it is so large.
    """

    def __init__(self, graph: Graph, state: Floats, lengths: Floats) -> None:
        self.edges, self.state, self.n_markers = (graph.starts, graph.targets), state, state.shape[1] - 2
        self.density, self.knn_density = state[:, -2].copy(), _standardised(state[:, -1].copy())
        # Edges' lengths and changes in density count relative to their means.
        self.level = _FLOW_IN_LEVEL * state[:, -2] + state[:, -1]
        self.level /= max(edge_lengths(*self.edges, self.level, out=lengths).mean(), 1e-30)
        self.lengths = edge_lengths(*self.edges, state, self.n_markers, out=lengths)
        self.lengths /= max(self.lengths.mean(), 1e-30)

    def edge_cost(self, route: Route) -> EdgeCost:
        return EdgeCost(route.contour * self.level, np.exp(-route.ridge / 2 * self.knn_density), route.power)

    def grow(self, sources: Ints, route: Route) -> tuple[PathTree, Floats]:
        tree = shortest_paths(*self.edges, self.lengths, sources, self.edge_cost(route))
        slowness = np.exp(route.slowdown / 2 * (self.density + self.density[tree.parents]))
        steps = step_lengths(tree, self.state, self.n_markers) * slowness
        return tree, tree.accumulate(steps).astype(np.float32)
