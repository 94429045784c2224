"""Join populations into one tree, measure against it, and prune the lobes of wide clouds.

Where cells link the populations, the tree is their minimum spanning tree. Across a gap the nearest
population is a poor guide, since mature types resemble each other. There a parent also pays for its own
path from the root, which sends the gap back to a progenitor unless it clearly continues a lineage.
A population that earlier cells lead to has no later parent. Else a thin arm that ends beside its sister would
hang from that end, and run backwards.

A branch's prominence is its greatest distance from the rest of the tree, in units of the noise, times the
share of its edges that stay within it. No lineage ends in doublets, in the root's own cells, or on a branch
that runs back in time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse.csgraph import connected_components, dijkstra

from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.ordering.tree.states import GAP, Populations

VOID = GAP / 4  # With so few shared edges, the path to the parent counts twice.
_LINK_POWER = 0.15  # Links make a step up to two times cheaper.
_WEAK = 0.0008  # A subtree is weakly attached if less than this share of its edges leaves it,
_WIDE = 2.0  # its gap is this many times the noise,
CLEAR = 1.5  # and the root is not this many times as far as its parent.
_SAME_TIME = 0.05  # Neighbours that are nearer in pseudotime may lie side by side.
_SLIGHT = 1e-6  # Stands in for a step of no length.

PROMINENT = 0.75


@dataclass(frozen=True)
class Skeleton:
    """Each population's `parent`, which for a root is itself."""

    populations: Populations
    parent: Ints

    @classmethod
    def spanning(cls, populations: Populations, root_counts: Ints, time: Floats, *, series: bool) -> Self:
        """Grow the tree by Prim's algorithm. In a `series` of islands, each follows the nearest."""
        roots = _distinct_roots(populations, root_counts)
        costs = populations.distances**2 + TINY
        if not series:
            costs = _with_gaps(populations, costs, roots)
        # Arms that converge must meet where time has them meet, and not at their widest step.
        backwards = time[:, None] > time + _SAME_TIME * (len(roots) == 1)
        if len(roots) == 1:
            # Times that came across a gap are less sure than the tree.
            linked, island = populations.connectivity > GAP, np.arange(len(costs)) == roots
            while ((grown := island | island @ linked) > island).any():
                island = grown
            backwards &= (backwards.T & linked).any(axis=0) & island & (not series)
        backwards[roots] = False
        costs = np.where(backwards, np.inf, costs)
        parent = roots[costs[roots].argmin(axis=0)]
        parent[roots] = roots
        best, waiting = costs[roots].min(axis=0), parent != np.arange(len(parent))
        while waiting.any():
            joined = np.where(waiting, best, np.inf).argmin()
            waiting[joined] = False
            closer = waiting & (costs[joined] < best)
            best[closer], parent[closer] = costs[joined, closer], joined
        tree = cls(populations, parent)
        if series or not tree.weak.any():
            return tree
        # However slightly nearer it is, no lineage leads on to a weakly attached population.
        nearest_root = roots[populations.distances[roots].argmin(axis=0)]
        return cls(populations, np.where(tree.weak & ~tree.weak[parent], nearest_root, parent))

    @cached_property
    def is_root(self) -> Mask:
        """Flag the roots."""
        return self.parent == np.arange(len(self.parent))

    @cached_property
    def routes(self) -> Mask:
        """Flag in each row the populations on the way from the root to that one, both included."""
        routes, above = np.eye(len(self.parent), dtype=bool), self.parent
        for _ in range(len(self.parent).bit_length()):
            routes, above = routes | routes[above], above[above]
        return routes

    @cached_property
    def leaves(self) -> list[int]:
        """List the populations that have no children."""
        return np.flatnonzero(self.routes.sum(axis=0) == 1).tolist()

    @cached_property
    def step(self) -> Floats:
        """Measure from each population to its parent."""
        return self._to_parent(self.populations.distances)

    @cached_property
    def link(self) -> Floats:
        """Give each population's connectivity with its parent, or 1 for a root."""
        return np.where(self.is_root, 1, self._to_parent(self.populations.connectivity))

    @cached_property
    def leaving(self) -> Floats:
        """Count the edges from each population's subtree (rows) to each population outside it."""
        subtrees = self.routes.T
        return (subtrees @ self.populations.edges) * ~subtrees

    def totals(self, values: Floats) -> Floats:
        """Sum the populations' values over each subtree."""
        return values @ self.routes

    @cached_property
    def beyond_gap(self) -> Floats:
        """Tell, from 0 to 1, how far each population's route lacks the cells that a path would need."""
        return (self.routes * _gap_share(self.link, GAP / 2)).max(axis=1)

    @cached_property
    def weak(self) -> Mask:
        """Flag the populations that neither cells nor distances tie to the root's descendants."""
        populations = self.populations
        from_root = populations.distances[self.is_root].min(axis=0)
        cut_off = self.leaving.sum(axis=1) < _WEAK * self.totals(populations.volume)
        cut_off &= (self.step > _WIDE * populations.noise) & (from_root < CLEAR * self.step)
        weak = (self.routes & cut_off).any(axis=1)
        # The root's own cloud is no trajectory yet: what lies past it are its descendants.
        return weak & (from_root[~weak].max() > _WIDE * populations.noise)

    def project(self, squared: Floats, *, extend: Mask | None = None) -> tuple[Floats, Floats]:
        """Project points on each step, from their `squared` distances to the populations.

        Give their squared distances from it, and how far before its end they land. Steps in `extend` go on.
        """
        length = np.maximum(self.step, _SLIGHT * self.populations.noise)
        foot = (squared - squared[:, self.parent] + length**2) / (2 * length)
        before = foot.clip(0, length)
        distance = np.maximum(squared - 2 * before * foot + before**2, 0)
        return distance, before if extend is None else np.where(extend, np.minimum(foot, length), before)

    @cached_property
    def own_projection(self) -> tuple[Floats, Floats]:
        """:meth:`project` the populations themselves."""
        return self.project(self.populations.distances**2)

    def positions(self, squared: Floats, tips: Sequence[int]) -> Floats:
        """Measure along the routes to the `tips` to where each point, as in :meth:`project`, is nearest."""
        off_step, before = self.project(squared, extend=np.isin(np.arange(len(self.parent)), tips))
        nearest = np.where(self.routes[tips].any(axis=0), off_step, np.inf).argmin(axis=1)
        return (self.routes @ self.step)[nearest] - before[np.arange(len(nearest)), nearest]

    def rerouted(self, tip: int, *, via: Mask, avoid: Mask) -> Self:
        """Make the route to `tip` pass all of `via` and none of `avoid`, in the smallest steps."""
        route, blocked = self.routes[tip], (avoid & ~self.is_root) | via
        if route[via].all() and not (route & avoid & ~self.is_root).any():
            return self
        parent, distances = self.parent.copy(), self.populations.distances / self.populations.noise
        here = int(np.argmax(route & self.is_root))
        stops = np.flatnonzero(via & ~self.is_root & (np.arange(len(via)) != tip))
        blocked[tip] = True
        for stop in [*stops[np.argsort(distances[here, stops])], tip]:
            blocked[stop] = False
            before = dijkstra((distances**2 + _SLIGHT) * ~blocked, indices=here, return_predecessors=True)[1]
            step = stop
            while step != here:
                parent[step], blocked[step], step = before[step], True, before[step]
            blocked[here], here = True, stop
        return type(self)(self.populations, parent)

    def _to_parent(self, matrix: Floats) -> Floats:
        return matrix[np.arange(len(self.parent)), self.parent]


