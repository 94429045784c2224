"""Nearest-neighbour search: exact for small problems, calibrated to a set recall for large ones.

Points are split into k-means lists. A query scans another list only if the plane between that list's centre
and its own is closer than some share of the distance to its k-th neighbour so far. That share, the reach,
is measured on a sample of the queries, so that the recall holds whatever the shape of the data.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from timeflow.core.arrays import Floats, Ints
from timeflow.core.graph.scan import FAR, scan
from timeflow.core.simd import LANES
from timeflow.core.threads import in_threads

EXACT_PAIRS = 20_000**2
_LIST_SIZE = 512
_BATCH = 512
_KMEANS_ROUNDS, _KMEANS_POINTS_PER_LIST = 4, 40
_CALIBRATION_QUERIES = 1_000
_RECALL_OF_REACH, _RECALL_OF_LISTS = 0.965, 0.998


@dataclass(frozen=True)
class Neighbors:
    """The k nearest points of each query, nearest first."""

    indices: Ints
    distances: Floats


class Index:
    """A searchable set of points. Their order must be unrelated to their values: the first seed the lists."""

    def __init__(self, points: Floats) -> None:
        self.n_points = len(points)
        self._partitioned = self.n_points > 10 * _LIST_SIZE
        if self._partitioned:
            n_lists = self.n_points // _LIST_SIZE
            centres = kmeans(points[: n_lists * _KMEANS_POINTS_PER_LIST], points[:n_lists])
            centres = centres[_neighborly_order(centres)]
            used, self._home = np.unique(nearest_centre(centres, points), return_inverse=True)
            self._centres = centres[used].astype(np.float32)
        else:
            self._home = np.arange(self.n_points) // _LIST_SIZE
        self._points = points
        self.order: Ints = np.argsort(self._home, kind="stable").astype(np.int32)
        """The points, list by list: an order in which neighbours lie close together in memory."""
        self._sizes = np.bincount(self._home)
        self._starts = np.concatenate([[0], np.cumsum(-(-self._sizes // LANES))])
        first_places = self._starts[:-1] * LANES - (np.cumsum(self._sizes) - self._sizes)
        places = np.arange(self.n_points) + np.repeat(first_places, self._sizes)
        self._point_at = np.zeros(self._starts[-1] * LANES, np.int32)
        self._point_at[places] = self.order
        # Spare places hold a point that is never near.
        self._blocks = np.full((self._starts[-1], points.shape[1], LANES), FAR, np.float32)
        self._blocks[places // LANES, :, places % LANES] = points[self.order]

    def search(self, queries: Floats, k: int) -> Neighbors:
        """Find the `k` nearest points of each query."""
        if not self._partitioned or len(queries) * self.n_points <= EXACT_PAIRS:
            return self._search_all(queries, k)
        home = self._home if queries is self._points else nearest_centre(self._centres, queries)
        reach, n_lists = self._calibrate(queries, home, k)
        by_home = np.argsort(home, kind="stable")
        groups = np.split(by_home, np.flatnonzero(np.diff(home[by_home])) + 1)
        batches = [part for group in groups for part in np.array_split(group, -(-len(group) // (4 * _BATCH)))]
        result = _empty_result(len(queries), k)

        def search_batch(rows: Ints) -> None:
            # No list is empty, so k of them hold at least k points.
            lists = self._lists_around(home[rows[0]], max(n_lists, k))
            self._scan(queries, rows, lists, self._centres, reach, result)

        in_threads(search_batch, batches)
        return result

    def _search_all(self, queries: Floats, k: int) -> Neighbors:
        result = _empty_result(len(queries), k)
        lists = np.arange(len(self._sizes))
        # With all centres in one place, no plane parts a query from any list.
        centres = np.zeros((len(lists), queries.shape[1]), np.float32)
        batches = [slice(start, start + _BATCH) for start in range(0, len(queries), _BATCH)]
        in_threads(lambda rows: self._scan(queries, rows, lists, centres, 1, result), batches)
        return result

    def _scan(
        self,
        queries: Floats,
        rows: Ints | slice,
        lists: Ints,
        centres: Floats,
        reach: float,
        result: Neighbors,
    ) -> None:
        batch = np.array(queries[rows], np.float32, order="C")
        part = _empty_result(len(batch), result.indices.shape[1])
        scan(
            batch, lists, centres, np.float32(reach), self._blocks, self._starts, part.indices, part.distances
        )
        result.indices[rows], result.distances[rows] = self._point_at[part.indices], np.sqrt(part.distances)

    def _to_centres(self, home: int) -> Floats:
        return cdist(self._centres[[home]], self._centres, "sqeuclidean")[0]

    def _lists_around(self, home: int, count: int) -> Ints:
        """Find the lists whose centres are nearest to `home`'s, nearest first."""
        distances = self._to_centres(home)
        nearest = np.argpartition(distances, min(count, len(distances)) - 1)[:count]
        return nearest[np.argsort(distances[nearest])]

    def _calibrate(self, queries: Floats, home: Ints, k: int) -> tuple[float, int]:
        """Find the reach and the number of lists that let sampled queries find their true neighbours."""
        sample = np.arange(0, len(queries), max(1, len(queries) // _CALIBRATION_QUERIES))
        truth = self._search_all(queries[sample], k)
        own, theirs = self._centres[home[sample]][:, None], self._centres[self._home[truth.indices]]
        gaps = np.maximum(np.linalg.norm(theirs - own, axis=2), 1e-30)
        to_planes = gaps / 2 - ((theirs - own) * (queries[sample, None] - own)).sum(axis=2) / gaps
        reaches = to_planes / np.maximum(truth.distances[:, -1:], 1e-15)
        ranks = [
            (distances < distances[self._home[found], None]).sum(axis=1)
            for distances, found in zip(map(self._to_centres, home[sample]), truth.indices, strict=True)
        ]
        reach = max(float(np.quantile(reaches, _RECALL_OF_REACH)), 0.05)
        return reach, max(int(np.quantile(ranks, _RECALL_OF_LISTS)) + 1, 32)


def _empty_result(n_queries: int, k: int) -> Neighbors:
    return Neighbors(np.zeros((n_queries, k), np.int32), np.full((n_queries, k), FAR, np.float32))


def nearest_centre(centres: Floats, points: Floats) -> Ints:
    """Assign each point to a centre."""
    return Index(centres).search(points, 1).indices[:, 0]


def group_means(group: Ints, values: Any) -> Floats:
    """Average the rows of each group. Groups are numbered from 0, and none is empty."""
    shares = (1 / np.bincount(group)).astype(np.result_type(values.dtype, np.float32))[group]
    means = sparse.csc_array((shares, group, np.arange(len(group) + 1))) @ values
    return means.toarray() if sparse.issparse(means) else means


def kmeans(points: Floats, centres: Floats) -> Floats:
    """Improve `centres` by a few rounds of Lloyd's algorithm, dropping those that lose all points."""
    for _ in range(_KMEANS_ROUNDS):
        centres = group_means(np.unique(nearest_centre(centres, points), return_inverse=True)[1], points)
    return centres


def _neighborly_order(centres: Floats) -> Ints:
    """Halve along the widest axis again and again, so that lists near in space are near in memory too."""
    if len(centres) <= 4:
        return np.arange(len(centres))
    offsets = (centres - centres.mean(axis=0)).astype(float)
    axis = offsets[np.abs(offsets).sum(axis=1).argmax()]
    for _ in range(4):
        axis = (offsets @ axis) @ offsets
        axis /= max(np.abs(axis).max(), 1e-300)
    halves = np.array_split(np.argsort(offsets @ axis), 2)
    return np.concatenate([half[_neighborly_order(centres[half])] for half in halves])
