"""Nearest-neighbour search: exact for small problems, calibrated to a set recall for large ones.

This is an inverted file (Jégou et al. 2011): points are split into k-means lists. A query x scans its own
list, whose centre is c, and then each list whose centre c′ has

    |x − c′|² ≤ |x − c|² + slack · r²,

where r is the distance to the k-th neighbour in its own list. The slack is measured on a sample of the
queries, so that the recall holds whatever the shape of the data.

Lloyd's algorithm is here too, since it builds the lists and searches with them.
"""

from dataclasses import dataclass
from threading import Lock

import numpy as np
from scipy.spatial.distance import cdist

from timeflow.graph.scan import FAR, NO_BOUNDS, Lists, lay_out, merge, no_matches, points_of, scan, squares_of
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.groups import group_means, renumbered
from timeflow.numerics.rows import inverse_permutation
from timeflow.numerics.simd import LANES, aligned
from timeflow.numerics.threads import in_threads, over_rows

EXACT_PAIRS, _WIDEST_PANEL = 20_000**2, 100  # With more features, fewer pairs take as long.
_MUTUAL_SAVING = 4  # Among the points themselves, lists pay with this many times fewer pairs.
_TASK = "Finding neighbours"
_LIST_SIZE = 512
_BATCH = 512
# The queries of several lists go together, so that a far list is fetched from memory for more than a few.
_WIDE_BATCH, _WIDEST_BATCH, _WIDE_BATCHES = 2_048, 8_192, 256
_KMEANS_ROUNDS, _KMEANS_POINTS_PER_LIST = 4, 40
_FEW_PAIRS = 20_000  # So many are compared before an index is built.
_CALIBRATION_QUERIES = 1_000
_RECALL = 0.965
_HIGH_RECALL, _MOST_AT_HIGH_RECALL = 0.995, 250_000  # It costs little in so small a graph.
_MISSES_BY_LISTS = 1 / 7  # The share of the misses that may lie in lists that are never considered.
_LEAST_SLACK = 0.05
_LARGEST = 1e12  # Beyond it, a point could be farther than FAR from all others, and have no neighbours.


@dataclass(frozen=True)
class Neighbors:
    """The k nearest points of each query, nearest first."""

    indices: Ints
    distances: Floats


