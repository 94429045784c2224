"""Turn the lengths of edges into costs."""

from typing import Any, Literal, NamedTuple

import numpy as np

from timeflow.core.arrays import Floats, Ints
from timeflow.core.threads import inlined, kernel, over_rows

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
