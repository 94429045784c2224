"""Repeated values, such as channel numbers, counts and mass cytometry's zeros."""

import numpy as np

from timeflow.numerics.arrays import Floats, Ints


def ties(column: Floats) -> tuple[Ints, Floats]:
    """For each distinct value in order, give its count and the gap to the nearest other one."""
    distinct, counts = np.unique(column, return_counts=True)
    gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
    return counts, np.minimum(gaps[:-1], gaps[1:])
