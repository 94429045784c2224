"""Principal axes of a dense sample of cells, and how many components carry signal.

scanpy computes the components of a whole data set. Importing it, or scikit-learn, takes longer than these do.
"""

import numpy as np
from scipy import linalg

from timeflow.numerics.arrays import Floats

_FEWEST = 2


def principal_axes(centred: Floats, n_axes: int, *, power_steps: int = 0) -> Floats:
    """Span the leading eigenvectors of ``X'X``, as orthonormal features × axes in no set order.

    With `power_steps` they are rough, but the cost grows only in step with the cells and the features. That
    is subspace iteration, ``Q ← qr(X'X Q)`` (Halko et al. 2011), from the first features.
    """
    n_cells, n_features = centred.shape
    if n_features <= n_axes or power_steps:
        axes = np.eye(n_features, min(n_axes, n_features), dtype=centred.dtype)
        for _ in range(power_steps if n_axes < n_features else 0):
            axes = np.linalg.qr(centred.T @ (centred @ axes)).Q
        return axes
    if n_cells < n_features:
        return np.linalg.qr(centred.T @ principal_axes(centred.T, n_axes)).Q
    return linalg.eigh(centred.T @ centred, subset_by_index=(n_features - n_axes, n_features - 1))[1]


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
