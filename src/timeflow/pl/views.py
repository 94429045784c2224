"""What the explorer's plots share with these: colours, ticks, histograms, and the cells that show."""

from functools import lru_cache
from typing import Any

import numpy as np

from timeflow.numerics.arrays import Floats, Ints
from timeflow.pl._figure import INK, UNLABELLED, palette
from timeflow.pl._scatter import MAX_DOTS, Coloring, crowding, equal_bins, histograms, ticks

__all__ = ["INK", "UNLABELLED", "Coloring", "crowding", "histograms", "palette", "thinned", "ticks"]
_SPOTS = 140  # Along each axis. That many dots just cover a plot of the explorer.


@lru_cache(2)
def _shuffled(n: int) -> Ints:
    return np.random.default_rng(0).permutation(n).astype(np.int32)


def thinned(x: Floats, y: Floats, limits: Any, rows: Ints) -> Ints:
    """Choose which of some cells to draw within the `limits`: of many, a random one for each spot.

    So the densest part looks as all its cells would, and no rare cell is left out.
    """
    (left, right), (bottom, top) = limits
    x, y = x[rows], y[rows]
    spots = equal_bins(np.nan_to_num(x), _SPOTS, limits[0])[0] * _SPOTS
    spots += equal_bins(np.nan_to_num(y), _SPOTS, limits[1])[0]
    inside = (left <= x) & (x <= right) & (bottom <= y) & (y <= top)
    order = _shuffled(len(rows))
    order = order[inside[order]]
    if len(order) > MAX_DOTS:
        last = np.full(_SPOTS**2, -1)
        last[spots[order]] = np.arange(len(order))
        order = order[np.sort(last[last >= 0])]
    return rows[order]
