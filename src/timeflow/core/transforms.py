"""Transforms of one channel's intensities, and their default parameters."""

import numpy as np
from flowutils import transforms

from timeflow.core.arrays import Floats

# The range of an 18-bit cytometer, which logicle's customary 4.5 decades go with.
_USUAL_TOP = 262_144.0
_USUAL_DECADES = 4.5
_USUAL_WIDTH = 0.5
_FEWEST_NEGATIVES = 10

_EXTREME_SHARE = 0.002
_FENCE = 0.25


def logicle(values: Floats, t: float, w: float, m: float, a: float) -> Floats:
    """Apply the logicle transform of Gating-ML 2.0, which maps `t` to 1."""
    finite = np.isfinite(values)
    scaled = transforms.logicle(np.where(finite, values, 0), None, t=t, w=w, m=m, a=a)
    return np.where(finite, scaled, values)


def logicle_top(stated_range: float, reach: float) -> float:
    """Take the instrument's range, or if that is unknown or belied, a usual one that holds the values."""
    return (
        stated_range if stated_range >= max(reach, 1) else max(_USUAL_TOP, 2.0 ** np.ceil(np.log2(reach + 1)))
    )


def logicle_decades(top: float) -> float:
    """Give a cytometer with a wider range more decades, so that dim signals keep their resolution."""
    return _USUAL_DECADES + max(0.0, float(np.log10(top / _USUAL_TOP)))


def logicle_width(values: Floats, top: float, decades: float) -> float:
    """Make the linear region hold the negative values down to their 5th percentile (Parks et al. 2006)."""
    negative = values[values < 0]
    if len(negative) < _FEWEST_NEGATIVES:
        return min(_USUAL_WIDTH, decades / 2)
    width = (decades - np.log10(top / -np.quantile(negative, 0.05))) / 2
    return float(np.clip(width, _USUAL_WIDTH, decades / 2))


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
