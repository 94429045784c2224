"""Steps 3 to 5 of TimeFlow as published (Liarou et al. 2025, section 2.1)."""

import numpy as np

from timeflow.core.arrays import Floats, Ints
from timeflow.core.graph.graph import Graph
from timeflow.core.paths.ordering import Ordering, step_lengths
from timeflow.core.paths.tree import shortest_paths


def paper_ordering(graph: Graph, points: Floats, log_density: Floats | None, roots: Ints) -> Ordering:
    """Sum Euclidean steps along the paths of least change in log density, or else the shortest."""
    if log_density is None:
        costs = graph.lengths(points)
    else:
        costs = np.abs(graph.at_sources(log_density) - log_density[graph.targets])
    tree = shortest_paths(graph.starts, graph.targets, costs, roots)
    length = tree.accumulate(step_lengths(tree, points))
    return Ordering(length, length / length.max(), np.full(len(length), np.nan), tree, costs)
