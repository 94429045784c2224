"""Average values over a random walk on a graph."""

import numpy as np

from timeflow.core.arrays import Floats, Ints
from timeflow.core.graph.graph import Graph
from timeflow.core.simd import LANES, load, store, zeros
from timeflow.core.threads import kernel, over_rows


class Walk:
    """A random walk that steps to each neighbour in proportion to that neighbour's weight."""

    def __init__(self, graph: Graph, weights: Floats | None = None) -> None:
        self._graph, ones = graph, np.ones(graph.n_points, np.float32)
        self._weights, totals = ones, np.maximum(graph.degrees, 1).astype(np.float32)
        if weights is not None:
            self._weights = weights.astype(np.float32)
            self._sum(self._weights, ones, totals)
        self._shares = 1 / totals

    def average(self, values: Floats, steps: int) -> Floats:
        """Give each point's mean row over where the walk is after `steps` steps."""
        return self.smooth(np.array(values, np.float32, order="C"), steps)

    def smooth(self, values: Floats, steps: int) -> Floats:
        """Do as :meth:`average`, but overwrite `values` to save a copy."""
        values = np.ascontiguousarray(values, np.float32)
        if steps:
            # Rows carry their weights from step to step, so that edges need none.
            values.T[...] *= self._weights
            spare, reweighted = np.empty_like(values), self._shares * self._weights
            for left in reversed(range(steps)):
                self._sum(values, reweighted if left else self._shares, spare)
                values, spare = spare, values
        return values

    def _sum(self, values: Floats, factors: Floats, sums: Floats) -> None:
        rows = (array.reshape(len(array), -1) for array in (values, sums))
        over_rows(_sum_neighbors, len(values), self._graph.starts, self._graph.targets, factors, *rows)


@kernel
def _sum_neighbors(
    start: int, stop: int, starts: Ints, targets: Ints, factors: Floats, values: Floats, sums: Floats
) -> None:
    width = values.shape[1]
    for point in range(start, stop):
        for column in range(0, width, LANES):
            total = zeros()
            for edge in range(np.uint64(starts[point]), np.uint64(starts[point + 1])):
                total += load(values, targets[edge] * width + column, width - column)
            store(sums, point * width + column, width - column, total * factors[point])
