"""Join populations into one tree, measure against it, and prune the lobes of wide clouds.

Where cells link the populations, the tree is their minimum spanning tree. Across a gap the nearest
population is a poor guide, since mature types resemble each other. There a parent also pays for its own
path from the root, which sends the gap back to a progenitor unless it clearly continues a lineage.

A branch's prominence is its greatest distance from the rest of the tree, in units of the noise. It is
raised if few edges leave the branch, and lowered if they lead on to later cells or the branch has few cells.
Doublets end no lineage, and nor do cells that are no later than the root's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse.csgraph import connected_components, dijkstra

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.ordering.tree.states import Populations

GAP = 0.012  # Populations that share fewer of their edges have hardly a cell between them.
VOID = GAP / 4  # With fewer still, the path to the parent counts twice.
_MOST_DETOUR = 3  # So a parent that is half as far as any other is always chosen.
_LINK_FLOOR, _LINK_POWER = 0.002, 0.15  # Links make a step up to two times cheaper.
_WEAK = 0.0008  # A subtree is weakly attached if less than this share of its edges leaves it,
_WIDE = 2.0  # its gap is this many times the noise,
CLEAR = 1.5  # and the root is not this many times as far as its parent.
_STRAIGHT = 1.5  # Within this many times the noise, a path's turns are detours through one cloud.

PROMINENT = 0.75
_USUAL_LEAK, _LEAST_LEAK = 0.15, 0.03  # Shares of a branch's edges that leave it.
_ONWARD = 5  # An edge to later cells counts this many times more: a terminal state leads nowhere.
_RAREST, _FEWEST_CELLS = 0.003, 10
_MOST_DOUBLETS = 0.4


@dataclass(frozen=True)
class Skeleton:
    """Each population's `parent`, which for a root is itself."""

    populations: Populations
    parent: Ints

    @classmethod
    def spanning(cls, populations: Populations, root_counts: Ints, *, series: bool) -> Self:
        """Grow the tree by Prim's algorithm. In a `series` of islands, each follows the nearest."""
        roots = _distinct_roots(populations, root_counts)
        costs = populations.distances**2 + 1e-9 * populations.noise**2
        if not series:
            costs = _with_gaps(populations, costs, roots)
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
        length = np.maximum(self.step, 1e-9 * self.populations.noise)
        foot = (squared - squared[:, self.parent] + length**2) / (2 * length)
        before = foot.clip(0, length)
        distance = np.maximum(squared - 2 * before * foot + before**2, 0)
        return distance, before if extend is None else np.where(extend, np.minimum(foot, length), before)

    def depths(self, squared: Floats) -> Floats:
        """Measure from the root to each state, in straight lines across gaps and through wide clouds."""
        distances, n_populations = self.populations.distances, len(self.parent)
        depth, longest_step = np.zeros(n_populations), np.zeros((n_populations, n_populations))
        reachable = np.diag(self.is_root)
        for here in np.argsort(self.routes.sum(axis=1))[self.is_root.sum() :]:
            parent = self.parent[here]
            longest_step[here] = np.maximum(longest_step[parent], self.step[here]) * self.routes[parent]
            reach = longest_step[here] + _STRAIGHT * self.populations.noise
            reachable[here] = self.routes[parent] & (distances[here] <= reach)
            depth[here] = (depth + distances[here])[reachable[here]].min()
        return np.where(reachable[self.populations.of_state], depth + np.sqrt(squared), np.inf).min(axis=1)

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
            before = dijkstra((distances**2 + 1e-6) * ~blocked, indices=here, return_predecessors=True)[1]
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
    costs = squared * (populations.connectivity + _LINK_FLOOR) ** -_LINK_POWER
    # Bellman-Ford, since scipy takes longer to check so small a graph.
    from_root = np.where(np.isin(np.arange(len(costs)), roots), 0, np.inf)
    while ((relaxed := (from_root[:, None] + costs).min(axis=0)) < from_root).any():
        from_root = np.minimum(from_root, relaxed)
    # A large population that sends few of its edges on is an end, however many they are to the child.
    link = np.minimum(populations.connectivity, populations.edges / populations.volume[:, None])
    detour = from_root[:, None] * (_gap_share(link, GAP) + _gap_share(link, VOID))
    return costs + np.minimum(detour, _MOST_DETOUR * costs)


def _gap_share(link: Floats, half: float) -> Floats:
    """Fall smoothly from 1 without a link, through 0.5 at `half`."""
    return 1 / (1 + (link / half) ** 2)


def prune(
    tree: Skeleton, time: Floats, doublets: Floats, *, kept: Sequence[int] = (), n_tips: int | None = None
) -> dict[int, float]:
    """Drop the least prominent leaf until all are prominent, or `n_tips` are left.

    Give each tip's prominence. `time` and `doublets` are the populations' means. Those in `kept` stay tips.
    """
    off_step = tree.project(tree.populations.distances**2)[0]
    weight = _weights(tree, time, doublets)
    tips = list(dict.fromkeys([*kept, *np.flatnonzero(tree.routes.sum(axis=0) == 1).tolist()]))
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
        prominence[: len(set(kept))] = np.inf
        least = prominence.argmin()
        if len(tips) <= n_tips if n_tips else prominence[least] > PROMINENT:
            return dict(zip(tips, prominence.tolist(), strict=True))
        tips.pop(least)
    return {tips[0]: np.inf}


def _weights(tree: Skeleton, time: Floats, doublets: Floats) -> Floats:
    """Give what a unit of distance is worth for the subtree of each population."""
    populations = tree.populations
    size = tree.totals(populations.size)

    def mean(values: Floats) -> Floats:
        return tree.totals(populations.size * values) / size

    later = time > mean(time)[:, None]
    leak = (tree.leaving * (1 + _ONWARD * later)).sum(axis=1) / tree.totals(populations.volume)
    variance = mean(populations.variance) + 1e-30
    enough = np.minimum(1, size / max(_FEWEST_CELLS, _RAREST * populations.size.sum()))
    isolation = (_USUAL_LEAK + _LEAST_LEAK) / (leak + _LEAST_LEAK)
    can_end = (mean(doublets) < _MOST_DOUBLETS) & (mean(time) > time[tree.is_root].max())
    return np.sqrt(isolation / variance) * enough * can_end
