"""Shortest-path trees, and sums along them."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from timeflow.core.arrays import Floats, Ints

_ARITY = 4  # A wide heap is shallow, and a node's children share a cache line.
_UNSEEN, _SETTLED = -1, -2


@dataclass(frozen=True)
class Tree:
    """Each point's parent (itself for a root), and an order in which parents precede their children."""

    parents: Ints
    order: Ints

    def accumulate(self, steps: Floats) -> Floats:
        """Sum `steps`, one for each point but the roots, along the path to each point."""
        return _accumulate(self.parents, self.order, steps)


def shortest_paths(starts: Ints, targets: Ints, costs: Floats, roots: Ints) -> Tree:
    """Run Dijkstra's algorithm from all `roots` at once, on a CSR graph in which they reach every point."""
    return Tree(*_dijkstra(starts, targets, costs, np.unique(roots).astype(np.int32)))


@njit(cache=True, nogil=True)
def _accumulate(parents: Ints, order: Ints, steps: Floats) -> Floats:
    total = np.zeros(len(parents))
    for point in order:
        if parents[point] != point:
            total[point] = total[parents[point]] + steps[point]
    return total


@njit(cache=True, nogil=True)
def _dijkstra(starts: Ints, targets: Ints, costs: Floats, roots: Ints) -> tuple[Ints, Ints]:
    n_points = len(starts) - 1
    reached = np.full(n_points, np.inf)
    parents, order = np.arange(n_points).astype(np.int32), np.empty(n_points, np.int32)
    keys, queued = np.zeros(n_points), np.empty(n_points, np.int32)
    place = np.full(n_points, _UNSEEN, np.int32)
    size = n_settled = 0
    for root in roots:
        reached[root], queued[size], place[root] = 0, root, size
        size += 1
    while size:
        point = queued[0]
        order[n_settled], place[point] = point, _SETTLED
        n_settled += 1
        size -= 1
        if size:
            _sink(keys, queued, place, size)
        so_far = reached[point]
        for edge in range(starts[point], starts[point + 1]):
            target, total = targets[edge], so_far + costs[edge]
            if total < reached[target]:
                reached[target], parents[target] = total, point
                slot = place[target]
                if slot == _UNSEEN:
                    slot = size
                    size += 1
                while slot > 0 and keys[(slot - 1) // _ARITY] > total:
                    above = (slot - 1) // _ARITY
                    keys[slot], queued[slot], place[queued[above]] = keys[above], queued[above], slot
                    slot = above
                keys[slot], queued[slot], place[target] = total, target, slot
    return parents, order[:n_settled]


@njit(cache=True, nogil=True, inline="always")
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
