"""The compiled scan of an index's lists for the points nearest to some queries.

A list is stored in blocks, feature by feature, so that one SIMD instruction serves many points. A match is
one integer, with a squared distance's bits above a point's number. Matches sort by distance and then by
point, so the nearest are the same in whatever order they are found.
"""

from typing import Any, NamedTuple

import numpy as np

from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.simd import LANES, at_most, first_lane, lane, load, prefetch, zeros
from timeflow.numerics.threads import inlined, kernel

FAR = np.float32(1e30)
NO_BOUNDS = np.empty(0, np.float32)
_ANY_POINT = 2**31 - 1


class Lists(NamedTuple):
    """List i has the points from ``starts[i]`` on, in the `blocks` from ``first_blocks[i]`` on."""

    centres: Floats
    starts: Ints
    first_blocks: Ints
    blocks: Floats


def no_matches(n_queries: int, k: int) -> Ints:
    """Make rows of matches that any point displaces."""
    return np.full((n_queries, k), int(FAR.view(np.int32)) << 32 | _ANY_POINT)


def points_of(matches: Ints) -> Ints:
    """View the points' numbers."""
    return matches.view(np.int32)[:, ::2]


def squares_of(matches: Ints) -> Floats:
    """View the squared distances."""
    return matches.view(np.float32)[:, 1::2]


# The kernels copy in loops, since numba takes seconds to compile an assignment to a slice.
@kernel
def lay_out(start: int, stop: int, points: Floats, places: Ints, blocks: Floats) -> None:
    """Put some of the points at their `places` in the blocks."""
    for point in range(start, stop):
        _place(points, point, places[point], blocks)


