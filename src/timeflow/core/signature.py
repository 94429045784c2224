"""Find the cell that a marker signature, such as CD34 high and CD38 low, describes."""

import numpy as np

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.graph.index import Index
from timeflow.core.rows import row_hashes

_GATE_SHARE, _MIN_GATE = 0.01, 15
_LOW_SHARE = 1 / 3


def typical_match(markers: Floats, high: Mask, points: Floats) -> int:
    """Gate as an analyst would, on the high markers and then on the low ones, and take a typical cell.

    The most extreme event would often be debris.
    """
    gate = np.argsort(row_hashes(points))  # So that row order does not break the ties.
    scores = (markers - np.median(markers, axis=0)) / np.maximum(markers.std(axis=0), 1e-30)
    size = max(_MIN_GATE, int(_GATE_SHARE * len(gate)))
    for levels in (scores[:, high], -scores[:, ~high]):
        if levels.shape[1]:
            # A cell matches as well as its worst marker does.
            gate = gate[np.argsort(-levels[gate].min(axis=1), kind="stable")[:size]]
            size = int(np.ceil(_LOW_SHARE * len(gate)))
    return most_typical(gate, points)


def most_typical(cells: Ints, points: Floats) -> int:
    """Pick the one of `cells` around which the others crowd most."""
    group = points[cells[np.argsort(row_hashes(points[cells]))][:2_000]]
    distances = Index(group).search(points[cells], min(len(group), 2 + len(group) // 10)).distances
    return int(cells[distances.mean(axis=1).argmin()])
