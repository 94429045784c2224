"""Keep wild values and stray events from setting a marker's range, or from spreading over all cells."""

import numpy as np

from timeflow.numerics.arrays import Floats, inspected_rows

_CLIPPED_RANGES = 20
_EXTREME_SHARE, _FEWEST_EXTREMES = 0.002, 5
_POPULATION = 10
# In widths of the range that holds all but the extreme share:
FENCE = 0.25  # the gap that leaves an event outside,
_POPULATION_WIDTH = 0.5  # the stretch in which a population's cells must lie,
_WILD = 20  # and the distance that no stain reaches.


def clip_outliers(values: Floats) -> Floats:
    """Clip each feature far outside its bulk: by 20 times the widest range that holds 98% of a feature."""
    # A sample, with a margin, nearly always shows that there is nothing to do.
    low, high = _fences(values[inspected_rows(len(values))], _CLIPPED_RANGES / 2)
    if (values.min(axis=0) >= low).all() and (values.max(axis=0) <= high).all():
        return values
    low, high = _fences(values, _CLIPPED_RANGES)
    return values.clip(low, high) if (low < high).all() else values


def _fences(values: Floats, ranges: float) -> tuple[Floats, Floats]:
    low, high = (
        np.quantile(values, 0.01, axis=0, method="higher"),
        np.quantile(values, 0.99, axis=0, method="lower"),
    )
    margin = ranges * (high - low).max()
    return low - margin, high + margin


def robust_range(values: Floats) -> tuple[float, float]:
    """Find the least and greatest value, leaving out events that lie far outside all the others.

    Quantiles alone would flatten a rare population, such as stem cells. So the range goes on to the last
    stretch that holds ten different values: equal ones are saturated events, or a code for a missing value.
    """
    n_extreme = min(max(_FEWEST_EXTREMES, int(_EXTREME_SHARE * len(values))), len(values) // 20)
    ranks = [n_extreme, len(values) - 1 - n_extreme]
    low, high = np.partition(values, ranks)[ranks]
    if (width := high - low) > 0:
        bright = np.unique(values[(values > high) & (values < high + _WILD * width)])
        first, last = bright[: 1 - _POPULATION], bright[_POPULATION - 1 :]
        high = last[last - first < _POPULATION_WIDTH * width].max(initial=high)
        values = values[(values >= low - FENCE * width) & (values <= high + FENCE * width)]
    return float(values.min()), float(values.max())


def z_scores(values: Floats) -> Floats:
    """Give z-scores within ±3, which a few wild values do not move."""
    clipped = values.clip(*np.quantile(values, [0.002, 0.998]))
    if clipped.std() <= 1e-6 * np.abs(clipped).max():
        return np.zeros(len(values), np.float32)
    return ((values - clipped.mean()) / clipped.std()).clip(-3, 3).astype(np.float32)
