"""The compiled scan of an index's lists for the points nearest to some queries.

A list is stored in blocks, feature by feature, so that one SIMD instruction serves many points.
"""

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

from timeflow.core.arrays import Floats, Ints
from timeflow.core.simd import LANES, add_square, below, lane, load, zeros

FAR = np.float32(1e30)


@njit(cache=True, nogil=True)
def scan(
    queries: Floats,
    lists: Ints,
    centres: Floats,
    reach: float,
    blocks: Floats,
    starts: Ints,
    found: Ints,
    squared: Floats,
) -> None:
    """Fill `found` and `squared` (queries × k) with the nearest points in `lists`, nearest first.

    List i has the blocks from ``starts[i]`` to ``starts[i + 1]``, and points are numbered by their place
    in `blocks`. Queries belong to ``lists[0]``. One skips another list if the plane between the two
    `centres` is farther than `reach` times its k-th nearest point so far.
    """
    n_queries, n_features = queries.shape
    last = found.shape[1] - 1
    radius = np.full(n_queries, FAR, np.float32)
    asking = np.empty(n_queries + 1, np.uint64)
    home = centres[lists[0]]
    offsets, to_plane = np.ascontiguousarray((queries - home).T), np.zeros(n_queries, np.float32)
    for other in lists:
        _measure_to_plane(offsets, centres[other] - home, to_plane)
        n_asking = 0
        for query in range(n_queries):
            asking[n_asking] = query
            n_asking += to_plane[query] <= reach * radius[query]
        # Four queries at a time, so that each point is loaded a quarter as often.
        for i in range(0, n_asking, 4):
            end = n_asking - 1
            a, b, c, d = asking[i], asking[min(i + 1, end)], asking[min(i + 2, end)], asking[min(i + 3, end)]
            for block in range(starts[other], starts[other + 1]):
                to_a = to_b = to_c = to_d = zeros()
                for feature in range(np.uint64(n_features)):
                    points = load(blocks, (block * n_features + np.intp(feature)) * LANES)
                    to_a = add_square(to_a, points, queries[a, feature])
                    to_b = add_square(to_b, points, queries[b, feature])
                    to_c = add_square(to_c, points, queries[c, feature])
                    to_d = add_square(to_d, points, queries[d, feature])
                _keep_nearest(to_a, block, a, found, squared)
                if b != a:
                    _keep_nearest(to_b, block, b, found, squared)
                if c != b:
                    _keep_nearest(to_c, block, c, found, squared)
                if d != c:
                    _keep_nearest(to_d, block, d, found, squared)
        for i in range(n_asking):
            radius[asking[i]] = np.sqrt(squared[asking[i], last])


@njit(cache=True, nogil=True, fastmath={"contract"})
def _measure_to_plane(offsets: Floats, other_centre: Floats, to_plane: Floats) -> None:
    """Measure from `offsets`, features × queries, to the plane halfway to `other_centre`."""
    gap = np.sqrt(np.sum(other_centre * other_centre))
    to_plane[:] = gap / 2
    for feature in range(len(offsets)):
        direction = other_centre[feature] / gap if gap else gap
        for query in range(len(to_plane)):
            to_plane[query] -= direction * offsets[feature, query]


@njit(cache=True, nogil=True, forceinline=True)
def _keep_nearest(measured: object, block: int, query: int, found: Ints, squared: Floats) -> None:
    last = np.uint64(found.shape[1] - 1)
    one = np.uint64(1)
    closer = below(measured, squared[query, last])
    while closer:
        position = trailing_zeros(closer)
        value, slot = lane(measured, position), last
        while slot > 0 and squared[query, slot - one] > value:
            squared[query, slot], found[query, slot] = squared[query, slot - one], found[query, slot - one]
            slot -= one
        squared[query, slot], found[query, slot] = value, block * LANES + position
        closer &= (closer - 1) & below(measured, squared[query, last])
