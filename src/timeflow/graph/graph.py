"""An undirected graph: the lengths and costs of its edges, its components, and random walks on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy import sparse

from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.simd import LANES, load, store, sum_lanes, zeros
from timeflow.numerics.threads import inlined, kernel, over_rows

# What an edge needs to know of its target lies together, to be fetched at once.
_POINT = np.dtype([("reached", np.float64), ("level", np.float32), ("node_weight", np.float32)])


class EdgeCost(NamedTuple):
    """An edge costs ((length + |Δ level|) · the node weights at both ends) ** power.

    With a log density as the `level`, edges along its gradient cost more than those along a contour.
    """

    level: Floats | float = 0.0
    node_weight: Floats | float = 1.0
    power: Literal[1, 2] = 1

    def costs(self, starts: Ints, targets: Ints, lengths: Floats) -> Floats:
        """Turn the `lengths` of a CSR graph into costs, in place."""
        over_rows(_costs, len(starts) - 1, starts, targets, lengths, *self.packed(len(starts) - 1))
        return lengths

    def packed(self, n_points: int) -> tuple[np.ndarray, int]:
        """Give the points' records, none of them reached, and the power."""
        points = np.empty(n_points, _POINT)
        points["reached"], points["level"], points["node_weight"] = np.inf, self.level, self.node_weight
        return points, self.power


@inlined
def cost(length: float, one: Any, other: Any, power: int) -> float:
    """Give the cost of an edge between two points' records."""
    step = (length + abs(one.level - other.level)) * (one.node_weight * other.node_weight)
    return step * step if power == 2 else step


@kernel
def _costs(
    start: int, stop: int, starts: Ints, targets: Ints, lengths: Floats, points: Any, power: int
) -> None:
    for point in range(start, stop):
        for edge in range(starts[point], starts[point + 1]):
            lengths[edge] = cost(lengths[edge], points[point], points[targets[edge]], power)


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
        """Number each point's connected component, by union-find. scipy takes seven times as long."""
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


class Walk:
    """A random walk that steps to each neighbour alike. At a point that has none, it stays."""

    def __init__(self, graph: Graph) -> None:
        self._edges = graph.starts, graph.targets

    def average(self, values: Floats, steps: int) -> Floats:
        """Give each point's mean row over where the walk is after `steps` steps."""
        return self.smooth(np.array(values, np.float32, order="C"), steps)

    def smooth(self, values: Floats, steps: int) -> Floats:
        """Do as :meth:`average`, but overwrite `values` to save a copy."""
        values = np.ascontiguousarray(values, np.float32)
        spare = np.empty_like(values)
        for _ in range(steps):
            over_rows(
                _step, len(values), *self._edges, *(rows.reshape(len(rows), -1) for rows in (values, spare))
            )
            values, spare = spare, values
        return values


@kernel
def _step(start: int, stop: int, starts: Ints, targets: Ints, values: Floats, means: Floats) -> None:
    width = values.shape[1]
    for point in range(start, stop):
        degree = starts[point + 1] - starts[point]
        for column in range(0, width, LANES):
            total = zeros() if degree else load(values, point * width + column, width - column)
            for edge in range(np.uint64(starts[point]), np.uint64(starts[point + 1])):
                total += load(values, targets[edge] * width + column, width - column)
            store(means, point * width + column, width - column, total * np.float32(1 / max(degree, 1)))
