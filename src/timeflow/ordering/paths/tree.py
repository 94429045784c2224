"""Shortest-path trees, sums along them, and the ordering that they give."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from timeflow.graph.graph import EdgeCost, cost, edge_lengths
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.simd import prefetch
from timeflow.numerics.threads import inlined, kernel

_ARITY = 4  # A wide heap is shallow, and a node's children share a cache line.
_UNSEEN = -1
_BY_LENGTH = EdgeCost()


@dataclass(frozen=True)
class PathTree:
    """Each point's parent (itself for a root), and an order in which parents precede their children."""

    parents: Ints
    order: Ints

    def accumulate(self, steps: Floats) -> Floats:
        """Sum `steps`, one for each point but the roots, along the path to each point."""
        return _accumulate(self.parents, self.order, steps)


def shortest_paths(
    starts: Ints, targets: Ints, lengths: Floats, roots: Ints, edge_cost: EdgeCost = _BY_LENGTH
) -> PathTree:
    """Run Dijkstra's algorithm from all `roots` at once, on a CSR graph in which they reach every point."""
    n_points = len(starts) - 1
    # Made here, since NumPy asks for huge pages and numba does not.
    parents, order = np.arange(n_points, dtype=np.int32), np.empty(n_points, np.int32)
    heap = np.zeros(n_points), np.empty(n_points, np.int32), np.full(n_points, _UNSEEN, np.int32)
    sources = np.unique(roots).astype(np.int32)
    n_reached = _dijkstra(
        starts, targets, lengths, *edge_cost.packed(n_points), sources, *heap, parents, order
    )
    return PathTree(parents, order[:n_reached])


@kernel
def _accumulate(parents: Ints, order: Ints, steps: Floats) -> Floats:
    total = np.zeros(len(parents))
    for point in order:
        if parents[point] != point:
            total[point] = total[parents[point]] + steps[point]
    return total


@kernel
def _dijkstra(
    starts: Ints,
    targets: Ints,
    lengths: Floats,
    points: Any,
    power: int,
    roots: Ints,
    keys: Floats,
    queued: Ints,
    place: Ints,
    parents: Ints,
    order: Ints,
) -> int:
    size = n_settled = 0
    for root in roots:
        points[root].reached, queued[size], place[root] = 0, root, size
        size += 1
    while size:
        point = order[n_settled] = queued[0]
        n_settled += 1
        size -= 1
        edges = range(np.uint64(starts[point]), np.uint64(starts[point + 1]))
        # Memory is asked for early: this point's neighbours now, and then the edges of the likely next.
        for edge in edges:
            prefetch(points, targets[edge])
        if size:
            _sink(keys, queued, place, size)
            for edge in range(starts[queued[0]], starts[queued[0]] + 33, 16):
                prefetch(targets, edge)
                prefetch(lengths, edge)
            for slot in range(1, min(size, 1 + _ARITY)):
                prefetch(starts, queued[slot])
                prefetch(points, queued[slot])
        here = points[point]
        for edge in edges:
            target = targets[edge]
            there = points[np.uint64(target)]
            total = here.reached + cost(lengths[edge], here, there, power)
            if total < there.reached:
                there.reached, parents[target] = total, point
                slot = place[target]
                if slot == _UNSEEN:
                    slot = size
                    size += 1
                while slot > 0 and keys[(slot - 1) // _ARITY] > total:
                    above = (slot - 1) // _ARITY
                    keys[slot], queued[slot], place[queued[above]] = keys[above], queued[above], slot
                    slot = above
                keys[slot], queued[slot], place[target] = total, target, slot
    return n_settled


@inlined
def _sink(keys: Floats, queued: Ints, place: Ints, size: int) -> None:
    """Refill the top of the heap with the entry just past its end."""
    key, point, slot = keys[size], queued[size], 0
    while _ARITY * slot + 1 < size:
        least = first = _ARITY * slot + 1
        for child in range(first + 1, min(first + _ARITY, size)):
            least = child if keys[child] < keys[least] else least
        if keys[least] >= key:
            break
        keys[slot], queued[slot], place[queued[least]] = keys[least], queued[least], slot
        slot = least
    keys[slot], queued[slot], place[point] = key, point, slot


@dataclass(frozen=True)
class Ordering:
    """A `tree` with its edge `costs`, and each point's path `length`, and its `time` and `sd` on [0, 1]."""

    tree: PathTree
    costs: Floats
    length: Floats
    time: Floats
    sd: Floats
    states: Ints | None = None
    content: Mapping[str, Any] = field(default_factory=dict)
    """What else is to be stored, of the `states`: each point's state and its arm, in two columns."""


def step_lengths(tree: PathTree, points: Floats, n_columns: int | None = None) -> Floats:
    """Measure from each point to its parent."""
    return edge_lengths(np.arange(len(points) + 1, dtype=np.int32), tree.parents, points, n_columns)