class Index:
    """A searchable set of points. Their order must be unrelated to their values: the first seed the lists."""

    def __init__(self, points: Floats) -> None:
        points = _within_range(points)
        self.n_points, n_features = points.shape
        self._partitioned = self.n_points > 10 * _LIST_SIZE
        if self._partitioned:
            n_lists = self.n_points // _LIST_SIZE
            centres = lloyd(points[: n_lists * _KMEANS_POINTS_PER_LIST], points[:n_lists])
            # Centres are searched before they are sorted, or each would displace the one before as a match.
            order = _neighborly_order(centres)
            centres, home = centres[order], inverse_permutation(order)[nearest_centre(centres, points)]
        else:
            home = np.arange(self.n_points) // _LIST_SIZE
            centres = np.zeros((home[-1] + 1, n_features))
        self.order: Ints = _by_list(home).astype(np.int32)
        """The points, list by list: an order in which neighbours lie close together in memory."""
        self.points: Floats = np.ascontiguousarray(points.take(self.order, 0), np.float32)
        """The points in that order."""
        sizes = np.bincount(home)
        centres, sizes = centres[np.flatnonzero(sizes)].astype(np.float32), sizes[sizes > 0]
        self._home = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        starts, first_blocks = (np.r_[0, np.cumsum(counts)] for counts in (sizes, -(-sizes // LANES)))
        places = np.arange(self.n_points) + (first_blocks * LANES - starts)[self._home]
        blocks = aligned((first_blocks[-1], n_features, LANES))
        blocks[first_blocks[1:] - 1] = FAR  # Spare places hold a point that is never near.
        over_rows(lay_out, self.n_points, self.points, places, blocks)
        self._lists = Lists(centres, starts, first_blocks, blocks)

    def search(self, queries: Floats, k: int) -> Neighbors:
        """Find the `k` nearest points of each query."""
        queries = _within_range(queries)
        if self._is_small(queries):
            matches = self._exact(queries, k)
        else:
            matches = self._approximate(
                queries, nearest_centre(self._lists.centres, queries), k, mutual=False
            )
        return Neighbors(self.order[points_of(matches)], np.sqrt(squares_of(matches)))

    def link(self, k: int) -> Neighbors:
        """Find the `k` nearest others of each of :attr:`points`, by their numbers in it."""
        if self._is_small(self.points, _MUTUAL_SAVING):
            matches = self._exact(self.points, k + 1)
        else:
            matches = self._approximate(self.points, self._home, k + 1, mutual=True)
        return Neighbors(points_of(matches)[:, 1:].copy(), np.sqrt(squares_of(matches)[:, 1:]))

    def _is_small(self, queries: Floats, saving: int = 1) -> bool:
        panels = max(1, queries.shape[1] / _WIDEST_PANEL)
        return not self._partitioned or len(queries) * self.n_points * panels * saving <= EXACT_PAIRS

    def _exact(self, queries: Floats, k: int) -> Ints:
        matches, centres = no_matches(len(queries), k), self._lists.centres

        def search_batch(rows: Ints) -> None:
            # If the batch lies together, near lists first leave few matches to displace.
            nearest_first = np.argsort(np.square(centres - queries[rows[len(rows) // 2]]).sum(axis=1))
            self._scan_whole(queries, rows, nearest_first, matches)

        in_threads(search_batch, _split(np.arange(len(queries)), _BATCH), _TASK)
        return matches

    def _approximate(self, queries: Floats, home: Ints, k: int, mutual: bool) -> Ints:
        """Search from the queries' `home` lists.

        If the queries are the points, a comparison can be `mutual` and serve both. A pair is then found if
        either side looks, which takes a quarter of the comparisons.
        """
        matches, by_home = no_matches(len(queries), k), _by_list(home)
        groups = np.split(by_home, np.flatnonzero(np.diff(home[by_home])) + 1)
        batches = [rows for group in groups for rows in _split(group, _WIDE_BATCH)]
        in_threads(lambda rows: self._scan_whole(queries, rows, home[rows[:1]], matches), batches, _TASK)

        radius = squares_of(matches)[:, -1].clip(min=1e-30)
        slack, n_lists = self._calibrate(queries, home, radius, k, mutual)
        # Scans read the bounds while merges tighten them. A stale one only lets more matches through.
        bounds, merging = radius.copy() if mutual else NO_BOUNDS, Lock()

        def search_batch(rows: Ints) -> None:
            batch, own = np.ascontiguousarray(queries[rows], np.float32), home[rows]
            reach = (self._to_centre(batch, own) + slack * radius[rows].astype(float)).clip(max=FAR)
            with merging:
                found = matches[rows]
            chosen = self._lists_around(np.unique(own), n_lists)
            reverse = scan(batch, own, reach.astype(np.float32), self._lists, chosen, found, bounds)
            with merging:
                if mutual:
                    merge(matches, bounds, rows[0], found, reverse)
                else:
                    matches[rows] = found

        size = min(max(len(queries) // _WIDE_BATCHES, _WIDE_BATCH), _WIDEST_BATCH)
        in_threads(search_batch, _split(by_home, size), _TASK)
        return matches

    def _scan_whole(self, queries: Floats, rows: Ints, chosen: Ints, matches: Ints) -> None:
        batch, found = np.ascontiguousarray(queries[rows], np.float32), matches[rows]
        nowhere, unlimited = np.full(len(rows), -1, np.int32), np.full(len(rows), np.inf, np.float32)
        scan(batch, nowhere, unlimited, self._lists, chosen.astype(np.intp), found, NO_BOUNDS)
        matches[rows] = found

    def _calibrate(
        self, queries: Floats, home: Ints, radius: Floats, k: int, mutual: bool
    ) -> tuple[float, int]:
        """Find the slack and the number of lists that let sampled queries find their true neighbours."""
        sample = np.arange(0, len(queries), max(1, len(queries) // _CALIBRATION_QUERIES))
        truth = points_of(self._exact(queries[sample], k))[:, int(mutual) :]

        def slack_needed(rows: Ints, other: Ints) -> Floats:
            detour = self._to_centre(queries[rows], other) - self._to_centre(queries[rows], home[rows])
            return detour / radius[rows].astype(float)

        needed = slack_needed(sample[:, None], self._home[truth])
        if mutual:
            needed = np.minimum(needed, slack_needed(truth, home[sample, None]))
        ranks = np.empty_like(truth)
        for row, own in enumerate(home[sample]):
            (distances,) = self._between_centres(own[None])
            ranks[row] = (distances < distances[self._home[truth[row]], None]).sum(axis=1)
        recall = _graph_recall(self.n_points) if mutual else _RECALL
        # No list is empty, so k of them hold at least k points.
        n_lists = max(int(np.quantile(ranks, 1 - _MISSES_BY_LISTS * (1 - recall))) + 1, 32, k)
        return max(np.quantile(np.where(ranks < n_lists, needed, np.inf), recall), _LEAST_SLACK), n_lists

    def _to_centre(self, cells: Floats, lists: Ints) -> Floats:
        return np.square(cells - self._lists.centres[lists]).sum(axis=-1)

    def _between_centres(self, homes: Ints) -> Floats:
        return cdist(self._lists.centres[homes], self._lists.centres, "sqeuclidean")

    def _lists_around(self, homes: Ints, count: int) -> Ints:
        """Join the `count` lists that are nearest to each of the `homes`, nearest first."""
        distances = self._between_centres(homes)
        nearest = np.unique(np.argpartition(distances, min(count, distances.shape[1]) - 1)[:, :count])
        return nearest[np.argsort(distances[:, nearest].min(axis=0))]


def _graph_recall(n_points: int) -> float:
    """Keep the time for each point level. Among millions, a missed neighbour's stand-in is hardly farther."""
    if n_points <= _MOST_AT_HIGH_RECALL:
        return _HIGH_RECALL
    return float(_RECALL ** np.clip(n_points / 1e6, 1, 10))


def _within_range(values: Floats) -> Floats:
    return values if max(values.max(), -values.min()) <= _LARGEST else values.clip(-_LARGEST, _LARGEST)


def _by_list(home: Ints) -> Ints:
    return np.argsort(home.astype(np.min_scalar_type(home.max())), kind="stable")  # 16 bits sort by radix.


def _split(rows: Ints, size: int) -> list[Ints]:
    return np.array_split(rows, -(-len(rows) // size))


def nearest_centre(centres: Floats, points: Floats) -> Ints:
    """Assign each point to a centre."""
    if len(centres) * len(points) <= _FEW_PAIRS:
        return cdist(points, centres, "sqeuclidean").argmin(axis=1)
    return Index(centres).search(points, 1).indices[:, 0]


def lloyd(
    points: Floats, centres: Floats, weights: Floats | None = None, rounds: int = _KMEANS_ROUNDS
) -> Floats:
    """Move `centres` to the means of their nearest points a few times, dropping those that have none."""
    for _ in range(rounds):
        centres = group_means(points, renumbered(nearest_centre(centres, points)), weights)
    return centres


def _neighborly_order(centres: Floats) -> Ints:
    """Halve along the widest axis again and again, so that lists near in space are near in memory too."""
    if len(centres) <= 4:
        return np.arange(len(centres))
    offsets = (centres - centres.mean(axis=0)).astype(float)
    # The order numbers the points, so it must not hang on the sign that LAPACK gives to a principal axis.
    axis = offsets[np.abs(offsets).sum(axis=1).argmax()]
    for _ in range(4):
        axis = (offsets @ axis) @ offsets
        axis /= max(np.abs(axis).max(), 1e-300)
    halves = np.array_split(np.argsort(offsets @ axis), 2)
    return np.concatenate([half[_neighborly_order(centres[half])] for half in halves])
