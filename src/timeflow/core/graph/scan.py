"""The compiled scan of an index's lists for the points nearest to some queries.

A list is stored feature by feature, so that one SIMD instruction serves many points.
"""

import numpy as np
from numba import njit

from timeflow.core.arrays import Floats, Ints

LANES = 64  # Lists are padded to a multiple of this many points,
FEATURE_STEP = 4  # and points to a multiple of this many features.
FAR = np.float32(1e30)
_FAST = {"contract", "reassoc", "nsz", "nnan"}


@njit(cache=True, nogil=True, fastmath=_FAST)
def _measure_pair(one: Floats, other: Floats, block: Floats, to_one: Floats, to_other: Floats) -> None:
    """Find the squared distances from two queries to all points of a list, loading each point once."""
    for j in range(block.shape[1]):
        to_one[j] = to_other[j] = 0
    for f in range(0, block.shape[0], FEATURE_STEP):
        p0, p1, p2, p3 = one[f], one[f + 1], one[f + 2], one[f + 3]
        q0, q1, q2, q3 = other[f], other[f + 1], other[f + 2], other[f + 3]
        row0, row1, row2, row3 = block[f], block[f + 1], block[f + 2], block[f + 3]
        for j in range(block.shape[1]):
            x0, x1, x2, x3 = row0[j], row1[j], row2[j], row3[j]
            to_one[j] += (x0 - p0) ** 2 + (x1 - p1) ** 2 + (x2 - p2) ** 2 + (x3 - p3) ** 2
            to_other[j] += (x0 - q0) ** 2 + (x1 - q1) ** 2 + (x2 - q2) ** 2 + (x3 - q3) ** 2


@njit(cache=True, nogil=True, fastmath=_FAST)
def _keep_nearest(measured: Floats, first: int, size: int, found: Ints, squared: Floats) -> None:
    """Insert the points of a list that beat the worst so far into a query's sorted result."""
    last = len(found) - 1
    for start in range(0, size, LANES):
        worst, closer = squared[last], np.int32(0)
        for j in range(LANES):
            closer += np.int32(measured[np.uint64(start + j)] < worst)
        j = start
        while closer > 0 and j < size:
            value = measured[j]
            if value < worst:
                closer -= 1
                if value < squared[last]:
                    slot = last
                    while slot > 0 and squared[slot - 1] > value:
                        squared[slot], found[slot] = squared[slot - 1], found[slot - 1]
                        slot -= 1
                    squared[slot], found[slot] = value, first + j
            j += 1


@njit(cache=True, nogil=True, fastmath=_FAST)
def scan(
    queries: Floats,
    lists: Ints,
    clearance: Floats,
    blocks: Floats,
    block_starts: Ints,
    point_starts: Ints,
    found: Ints,
    squared: Floats,
) -> None:
    """Fill `found` and `squared` (queries × k) with the nearest points in `lists`.

    A query skips ``lists[i]`` once its k-th nearest point is within ``clearance[i, query]``.
    """
    n_queries, width = queries.shape
    widest = 0
    for index in lists:
        widest = max(widest, (block_starts[index + 1] - block_starts[index]) // width)
    to_one, to_other = np.empty(widest, np.float32), np.empty(widest, np.float32)
    radius = np.full(n_queries, FAR, np.float32)
    asking = np.empty(n_queries + 1, np.int64)
    for turn, index in enumerate(lists):
        n_asking = 0
        for query in range(n_queries):
            asking[n_asking] = query
            n_asking += clearance[turn, query] < radius[query]
        first, size = point_starts[index], point_starts[index + 1] - point_starts[index]
        block = blocks[block_starts[index] : block_starts[index + 1]].reshape(width, -1)
        for pair in range(0, n_asking, 2):
            one, other = asking[pair], asking[min(pair + 1, n_asking - 1)]
            _measure_pair(queries[one], queries[other], block, to_one, to_other)
            _keep_nearest(to_one, first, size, found[one], squared[one])
            if other != one:
                _keep_nearest(to_other, first, size, found[other], squared[other])
            radius[one], radius[other] = np.sqrt(squared[one, -1]), np.sqrt(squared[other, -1])
