"""The compiled scan of an index's lists for the points nearest to some queries.

A list is stored in blocks, feature by feature, so that one SIMD instruction serves many points.
"""

import numpy as np
from numba import njit

from timeflow.core.arrays import Floats, Ints

LANES = 128  # Points in a block.
FEATURE_STEP = 4  # Points are padded to a multiple of this many features.
FAR = np.float32(1e30)
_FAST = {"contract", "reassoc", "nsz", "nnan"}


@njit(cache=True, nogil=True, fastmath=_FAST)
def scan(
    queries: Floats,
    lists: Ints,
    clearance: Floats,
    blocks: Floats,
    starts: Ints,
    found: Ints,
    squared: Floats,
) -> None:
    """Fill `found` and `squared` (queries × k) with the nearest points in `lists`, nearest first.

    List i has the blocks from ``starts[i]`` to ``starts[i + 1]``, and points are numbered by their place
    in `blocks`. A query skips ``lists[i]`` once its k-th nearest point is within ``clearance[i, query]``.
    """
    n_queries, last = len(queries), found.shape[1] - 1
    measured = np.empty(2 * LANES, np.float32)
    radius = np.full(n_queries, FAR, np.float32)
    asking = np.empty(n_queries + 1, np.uint64)
    for turn in range(len(lists)):
        n_asking = 0
        for query in range(n_queries):
            asking[n_asking] = query
            n_asking += clearance[turn, query] < radius[query]
        for block in range(np.uint64(starts[lists[turn]]), np.uint64(starts[lists[turn] + 1])):
            # Two queries at a time, so that each point is loaded half as often.
            for pair in range(0, n_asking, 2):
                one, other = asking[pair], asking[min(pair + 1, n_asking - 1)]
                _measure_pair(queries, one, other, blocks, block, measured)
                for side in range(min(2, n_asking - pair)):
                    _keep_nearest(measured, side * LANES, block * LANES, asking[pair + side], found, squared)
        for i in range(n_asking):
            radius[asking[i]] = np.sqrt(squared[asking[i], last])


@njit(cache=True, nogil=True, fastmath=_FAST, inline="always")
def _measure_pair(
    queries: Floats, one: int, other: int, blocks: Floats, block: int, measured: Floats
) -> None:
    for j in range(2 * LANES):
        measured[j] = 0
    for step in range(queries.shape[1] // FEATURE_STEP):
        f = step * FEATURE_STEP
        p0, p1, p2, p3 = queries[one, f], queries[one, f + 1], queries[one, f + 2], queries[one, f + 3]
        q0, q1, q2, q3 = (
            queries[other, f],
            queries[other, f + 1],
            queries[other, f + 2],
            queries[other, f + 3],
        )
        at = np.uint64(f * LANES)
        for j in range(np.uint64(LANES)):
            x0, x1 = blocks[block, at + j], blocks[block, at + j + np.uint64(LANES)]
            x2, x3 = (
                blocks[block, at + j + np.uint64(2 * LANES)],
                blocks[block, at + j + np.uint64(3 * LANES)],
            )
            measured[j] += (x0 - p0) ** 2 + (x1 - p1) ** 2 + (x2 - p2) ** 2 + (x3 - p3) ** 2
            measured[j + np.uint64(LANES)] += (
                (x0 - q0) ** 2 + (x1 - q1) ** 2 + (x2 - q2) ** 2 + (x3 - q3) ** 2
            )


@njit(cache=True, nogil=True, fastmath=_FAST, inline="always")
def _keep_nearest(
    measured: Floats, offset: int, first: int, query: int, found: Ints, squared: Floats
) -> None:
    last = found.shape[1] - 1
    worst, closer = squared[query, last], False
    for j in range(LANES):
        closer |= measured[np.uint64(offset + j)] < worst
    if closer:
        for j in range(LANES):
            value = measured[np.uint64(offset + j)]
            if value < worst:
                slot = last
                while slot > 0 and squared[query, slot - 1] > value:
                    squared[query, slot], found[query, slot] = (
                        squared[query, slot - 1],
                        found[query, slot - 1],
                    )
                    slot -= 1
                squared[query, slot], found[query, slot] = value, first + j
                worst = squared[query, last]
