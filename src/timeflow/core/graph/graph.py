"""An undirected graph, and the passes over its edges that the methods share."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from numba import njit
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from timeflow.core.arrays import Floats, Ints
from timeflow.core.threads import in_threads, over_rows

_ROWS_PER_JOB = 16_384


@dataclass(frozen=True)
class Graph:
    """Edges in CSR layout, each listed from both ends. Values on edges are separate arrays in that order.

    Keeping them apart protects edges of weight 0, which sparse matrices drop.
    """

    starts: Ints
    targets: Ints

    @classmethod
    def undirected(cls, links: sparse.csr_array) -> Self:
        """Join two points if `links` has an entry for them in either direction."""
        pattern = sparse.csr_array((np.ones(links.nnz, bool), links.indices, links.indptr), links.shape)
        # Transposing sorts the rows, and sorted rows merge quickly.
        reverse = pattern.T.tocsr()
        both = reverse + reverse.T.tocsr()
        return cls(both.indptr, both.indices.copy())

    @property
    def n_points(self) -> int:
        """Count the points."""
        return len(self.starts) - 1

    @cached_property
    def degrees(self) -> Ints:
        """Count each point's edges."""
        return np.diff(self.starts)

    def matrix(self, values: Floats | None = None) -> sparse.csr_array:
        """Lay values on the edges out as a sparse matrix, without a copy. They are 1 by default."""
        values = np.ones(len(self.targets), np.float32) if values is None else values
        return sparse.csr_array((values, self.targets, self.starts), (self.n_points, self.n_points))

    @cached_property
    def components(self) -> Ints:
        """Number each point's connected component."""
        # On a symmetric matrix strong components are the same as weak ones, and need no transpose.
        edges = self.matrix(np.broadcast_to(1.0, len(self.targets)))
        return connected_components(edges, connection="strong")[1]

    def lengths(self, points: Floats) -> Floats:
        """Measure each edge between the rows of `points`, or between the values of a vector."""
        return edge_lengths(self.starts, self.targets, points)

    def at_sources(self, values: Floats) -> Floats:
        """Repeat each point's value for each of its edges."""
        return np.repeat(values, self.degrees)


def edge_lengths(starts: Ints, targets: Ints, points: Floats) -> Floats:
    """Measure each entry of a CSR pattern, in the precision of `points`."""
    lengths = np.empty(len(targets), points.dtype)
    rows = np.ascontiguousarray(points.reshape(len(points), -1))
    over_rows(_measure, len(rows), starts, targets, rows, lengths)
    return lengths


@njit(cache=True, nogil=True, fastmath={"contract", "reassoc"})
def _measure(start: int, stop: int, starts: Ints, targets: Ints, points: Floats, lengths: Floats) -> None:
    for point in range(start, stop):
        for edge in range(starts[point], starts[point + 1]):
            target, total = np.uint64(targets[edge]), np.float32(0)
            for column in range(points.shape[1]):
                total += (points[point, column] - points[target, column]) ** 2
            lengths[edge] = np.sqrt(total)


class Walk:
    """A random walk that steps to each neighbour in proportion to that neighbour's weight."""

    def __init__(self, graph: Graph, weights: Floats | None = None) -> None:
        chances = (np.ones(graph.n_points) if weights is None else weights).astype(np.float32)[graph.targets]
        chances /= graph.at_sources(np.add.reduceat(chances, graph.starts[:-1]))
        self._blocks = []
        for start, stop in pairwise([*range(0, graph.n_points, _ROWS_PER_JOB), graph.n_points]):
            edges = slice(graph.starts[start], graph.starts[stop])
            # Set one by one, since the constructor would copy the slices.
            block = sparse.csr_array((stop - start, graph.n_points), dtype=np.float32)
            block.data, block.indices = chances[edges], graph.targets[edges]
            block.indptr = graph.starts[start : stop + 1] - edges.start
            self._blocks.append((slice(start, stop), block))

    def average(self, values: Floats, steps: int) -> Floats:
        """Replace each point's row by its mean over where the walk is after `steps` steps."""
        values = np.ascontiguousarray(values, np.float32)
        for _ in range(steps):
            values = self._step(values)
        return values

    def _step(self, values: Floats) -> Floats:
        means = np.empty_like(values)
        in_threads(lambda job: np.copyto(means[job[0]], job[1] @ values), self._blocks)
        return means
