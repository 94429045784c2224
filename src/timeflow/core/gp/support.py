"""Tell where along pseudotime enough cells stand behind a profile."""

import numpy as np

from timeflow.core.arrays import Floats, Mask

_OUTER_SHARE, _MOST_OUTER_CELLS = 0.05, 50


def supported(grid: Floats, times: Floats, period: float | None) -> Mask:
    """Leave out both ends of the grid, where unusual cells gather and bend the profiles. A cycle has none."""
    if period is not None:
        return np.ones(len(grid), dtype=bool)
    share = min(_OUTER_SHARE, _MOST_OUTER_CELLS / len(times))
    first, last = np.abs(grid[:, None] - np.quantile(times, [share, 1 - share])).argmin(axis=0)
    return (grid >= grid[first]) & (grid <= grid[last])
