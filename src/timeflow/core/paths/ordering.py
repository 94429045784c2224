"""What both pseudotime methods return."""

from dataclasses import dataclass

import numpy as np

from timeflow.core.arrays import Floats
from timeflow.core.graph.graph import edge_lengths
from timeflow.core.paths.tree import Tree


@dataclass(frozen=True)
class Ordering:
    """Each point's path `length`, its `time` and `sd` on [0, 1], and one `tree` with its edge `costs`."""

    length: Floats
    time: Floats
    sd: Floats
    tree: Tree
    costs: Floats


def step_lengths(tree: Tree, points: Floats, n_columns: int | None = None) -> Floats:
    """Measure from each point to its parent."""
    return edge_lengths(np.arange(len(points) + 1, dtype=np.int32), tree.parents, points, n_columns)
