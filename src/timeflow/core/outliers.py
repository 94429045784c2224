"""Pull in wild values, such as a code for a missing one, which averaging would spread over all cells."""

import numpy as np

from timeflow.core.arrays import Floats, inspected_rows

_FENCE = 20


def clip_outliers(values: Floats) -> Floats:
    """Clip each feature far outside its bulk: by 20 times the widest range that holds 98% of a feature."""
    # A sample, with a margin, nearly always shows that there is nothing to do.
    low, high = _fences(values[inspected_rows(len(values))], _FENCE / 2)
    if (values.min(axis=0) >= low).all() and (values.max(axis=0) <= high).all():
        return values
    low, high = _fences(values, _FENCE)
    return values.clip(low, high) if (low < high).all() else values


def _fences(values: Floats, ranges: float) -> tuple[Floats, Floats]:
    low, high = (
        np.quantile(values, 0.01, axis=0, method="higher"),
        np.quantile(values, 0.99, axis=0, method="lower"),
    )
    margin = ranges * (high - low).max()
    return low - margin, high + margin
