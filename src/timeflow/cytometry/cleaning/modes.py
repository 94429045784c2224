"""The modes of one channel, and the valleys between them.

They are found in the square root of a Gaussian kernel density, whose sampling error is the same everywhere.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.ndimage import gaussian_filter1d

from timeflow.numerics.arrays import Floats, Ints, Mask

OUTLIER_SDS = 4  # Three in 100,000 normal values lie further above the mean.
FEWEST_EVENTS = 50  # Fewer show no distribution to judge one of them by.
_SAMPLE = 50_000
_MAD_TO_SD = 1.4826
_STEPS_PER_BANDWIDTH = 4
# The square root of a count has a standard deviation of 1/2, so this is two standard errors of a difference.
_SIGNIFICANT = 1.4
# A dip that keeps more of the density than this only dents one population.
_SHALLOWEST = 0.85


@dataclass(frozen=True)
class Mode:
    """A peak of the density, the valleys on either side of it, and the share of the values between them."""

    peak: float
    start: float
    stop: float
    share: float

    def holds(self, values: Floats) -> Mask:
        """Tell which values lie between the valleys."""
        return (values >= self.start) & (values < self.stop)


def evenly(n_events: int, size: int = _SAMPLE) -> slice:
    """Choose at most `size` events from all over an acquisition."""
    return slice(None, None, max(1, -(-n_events // size)))


def sampled_events(left: Mask, *columns: Floats, size: int = _SAMPLE) -> Ints:
    """Choose at most `size` of the events that are `left`, and have finite values in all `columns`."""
    rows = np.arange(*evenly(len(left), size).indices(len(left)))
    return rows[np.logical_and.reduce([left[rows], *(np.isfinite(column[rows]) for column in columns)])]


def robust_sd(values: Floats) -> Floats:
    """Estimate the standard deviation of each column from its median absolute deviation."""
    return _MAD_TO_SD * np.median(np.abs(values - np.median(values, axis=0)), axis=0)


def peaks_and_valleys(height: Floats, prominence: Floats | float) -> tuple[list[int], list[int]]:
    """Find the peaks of at least this `prominence`, or else the highest, and the valley between each two."""
    from scipy.signal import find_peaks  # It takes a third of a second to import.

    peaks = find_peaks(height, prominence=prominence)[0].tolist() or [int(height.argmax())]
    return peaks, [left + _middle_minimum(height[left:right]) for left, right in pairwise(peaks)]


def find_modes(values: Floats, *, bandwidth: float) -> list[Mode]:
    """List the significant modes of finite values on a logarithmic scale, from the lowest up."""
    grid, height = _root_density(values, bandwidth, values.max())
    peaks, valleys = peaks_and_valleys(height, _least_depth(height))
    edges = [-np.inf, *grid[valleys], np.inf]
    return [
        Mode(float(peak), float(start), float(stop), float(np.mean((values >= start) & (values < stop))))
        for peak, (start, stop) in zip(grid[peaks], pairwise(edges), strict=True)
    ]


def last_dip(
    logs: Floats, *, start: float, below: float, stop: float, bandwidth: float
) -> tuple[float, float]:
    """Find the last place up to `stop` where the density has fallen from one between `start` and `below`.

    Also give the share by which it fell. All are logarithms, but the density is that on a linear axis.
    Without a significant dip, it is at -inf.
    """
    grid, height = _root_density(logs, bandwidth, max(stop, logs.max()))
    linear, found = np.exp(-grid / 2), (-np.inf, 0.0)
    while True:
        within = (grid > max(start, found[0])) & (grid <= below)
        before = np.maximum.accumulate(np.where(within, (height - _least_depth(height)) * linear, 0))
        depth = np.where(grid <= stop, before - height * linear, 0)
        if depth[deepest := depth.argmax()] <= 0:
            return found
        # Of the places within a standard error of the deepest, take the one where a gain matters least.
        error = min(_SIGNIFICANT / 2 * linear[deepest], depth[deepest] / 2)
        dip = _middle_minimum(np.where(depth >= depth[deepest] - error, height, np.inf))
        found = float(grid[dip]), float(1 - (1 - depth[deepest] / before[deepest]) ** 2)


def _root_density(values: Floats, bandwidth: float, stop: float) -> tuple[Floats, Floats]:
    """Estimate the density in the unit in which it varies like a Poisson count, and take the square root."""
    step = bandwidth / _STEPS_PER_BANDWIDTH
    edges = np.arange(values.min() - 4 * bandwidth, stop + 4 * bandwidth, step)
    counts = np.bincount(((values - edges[0]) / step).astype(np.intp), minlength=len(edges))
    density = gaussian_filter1d(counts * (2 * np.sqrt(np.pi) * _STEPS_PER_BANDWIDTH), _STEPS_PER_BANDWIDTH)
    return edges + step / 2, np.sqrt(density)


def _least_depth(height: Floats) -> Floats:
    return np.maximum(_SIGNIFICANT, height * (1 - np.sqrt(_SHALLOWEST)))


def _middle_minimum(values: Floats) -> int:
    """Find the minimum, and of an empty gap its middle."""
    lowest = np.flatnonzero(values == values.min())
    return int(lowest[len(lowest) // 2])
