"""Estimate how much samples vary, beyond the noise of sampling their cells.

The model is that of a random-effects meta-analysis: sample i has the variance ρᵢ τ² + vᵢ. The noise vᵢ is
known from its cells. τ² belongs to a curve. ρ is 1 for controls, and one number for the cases that all
curves share, since three samples cannot tell their spread from one curve alone.
"""

from dataclasses import dataclass

import numpy as np

from timeflow.core.arrays import Floats
from timeflow.core.cohort.profiles import Profiles
from timeflow.core.cohort.regression import Design, Fit, fit

_SCORING_ROUNDS = 3
_PRIOR_FREEDOM = 10  # The weight of a whole curve's variance in the variance at each time.
_TIME_STEP = 4  # Windows that far apart are three widths apart, and those between add little.
_DECISIVE_T = 5.0  # About where findings begin, once hundreds of times and curves are allowed for.
_TINY = 1e-300
_RATIO_DOUBT = 2  # Set by simulation, for 3 cases that vary twice as much as 9 controls.


@dataclass(frozen=True)
class Spread:
    """τ² for each curve, and ρ for each sample."""

    between: Floats
    ratio: Floats

    def weights(self, noise: Floats) -> Floats:
        """Give the inverse variances of samples × curves × times."""
        return 1 / (self.ratio[:, None, None] * self.between[:, None] + noise)

    def part(self, curves: slice) -> "Spread":
        """Keep some curves."""
        return Spread(self.between[curves], self.ratio)


def estimate_spread(profiles: Profiles, design: Design) -> Spread:
    """Solve the equations of restricted maximum likelihood by scoring, for τ² and ρ in turn."""
    values, noise = (np.ascontiguousarray(a[..., ::_TIME_STEP]) for a in (profiles.values, profiles.noise))
    # Starting from above gives small samples their say at once.
    centre = np.average(values, axis=0, weights=1 / noise)
    between: Floats = np.average((values - centre) ** 2, axis=(0, 2), weights=1 / noise)
    ratio: Floats = np.ones(len(values))
    for step in range(2 * _SCORING_ROUNDS + 1):
        if step % 2 and design.is_case.sum() in (1, len(values) - 1):
            continue  # A single sample has no spread of its own.
        weights = Spread(between, ratio).weights(noise)
        found = fit(design, values, weights)
        excess, information = (
            np.einsum("sct,sct,sct->sc", weights, weights, terms)
            for terms in (found.residuals**2 - found.freedom * noise, found.freedom)
        )
        if step % 2:
            ratio = _ratio(excess @ between, information @ between**2, ratio, values.shape[2], design)
        else:
            between = _solved(ratio @ excess, ratio**2 @ information)
    return Spread(between, ratio)


def _solved(excess: Floats, information: Floats) -> Floats:
    return np.maximum(excess, 0) / np.maximum(information, _TINY)


def _ratio(excess: Floats, information: Floats, ratio: Floats, prior: int, design: Design) -> Floats:
    """Update ρ. One degree of freedom on each side says that they are alike, for when nothing else does."""
    sides = np.stack([design.is_case, ~design.is_case])
    sizes = sides.sum(axis=1)
    now = sides @ ratio / sizes
    scores = np.maximum(sides @ excess * now**2, 0) + prior * np.sqrt(now.prod())
    cases, controls = scores / (sides @ information * now**2 + prior)
    # The smaller side decides the error of the effect, and is never trusted to vary less.
    doubted = (cases - controls) * (sizes[1] - sizes[0]) < 0
    return np.where(design.is_case & ~doubted, cases / controls, 1.0)


def local_share(design: Design) -> float:
    """Give the weight of each time's own residuals in its variance. The rest is the whole curve's."""
    return design.freedom / (design.freedom + _PRIOR_FREEDOM)


def effect_variance(profiles: Profiles, found: Fit, spread: Spread, design: Design) -> Floats:
    """Give the variance of the effect, curves × times.

    With samples of equal size and spread, this is the moderated variance of Student's test, and all its
    allowances for unequal ones vanish.
    """
    ratio, weights = spread.ratio[:, None, None], spread.weights(profiles.noise)
    influence, excess = found.influence**2, found.residuals**2 - found.freedom * profiles.noise
    reliance, information = influence * ratio, (ratio * weights) ** 2 * found.freedom
    known, own = information.sum(axis=0) + _TINY, local_share(design)

    def moderated(emphasis: Floats) -> Floats:
        local = (emphasis * excess).sum(axis=0) / ((emphasis * ratio * found.freedom).sum(axis=0) + _TINY)
        whole = _solved((known * local).sum(axis=1), known.sum(axis=1))[:, None]
        return np.maximum(own * local + (1 - own) * whole, 0)

    # One curve may vary more than ρ says among the samples on which the effect rests, as in Welch's test.
    between = np.maximum(moderated(ratio * weights**2), moderated(influence / np.maximum(found.freedom, 0.1)))
    slope = reliance.sum(axis=0)
    # ρ is itself uncertain. That matters as far as the effect rests on one side, and τ² on the other.
    mismatch = reliance[design.is_case].sum(axis=0) / slope - information[design.is_case].sum(axis=0) / known
    freedoms = np.bincount(design.is_case) - 1
    doubt = 1 + _RATIO_DOUBT * mismatch**2 * (1 / freedoms).sum() if freedoms.all() else 1
    variance = (influence * profiles.own_noise).sum(axis=0) + slope * between * doubt
    share = ratio / (ratio * between + profiles.noise)
    return variance * _allowance(share, found.freedom, slope / variance, design.freedom)


def _allowance(slopes: Floats, freedom: Floats, effect_slope: Floats, total_freedom: int) -> Floats:
    """Widen the variance where few of the samples tell τ², such as the two large ones among many small.

    The slopes are those of the logarithms of the samples' variances, and of the effect's, against τ².
    A larger τ² explains an effect away, at a cost in likelihood. The largest effect that can be explained
    at a set cost is compared with that for equal samples, for which the rotations allow.
    """
    unit = np.sqrt(total_freedom / ((freedom * slopes**2).sum(axis=0) + _TINY))
    budget = (total_freedom + 1) * np.log1p(_DECISIVE_T**2 / total_freedom)
    slopes, freedom = (slopes * unit).astype(np.float32), freedom.astype(np.float32)
    actual, equal = np.full(unit.shape, budget), budget
    for step in _DECISIVE_T**2 / total_freedom * np.array([0.5, 1, 2, 4]):
        growth, effect_growth = 1 + np.float32(step) * slopes, 1 + step * unit * effect_slope
        cost = (freedom * (np.log(growth) + 1 / growth - 1)).sum(axis=0)
        actual = np.maximum(actual, effect_growth * (budget - cost - np.log(effect_growth)))
        cost = total_freedom * (np.log1p(step) + 1 / (1 + step) - 1)
        equal = max(equal, (1 + step) * (budget - cost - np.log1p(step)))
    return np.maximum(actual / equal, 1)
