"""Test curves for a difference between two groups of samples.

At each time, samples are weighed by their inverse variance, and the effect is divided by its standard
error. A curve's statistic is its largest |t|. Adjusted p-values come from the largest over curves, stepping
down (Westfall and Young 1993), so they allow for the correlation between times, markers and lineages.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, stdtrit

from timeflow.core.arrays import Floats, Mask
from timeflow.core.cohort.profiles import Profiles
from timeflow.core.cohort.regression import Design, fit
from timeflow.core.cohort.rotation import Rotations
from timeflow.core.cohort.variance import effect_variance, estimate_spread

_BLOCK_VALUES = 50_000  # So many stay in the processor's cache.


@dataclass(frozen=True)
class Difference:
    """Curves × times. All is NaN at times without enough cells, and the tests also with too few samples."""

    control: Floats  # the controls' weighted mean
    control_sd: Floats
    case_sd: Floats
    effect: Floats  # cases minus controls
    margin: Floats  # of the 95% band
    statistic: Floats
    p_value: Floats  # of the whole curve
    p_adjusted: Floats  # for all curves and times


def difference(profiles: Profiles, design: Design, n_draws: int, rng: np.random.Generator) -> Difference:
    """Estimate the effect and its band, and test it against `n_draws` rotations."""
    n_samples, n_curves, n_times = profiles.values.shape
    spread = estimate_spread(profiles, design)
    usual = spread.weights(profiles.noise[..., ::10])
    rotations = Rotations(design, (usual / usual.sum(axis=0)).mean(axis=(1, 2)), n_draws, rng)
    estimates, null = np.full((5, n_curves, n_times), np.nan), np.zeros((n_curves, n_draws), np.float32)
    control, control_sd, case_sd, effect, error = estimates
    width = max(1, _BLOCK_VALUES // (n_samples * n_times))
    for block in (slice(start, start + width) for start in range(0, n_curves, width)):
        part, own = profiles.part(block), spread.part(block)
        weights = own.weights(part.noise)
        found = fit(design, part.values, weights)
        effect[block] = found.effect
        control[block], control_sd[block] = _moments(part.values, weights, ~design.is_case)
        _, case_sd[block] = _moments(part.values, weights, design.is_case)
        if design.testable:
            error[block] = np.sqrt(effect_variance(part, found, own, design))
            null[block] = rotations.largest(part, found, own)
    estimates[:, ~profiles.supported] = np.nan
    margin, statistic = stdtrit(max(design.freedom, 1), 0.975) * error, effect / error
    return Difference(control, control_sd, case_sd, effect, margin, statistic, *step_down(statistic, null))


def step_down(statistic: Floats, null: Floats) -> tuple[Floats, Floats]:
    """Give each curve's own p-value, and each time's adjusted one, from curves × draws of the largest |t|."""
    sizes, n_draws = np.abs(statistic).astype(null.dtype), null.shape[1]
    peaks = np.fmax.reduce(sizes, axis=1)
    plain = (1 + (null >= peaks[:, None]).sum(axis=1, keepdims=True)) / (1 + n_draws)
    order = np.argsort(-peaks, kind="stable")[: np.isfinite(peaks).sum()]
    adjusted, among_weaker = np.ones(sizes.shape), np.zeros(n_draws, null.dtype)
    for curve in order[::-1]:
        np.maximum(among_weaker, null[curve], out=among_weaker)
        adjusted[curve] = 1 - np.searchsorted(np.sort(among_weaker), sizes[curve]) / (1 + n_draws)
    # Rotations keep the size of the residuals, so where samples agree far better than their cells' noise
    # allows, any trace of bias would stand out. No effect is clearer than it would be with a known error.
    plain, adjusted = np.fmax(plain, 2 * ndtr(-peaks[:, None])), np.fmax(adjusted, 2 * ndtr(-sizes))
    # No curve is clearer than one with a larger statistic.
    adjusted[order] = np.maximum(adjusted[order], np.maximum.accumulate(adjusted[order].min(axis=1))[:, None])
    return np.where(np.isnan(sizes), np.nan, plain), np.where(np.isnan(sizes), np.nan, adjusted)


def _moments(values: Floats, weights: Floats, side: Mask) -> tuple[Floats, Floats]:
    """Give one side's weighted mean and standard deviation."""
    values, shares = values[side], weights[side] / weights[side].sum(axis=0)
    mean, freedom = (shares * values).sum(axis=0), 1 - (shares**2).sum(axis=0)
    return mean, np.sqrt(
        (shares * (values - mean) ** 2).sum(axis=0) / np.where(freedom > 0.01, freedom, np.nan)
    )


def like_staining(found: Difference, n_markers: int) -> Mask:
    """Tell where a marker's effect is what another gain and offset would give, in all lineages alike.

    The curves are lineages × markers. For each marker, a line is fitted to the effect against the controls'
    level. It explains a point if it gives half of the effect, or all of it within its band.
    """
    level, effect, margin = (
        np.ma.masked_invalid(array.reshape(-1, n_markers, array.shape[1]))
        for array in (found.control, found.effect, found.margin)
    )

    def mean(values: Floats, weights: Floats | None) -> Floats:
        return np.ma.average(values, axis=(0, 2), weights=weights, keepdims=True)

    # The mean margin is added so that a large lineage does not speak for all.
    weights = 1 / (margin**2 + mean(margin, None) ** 2)
    level = level - mean(level, weights)
    slope = (mean(level * effect, weights) / mean(level**2, weights)).filled(0)  # type: ignore[attr-defined]
    line = mean(effect, weights) + slope * level
    explained = (2 * line * effect >= effect**2) | (abs(effect - line) <= margin)
    return explained.filled(False).reshape(found.effect.shape)
