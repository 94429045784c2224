"""Tell the principal components that carry signal from those that are noise."""

import numpy as np

from timeflow.numerics.arrays import Floats

_FEWEST = 2


def signal_rank(variance_ratio: Floats, n_cells: int, n_features: int) -> int:
    """Count the components above the optimal hard threshold of Gavish and Donoho (2014).

    The noise is the variance that those leave, so it does not matter how many more were computed.
    """
    short, long = sorted((n_cells, n_features))
    aspect = short / long
    threshold = 2 * (aspect + 1) + 8 * aspect / (aspect + 1 + np.sqrt(aspect**2 + 14 * aspect + 1))
    left = 1 - np.cumsum(variance_ratio) + variance_ratio
    noise = left / np.maximum(short - np.arange(len(variance_ratio)), 1)
    rank = np.logical_and.accumulate(variance_ratio > threshold * noise).sum()
    return int(min(max(rank, _FEWEST), len(variance_ratio)))
