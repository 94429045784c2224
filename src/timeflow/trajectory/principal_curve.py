"""A smooth curve through the markers along time, with Gaussian noise around it.

A cell at time t is x ~ N(μ(t), Σ). The mean μ is a local linear regression, which goes on straight past
both ends, so cells there are not folded back. A path's length counts noise in any direction as time; a
position on the curve counts only the part that points along it (Hastie and Stuetzle 1989).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from timeflow.numerics.arrays import Floats
from timeflow.numerics.groups import group_sums

_BINS, _NODES = 50, 200
_MARGIN = 0.15  # How far past its ends the curve goes on, as a share of its span.
_BANDWIDTH = 0.06  # Of the span.
_SHRINKAGE = 0.15  # Of the covariance, towards a sphere.
_SAMPLE = 5_000
_NEWTON_STEPS = 3
_CHUNK = 10_000


@dataclass(frozen=True)
class PrincipalCurve:
    """The `mean` and its `slope` at evenly spaced `times`, and the `precision` of the noise, Σ⁻¹."""

    times: Floats
    mean: Floats
    slope: Floats
    precision: Floats

    @classmethod
    def fit(cls, values: Floats, time: Floats, weights: Floats) -> Self:
        """Fit the curve to weighted cells."""
        first, last = np.quantile(time, [0.002, 0.995])
        span = max(last - first, 1e-6)
        times = np.linspace(first - _MARGIN * span, last + _MARGIN * span, _NODES)
        bins = ((time - first) / span * _BINS).clip(0, _BINS - 1).astype(np.intp)
        size = np.bincount(bins, weights, _BINS)
        # In chunks, since the product makes a copy in double precision.
        chunks = (slice(start, start + _CHUNK) for start in range(0, len(bins), _CHUNK))
        sums = np.sum([group_sums(values[rows], bins[rows], _BINS, weights[rows]) for rows in chunks], axis=0)
        time_sums = np.bincount(bins, weights * time, _BINS)
        bin_times, bin_means = (x[size > 0].T / size[size > 0] for x in (time_sums, sums))

        offsets = (bin_times - times.clip(first, last)[:, None]) / (_BANDWIDTH * span)
        # Bins weigh alike, so that crowded stages do not steer. Long tails carry the curve across gaps.
        kernel = np.exp(-(offsets**2) / 2) + 1e-4 / (1 + offsets**4)
        kernel /= kernel.sum(axis=1, keepdims=True)
        middle = kernel @ bin_times
        centred = bin_times - middle[:, None]
        trend = (
            (kernel * centred)
            @ bin_means.T
            / ((kernel * centred**2).sum(axis=1, keepdims=True) + 1e-9 * span**2)
        )
        mean = kernel @ bin_means.T + trend * (times - middle)[:, None]

        some = np.argsort(time)[:: -(-len(time) // _SAMPLE)]
        residuals = values[some] - mean[_nearest(times, time[some])]
        covariance = (residuals.T * weights[some]) @ residuals / weights[some].sum()
        sphere = max(np.trace(covariance) / len(covariance), 1e-30) * np.eye(len(covariance))
        precision = np.linalg.inv((1 - _SHRINKAGE) * covariance + _SHRINKAGE * sphere)
        return cls(times, mean, np.gradient(mean, times, axis=0), precision)

    @property
    def span(self) -> float:
        """Give the range of the times that the curve was fitted to."""
        return float(np.ptp(self.times)) / (1 + 2 * _MARGIN)

    def place(self, values: Floats, prior: Floats, prior_sd: float) -> tuple[Floats, Floats]:
        """Give the mode and variance of each cell's time, from a Gaussian prior, by Gauss-Newton steps."""
        direction = self.slope @ self.precision
        information = np.einsum("ij,ij->i", direction, self.slope)
        # Near node g, the likelihood alone puts a cell at (x·direction[g] + intercept[g]) / information[g].
        intercept = information * self.times - np.einsum("ij,ij->i", direction, self.mean)
        variances = 1 / (information + prior_sd**-2)
        time, variance = np.array(prior, float), np.empty(len(prior))
        for start in range(0, len(time), _CHUNK):
            rows = slice(start, start + _CHUNK)
            for step in range(_NEWTON_STEPS):
                node = _nearest(self.times, time[rows])
                score = np.einsum("ij,ij->i", values[rows], direction.take(node, 0)) + intercept[node]
                variance[rows] = variances[node]
                target = (score + prior[rows] / prior_sd**2) * variance[rows]
                # Later steps are halved, since a cell beside a bend would jump to and fro.
                time[rows] += (target - time[rows]) / (2 if step else 1)
        return time, variance


def _nearest(times: Floats, time: Floats) -> np.ndarray:
    return np.rint((time - times[0]) / (times[1] - times[0])).clip(0, len(times) - 1).astype(np.intp)