@kernel
def scan(
    queries: Floats, home: Ints, reach: Floats, lists: Lists, chosen: Ints, matches: Ints, bounds: Floats
) -> Ints:
    """Improve each query's `matches`, nearest first, with the points of the `chosen` lists.

    A query skips its `home`, and lists whose centres are beyond the squared distance `reach`.
    It may in turn be near a point: within the squared distance that `bounds`, if any, has for it. Such
    reverse matches are returned, as rows of the point and its match with the query.
    """
    centres, starts, first_blocks, blocks = lists
    n_queries, n_features = queries.shape
    by_feature = np.empty((-(-n_queries // LANES), n_features, LANES), np.float32)
    for place in range(len(by_feature) * LANES):
        _place(queries, min(place, n_queries - 1), place, by_feature)
    active = np.empty(n_queries + 3, np.uint64)
    reverse, n_reverse = np.empty((0, 2), np.int64), np.intp(0)
    for other in chosen:
        n_active = _active_queries(by_feature, home, reach, centres, other, active)
        active[n_active] = active[n_active + 1] = active[n_active + 2] = active[max(n_active - 1, 0)]
        size = starts[other + 1] - starts[other]
        # Four queries at a time, so that each point is loaded a quarter as often.
        for i in range(0, n_active, 4):
            if len(bounds) and len(reverse) < n_reverse + 4 * size:
                full, reverse = reverse, np.empty((2 * n_reverse + 32 * size, 2), np.int64)
                for row in range(n_reverse):
                    reverse[row, 0], reverse[row, 1] = full[row, 0], full[row, 1]
            a, b, c, d = active[i], active[i + 1], active[i + 2], active[i + 3]
            for block in range(first_blocks[other], first_blocks[other + 1]):
                to_a = to_b = to_c = to_d = zeros()
                for feature in range(np.uint64(n_features)):
                    values = load(blocks, (block * n_features + np.intp(feature)) * LANES, LANES)
                    to_a += _square(values - queries[a, feature])
                    to_b += _square(values - queries[b, feature])
                    to_c += _square(values - queries[c, feature])
                    to_d += _square(values - queries[d, feature])
                first = starts[other] + (block - first_blocks[other]) * LANES
                n_reverse = _collect(to_a, first, a, matches, bounds, reverse, n_reverse)
                if b != a:
                    n_reverse = _collect(to_b, first, b, matches, bounds, reverse, n_reverse)
                if c != b:
                    n_reverse = _collect(to_c, first, c, matches, bounds, reverse, n_reverse)
                if d != c:
                    n_reverse = _collect(to_d, first, d, matches, bounds, reverse, n_reverse)
    return reverse[:n_reverse]


@kernel
def merge(matches: Ints, bounds: Floats, first_query: int, found: Ints, reverse: Ints) -> None:
    """Take in what a scan `found` for the points from `first_query` on, and its `reverse` matches."""
    for query in range(len(found)):
        for match in found[query]:
            _admit(matches, bounds, first_query + query, match)
    for i in range(len(reverse)):
        soon = reverse[min(i + 16, len(reverse) - 1), 0]
        prefetch(bounds, soon)
        prefetch(matches, soon * matches.shape[1])
        prefetch(matches, (soon + 1) * matches.shape[1] - 1)
        _admit(matches, bounds, reverse[i, 0], reverse[i, 1] + first_query)


@inlined
def _place(points: Floats, point: int, place: int, blocks: Floats) -> None:
    for feature in range(points.shape[1]):
        blocks[place // LANES, feature, place % LANES] = points[point, feature]


@inlined
def _active_queries(
    by_feature: Floats, home: Ints, reach: Floats, centres: Floats, other: int, active: Ints
) -> int:
    """List the queries that scan the `other` list, and count them."""
    n_active, n_features = 0, centres.shape[1]
    for first in range(0, len(reach), LANES):
        squares = zeros()
        for feature in range(n_features):
            values = load(by_feature, first * n_features + feature * LANES, LANES)
            squares += _square(values - centres[other, feature])
        count = min(LANES, len(reach) - first)
        near = at_most(squares, load(reach, first, count)) & ((1 << count) - 1)
        while near:
            active[n_active] = query = first + first_lane(near)
            n_active += home[query] != other
            near &= near - 1
    return n_active


@inlined
def _collect(
    squares: Any, first: int, query: int, matches: Ints, bounds: Floats, reverse: Ints, n_reverse: int
) -> int:
    """Keep the near ones of a block's points, and note a reverse match for those that the query is near."""
    near = at_most(squares, _square_of(matches[query, -1]))
    while near:
        position = first_lane(near)
        _insert(matches, query, _match(lane(squares, position), first + position))
        near &= (near - 1) & at_most(squares, _square_of(matches[query, -1]))
    if len(bounds):
        near = at_most(squares, load(bounds, first, min(LANES, len(bounds) - first)))
        while near:
            position = first_lane(near)
            reverse[n_reverse, 0], reverse[n_reverse, 1] = (
                first + position,
                _match(lane(squares, position), query),
            )
            n_reverse += 1
            near &= near - 1
    return n_reverse


@inlined
def _admit(matches: Ints, bounds: Floats, row: int, match: int) -> None:
    if _square_of(match) <= bounds[row]:
        _insert(matches, row, match)
        bounds[row] = _square_of(matches[row, -1])


@inlined
def _insert(matches: Ints, row: int, match: int) -> None:
    """Keep a row sorted and free of repeats, without a branch that the processor would have to guess."""
    is_new = True
    for slot in range(matches.shape[1]):
        is_new &= matches[row, slot] != match
    if is_new:
        carried = -1
        for slot in range(matches.shape[1]):
            former = matches[row, slot]
            matches[row, slot], carried = min(former, max(carried, match)), former


@inlined
def _match(square: float, point: int) -> Any:
    return np.int64(np.float32(square).view(np.int32)) << 32 | np.int64(point)


@inlined
def _square_of(match: int) -> Any:
    return np.int32(match >> 32).view(np.float32)


@inlined
def _square(values: Any) -> Any:
    return values * values
