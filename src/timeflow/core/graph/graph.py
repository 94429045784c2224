"""An undirected graph, and the passes over its edges that the methods share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from timeflow.core.arrays import Floats, Ints
from timeflow.core.simd import LANES, load, sum_lanes
from timeflow.core.threads import kernel, over_rows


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
        parents = np.arange(self.n_points, dtype=np.int32)
        _unite(self.starts, self.targets, parents)
        return (np.cumsum(parents == np.arange(self.n_points), dtype=np.int32) - 1)[parents]

    def lengths(self, points: Floats) -> Floats:
        """Measure each edge between the rows of `points`."""
        return edge_lengths(self.starts, self.targets, points)

    def at_sources(self, values: Floats) -> Floats:
        """Repeat each point's value for each of its edges."""
        return np.repeat(values, self.degrees)


def edge_lengths(
    starts: Ints, targets: Ints, points: Floats, n_columns: int | None = None, out: Floats | None = None
) -> Floats:
    """Measure each entry of a CSR pattern between the rows of `points`, or their first `n_columns`."""
    lengths = np.empty(len(targets), np.float32) if out is None else out
    rows = np.ascontiguousarray(points.reshape(len(points), -1), np.float32)
    over_rows(_measure, len(rows), starts, targets, rows, n_columns or rows.shape[1], lengths)
    return lengths


@kernel
def _unite(starts: Ints, targets: Ints, parents: Ints) -> None:
    """Make each point's parent the first of its component. Unlike a search, this reads the edges in order."""
    for point in range(len(parents)):
        own = parents[point]
        for edge in range(starts[point], starts[point + 1]):
            other = parents[min(targets[edge], point)]
            while other != parents[other]:
                parents[other] = parents[parents[other]]
                other = parents[other]
            if other != own:
                parents[max(own, other)] = own = min(own, other)
    for point in range(len(parents)):
        parents[point] = parents[parents[point]]


@kernel
def _measure(
    start: int, stop: int, starts: Ints, targets: Ints, points: Floats, n_columns: int, lengths: Floats
) -> None:
    width = points.shape[1]
    for point in range(start, stop):
        for column in range(0, n_columns, LANES):
            here = load(points, point * width + column, n_columns - column)
            for edge in range(np.uint64(starts[point]), np.uint64(starts[point + 1])):
                offset = load(points, targets[edge] * width + column, n_columns - column) - here
                lengths[edge] = sum_lanes(offset * offset) + (lengths[edge] if column else np.float32(0))
    for edge in range(np.uint64(starts[start]), np.uint64(starts[stop])):
        lengths[edge] = np.sqrt(lengths[edge])
