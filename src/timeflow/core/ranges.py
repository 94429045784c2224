"""The range of a marker's values, with its rare bright populations and without its stray events."""

import numpy as np

from timeflow.core.arrays import Floats

_EXTREME_SHARE, _FEWEST_EXTREMES = 0.002, 5
_POPULATION = 10
# In widths of the range that holds all but the extreme share:
FENCE = 0.25  # the gap that leaves an event outside,
_POPULATION_WIDTH = 0.5  # the stretch in which a population's cells must lie,
_WILD = 20  # and the distance that no stain reaches.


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
