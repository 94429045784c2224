"""Tell the markers that hold only background from those that rise above the instrument's noise."""

import numpy as np
from scipy.special import ndtri

from timeflow.numerics.arrays import Floats, Mask

BULK = 0.99
"""The quantile that stands for the top of a marker's bulk, and of its noise."""
CLEAR = 3
"""A signal is clear at this multiple of the noise, as is usual for a limit of detection."""
_POPULATION = 10  # Fewer cells are strays.
_DEEP = 0.2  # The share of the negative values that lie deep enough to show their spread.
_RIDGE = 1e-6


def noise_floor(values: Floats) -> float:
    """Give how far noise reaches on a linear scale, by the values below zero, or 0 if there are hardly any.

    No stain is negative, so these are the lower tail of the noise. A normal peak with the share p of its
    cells below zero, and its p/5 quantile at q, has the standard deviation -q / (Φ⁻¹(p) - Φ⁻¹(p/5)).
    """
    negative = values[values < 0]
    if len(negative) < max(_POPULATION, (1 - BULK) * len(values)):
        return 0.0
    share = min(len(negative) / len(values), 0.5)
    return float(-np.quantile(negative, _DEEP) / (ndtri(share) - ndtri(_DEEP * share)) * ndtri(BULK))


def is_background(linear: Floats, floor: Floats, transformed: Floats) -> Mask:
    """Flag the markers that show none of three signs of a signal above their noise `floor`.

    The bulk may be clearly above the noise. A rare population may be clearly above both. Or the marker is
    dim, but the part of it that the others predict exceeds the noise: top √R² > floor.
    """
    top = np.quantile(linear, BULK, axis=0)
    n_bright = np.sum(linear > CLEAR * np.maximum(top, floor), axis=0)
    dim = (top < CLEAR * floor) & (n_bright < _POPULATION)
    # Without one clear signal there is nothing to tell background from.
    if dim.all() or not dim.any() or len(linear) * (1 - BULK) < 1:
        return np.zeros_like(dim)
    return dim & (top * np.sqrt(predicted_share(transformed)) < floor)


def predicted_share(values: Floats) -> Floats:
    """Give each column's adjusted R² on the others and their squares.

    The residual covariance of some variables, given all others, is the inverse of their block of the
    precision matrix. So one inversion serves all columns.
    """
    n_cells, n_markers = values.shape
    centred = values - values.mean(axis=0, dtype=np.float64)
    terms = np.hstack([centred, centred**2 - centred.var(axis=0)])
    products = terms.T @ terms
    lengths = np.sqrt(np.diag(products)) + np.finfo(np.float32).tiny
    precision = np.linalg.inv(products / np.outer(lengths, lengths) + _RIDGE * np.eye(len(lengths)))
    own, square = np.split(np.diag(precision), 2)
    residual = square / (own * square - np.diag(precision, n_markers) ** 2)
    return np.clip(1 - residual * (n_cells - 1) / max(n_cells - 2 * n_markers + 1, 1), 0, 1)
