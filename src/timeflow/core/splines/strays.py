"""Find the few cells that lie alone in time. A curve would follow them wherever they are."""

import numpy as np
from scipy.ndimage import convolve1d

from timeflow.core.arrays import Floats, Mask

_SLICES, _WINDOW = 200, 11  # A cell's neighbours in time are those within 2.5% of the span.
_FEWEST_CELLS = 5
# Cells multiply as they mature. So a thin start is a rare stage, and a thin end a tail of errors.
_THIN, _LONGEST_TAIL = 0.1, 0.01  # of the usual number of neighbours, and of all cells


def stray_cells(time: Floats) -> Mask:
    """Flag cells with hardly a neighbour in time, and those that trail behind the last crowd."""
    place = np.minimum((time - time.min()) / np.ptp(time) * _SLICES, _SLICES - 1).astype(np.intp)
    counts = np.bincount(place, minlength=_SLICES)
    near = convolve1d(counts, np.ones(_WINDOW), mode="reflect")
    thin = _THIN * len(time) * _WINDOW / _SLICES
    # A window reaches back into the crowd, and a slice alone is noisy, so either may show a thin stretch.
    trailing = np.logical_and.accumulate((np.minimum(near, _WINDOW * counts) < thin)[::-1])
    trailing &= np.cumsum(counts[::-1]) <= _LONGEST_TAIL * len(time)
    strays = ((near < min(_FEWEST_CELLS, thin)) | trailing[::-1])[place]
    return strays if np.ptp(time[~strays]) else np.zeros_like(strays)
