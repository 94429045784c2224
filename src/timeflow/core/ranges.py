"""The range of a feature's values."""

import numpy as np

from timeflow.core.arrays import Floats

_EXTREME_SHARE = 0.002
_FENCE = 0.25


def robust_range(values: Floats) -> tuple[float, float]:
    """Find the least and greatest value, leaving out events that lie far outside all the others.

    Quantiles alone would flatten a rare population, such as stem cells, that merely ends the range.
    """
    n_extreme = min(max(5, int(_EXTREME_SHARE * len(values))), len(values) // 20)
    ranks = [n_extreme, len(values) - 1 - n_extreme]
    low, high = np.partition(values, ranks)[ranks]
    if low < high:
        margin = _FENCE * (high - low)
        values = values[(values >= low - margin) & (values <= high + margin)]
    return float(values.min()), float(values.max())