def _distinct_roots(populations: Populations, counts: Ints) -> Ints:
    """Of each linked group of populations that hold root cells, take the one that holds the most."""
    held = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    if len(held) == 1:
        return held
    group = connected_components(populations.connectivity[np.ix_(held, held)] > GAP)[1]
    return held[np.unique(group, return_index=True)[1]]


def _with_gaps(populations: Populations, squared: Floats, roots: Ints) -> Floats:
    """Give the cost of each parent (rows) for each child."""
    costs = squared * (populations.connectivity + VOID) ** -_LINK_POWER
    # Bellman-Ford, since scipy takes longer to check so small a graph.
    from_root = np.where(np.isin(np.arange(len(costs)), roots), 0, np.inf)
    while ((relaxed := (from_root[:, None] + costs).min(axis=0)) < from_root).any():
        from_root = np.minimum(from_root, relaxed)
    # A large population that sends few of its edges on is an end, however many they are to the child.
    link = np.minimum(populations.connectivity, populations.edges / populations.volume[:, None])
    detour = from_root[:, None] * (_gap_share(link, GAP) + _gap_share(link, VOID))
    # A parent that is half as far as any other is always chosen.
    return costs + np.minimum(detour, 2 * costs)


def _gap_share(link: Floats, half: float) -> Floats:
    """Fall smoothly from 1 without a link, through 0.5 at `half`."""
    return 1 / (1 + (link / half) ** 2)


def prune(
    tree: Skeleton, time: Floats, barred: Floats, *, kept: Sequence[int] = (), n_tips: int | None = None
) -> dict[int, float]:
    """Drop the least prominent leaf until all are prominent, or `n_tips` are left.

    Give each tip's prominence. `time` and `barred` are the populations' means. Those in `kept` stay tips.
    """
    off_step = tree.own_projection[0]
    weight = _weights(tree, time, barred)
    leads_on = (tree.populations.connectivity > GAP) & (time > time[:, None])
    tips = list(dict.fromkeys([*kept, *tree.leaves]))
    while len(tips) > 1:
        routes = tree.routes[tips]
        n_routes = routes.sum(axis=0)
        own = routes & (n_routes == 1)
        tip, on_branch = np.nonzero(own)
        squared = np.zeros(own.shape)
        squared[tip, on_branch] = np.where((n_routes > 0) & ~own[tip], off_step[on_branch], np.inf).min(
            axis=1
        )
        prominence = np.sqrt(squared.max(axis=1)) * (own * weight).max(axis=1)
        # A branch with a root of its own is no lineage if it leads on into another.
        prominence[own @ tree.is_root & (leads_on[tips] & (n_routes > 0) & ~own).any(axis=1)] = 0
        prominence[: len(set(kept))] = np.inf
        least = prominence.argmin()
        if len(tips) <= n_tips if n_tips else prominence[least] > PROMINENT:
            return dict(zip(tips, prominence.tolist(), strict=True))
        tips.pop(least)
    return {tips[0]: np.inf}


def _weights(tree: Skeleton, time: Floats, barred: Floats) -> Floats:
    """Give what a unit of distance is worth for the subtree of each population."""
    populations = tree.populations
    size = tree.totals(populations.size)

    def mean(values: Floats) -> Floats:
        return tree.totals(populations.size * values) / size

    enclosed = 1 - tree.leaving.sum(axis=1) / tree.totals(populations.volume)
    can_end = (mean(time) > time[tree.parent]) * (1 - 2 * mean(barred)).clip(0)
    return enclosed * can_end / np.sqrt(mean(populations.variance) + TINY)
