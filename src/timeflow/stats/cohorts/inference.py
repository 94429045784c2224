"""Test curves for an effect of a condition, with a null by rotation (Langsrud 2005).

The model is that of a random-effects meta-analysis: sample i has the variance ρᵢ τ² + vᵢ. The noise vᵢ is
known from its cells. τ² belongs to a curve. ρ is 1 for controls, and one number for the cases that all
curves share, since three samples cannot tell their spread from one curve alone.

Once each sample is divided by its standard deviation, no direction among the samples is special unless the
groups differ. So a random direction stands for a relabelling, also where there are too few of those, or
where covariates or unequal sizes forbid them. All curves share the directions, which keeps their correlation.

At each time, samples are weighed by their inverse variance, and the effect is divided by its standard
error. A curve's statistic is its largest |t|. Adjusted p-values come from the largest over curves, stepping
down (Westfall and Young 1993), so they allow for the correlation between times, markers and lineages.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaincc, ndtr, stdtrit

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.stats.cohorts import profiles
from timeflow.stats.cohorts.least_squares import DesignMatrix, Layout, LinearFit, fit
from timeflow.stats.cohorts.profiles import Profiles
from timeflow.trajectory.summary import Summary

_SCORING_ROUNDS = 3
_PRIOR_FREEDOM = 10  # The weight of a whole curve's variance in the variance at each time.
_TIME_STEP = 4  # Windows that far apart are three widths apart, and those between add little.
_DECISIVE_T = 5.0  # About where findings begin, once hundreds of times and curves are allowed for.
_TINY = 1e-300
_RATIO_INFLATION = 2  # Set by simulation, for 3 cases that vary twice as much as 9 controls.
_BLOCK_VALUES = 50_000  # So many stay in the processor's cache.
# Each measure's profiles, and its part of alpha. Apart, the many markers cannot drown the cells' numbers.
# The shares are a handful of tests, so even their small part is the most for each test.
_MEASURES = {
    "abundance": (profiles.abundance, 4),
    "share": (profiles.shares, 1),
    "marker": (profiles.expression, 3),
}
_FEWEST_DRAWS, _MOST_DRAWS = 2_000, 50_000
_DRAWS_IN_TAIL = 10  # So many draws of the null distribution lie beyond the level, if there can be enough.


@dataclass(frozen=True)
class Difference:
    """Curves × times. All is NaN at times without enough cells, and the tests also with too few samples."""

    control: Floats  # the weighted mean of the controls, or the level at the lowest dose
    control_sd: Floats
    case_sd: Floats
    effect: Floats  # the slope on the tested column, such as cases minus controls
    margin: Floats  # of the 95% band
    statistic: Floats
    p_value: Floats  # of the whole curve
    p_adjusted: Floats  # for all curves and times
    least_effect: Floats  # that would be a finding among these curves, at 5%


@dataclass(frozen=True)
class Measured:
    """The samples' curves of one measure, their difference, and the least adjusted p-value possible."""

    profiles: Profiles
    difference: Difference
    widths: Floats  # over which each curve of the difference is smoothed
    least_p: float


def curves_of(summary: Summary, layout: Layout) -> dict[str, Profiles]:
    """Give the samples' curves of each measure."""
    return {
        name: measure(summary, layout.design.arms[layout.units])
        for name, (measure, _) in _MEASURES.items()
        if summary.markers or name != "marker"
    }


def compare_measures(
    summary: Summary, layout: Layout, alpha: float, n_joint: int, rng: np.random.Generator, fdr: bool = False
) -> dict[str, Measured]:
    """Test one of `n_joint` contrasts. The adjusted p-values allow for all of them, and for all measures."""
    measures, results = curves_of(summary, layout), {}
    for name, curves in measures.items():
        factor = n_joint * sum(_MEASURES[own][1] for own in measures) / _MEASURES[name][1]
        n_draws = int(np.clip(_DRAWS_IN_TAIL * factor / alpha, _FEWEST_DRAWS, _MOST_DRAWS))
        means = curves.averaged(layout.units, layout.weights)
        found = difference(means, layout.design, n_draws, rng, fdr and name == "marker")
        found = replace(found, p_adjusted=np.minimum(factor * found.p_adjusted, 1))
        # Each curve is told at the narrowest width that has a finding, which places it best.
        n_curves = len(summary.lineages if name == "abundance" else found.effect)
        width = (found.p_adjusted <= alpha).any(axis=1).reshape(-1, n_curves).argmax(axis=0)
        found = Difference(*(own[width * n_curves + np.arange(n_curves)] for own in vars(found).values()))
        least_p = factor / (n_draws + 1)
        results[name] = Measured(curves.part(slice(n_curves)), found, profiles.WIDTHS[width], least_p)
    return results


def least_effects(summary: Summary, layout: Layout) -> Floats:
    """Give the effect that would be a finding, at every point of every curve, or NaN."""
    rng, measures = np.random.default_rng(0), curves_of(summary, layout).values()
    means = (curves.averaged(layout.units, layout.weights) for curves in measures)
    found = (difference(curves, layout.design, _FEWEST_DRAWS // 10, rng) for curves in means)
    return np.concatenate([own.least_effect.ravel() for own in found])


def shared_within(summary: Summary, layout: Layout, groupings: list[Ints]) -> list[tuple[float, float]]:
    """Give the share of the differences between units that each grouping explains, and its p-value.

    Under rotation that share has a known mean and variance, to which a beta distribution is matched.
    """
    design, parts = layout.design, []
    for curves in curves_of(summary, layout).values():
        curves = curves.averaged(layout.units, layout.weights)
        components = variance_components(curves, design)
        weights = components.weights(curves.noise)
        # Points count as far as samples differ there beyond the noise of their cells.
        scale = np.sqrt(weights * components.between[:, None] * weights.mean(axis=0))
        parts += [(scale * fit(design, curves.values, weights).residuals)[:, curves.supported]]

    def fitted(*factors: Ints) -> DesignMatrix:
        return DesignMatrix.of(
            design.tested, [design.blocks, *factors], [*design.covariates.T, design.tested]
        )

    residuals, freedom = fitted().unexplained(np.hstack(parts)), design.freedom
    if not (total := (residuals**2).sum()):
        return [(0.0, 1.0)] * len(groupings)
    gram = residuals @ residuals.T if len(residuals) < residuals.shape[1] else residuals.T @ residuals
    unevenness = max(freedom * (gram**2).sum() / total**2 - 1, 1e-9)
    size, results = (freedom - 1) * (freedom + 2) / (2 * unevenness) - 1, []
    for wider in map(fitted, groupings):
        share = 1 - (wider.unexplained(residuals) ** 2).sum() / total
        chance = 1 - (wider.freedom + 1) / freedom
        p = betaincc(size * chance, size * (1 - chance), max(share, 0)) if 0 < chance < 1 else 1.0
        results.append((share, p))
    return results


@dataclass(frozen=True)
class VarianceComponents:
    """τ² for each curve, and ρ for each sample."""

    between: Floats
    ratio: Floats

    def weights(self, noise: Floats) -> Floats:
        """Give the inverse variances of samples × curves × times."""
        return 1 / (self.ratio[:, None, None] * self.between[:, None] + noise)

    def part(self, curves: slice) -> "VarianceComponents":
        """Keep some curves."""
        return VarianceComponents(self.between[curves], self.ratio)


def variance_components(profiles: Profiles, design: DesignMatrix) -> VarianceComponents:
    """Solve the equations of restricted maximum likelihood by scoring, for τ² and ρ in turn."""
    values, noise = (np.ascontiguousarray(a[..., ::_TIME_STEP]) for a in (profiles.values, profiles.noise))
    # Starting from above gives small samples their say at once.
    between = replace(profiles, values=values, noise=noise).spread
    ratio: Floats = np.ones(len(values))
    for step in range(2 * _SCORING_ROUNDS + 1):
        if step % 2 and design.is_case.sum() in (1, len(values) - 1):
            continue  # A single sample has no spread of its own.
        weights = VarianceComponents(between, ratio).weights(noise)
        found = fit(design, values, weights)
        excess, information = (
            np.einsum("sct,sct,sct->sc", weights, weights, terms)
            for terms in (found.residuals**2 - found.freedom * noise, found.freedom)
        )
        if step % 2:
            ratio = _ratio(excess @ between, information @ between**2, ratio, values.shape[2], design)
        else:
            between = _solved(ratio @ excess, ratio**2 @ information)
    return VarianceComponents(between, ratio)


def _solved(excess: Floats, information: Floats) -> Floats:
    return np.maximum(excess, 0) / np.maximum(information, _TINY)


def _ratio(excess: Floats, information: Floats, ratio: Floats, prior: int, design: DesignMatrix) -> Floats:
    """Update ρ. One degree of freedom on each side says that they are alike, for when nothing else does."""
    sides = np.stack([design.is_case, ~design.is_case])
    sizes = sides.sum(axis=1)
    now = sides @ ratio / sizes
    scores = np.maximum(sides @ excess * now**2, 0) + prior * np.sqrt(now.prod())
    cases, controls = scores / (sides @ information * now**2 + prior)
    # The smaller side decides the error of the effect, and is never trusted to vary less.
    doubted = (cases - controls) * (sizes[1] - sizes[0]) < 0
    return np.where(design.is_case & ~doubted, cases / controls, 1.0)


def _local_share(design: DesignMatrix) -> float:
    """Give the weight of each time's own residuals in its variance. The rest is the whole curve's."""
    return design.freedom / (design.freedom + _PRIOR_FREEDOM)


def _effect_variance(
    profiles: Profiles, found: LinearFit, components: VarianceComponents, design: DesignMatrix
) -> Floats:
    """Give the variance of the effect, curves × times.

    With samples of equal size and spread, this is the moderated variance of Student's test, and all its
    allowances for unequal ones vanish.
    """
    ratio, weights = components.ratio[:, None, None], components.weights(profiles.noise)
    influence, excess = found.influence**2, found.residuals**2 - found.freedom * profiles.noise
    reliance, information = influence * ratio, (ratio * weights) ** 2 * found.freedom
    known, own = information.sum(axis=0) + _TINY, _local_share(design)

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
    inflation = 1 + _RATIO_INFLATION * mismatch**2 * (1 / freedoms).sum() if freedoms.all() else 1
    variance = (influence * profiles.own_noise).sum(axis=0) + slope * between * inflation
    share = ratio / (ratio * between + profiles.noise)
    return variance * _small_sample_factor(share, found.freedom, slope / variance, design.freedom)


def _small_sample_factor(slopes: Floats, freedom: Floats, effect_slope: Floats, total_freedom: int) -> Floats:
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


class Rotations:
    """Random contrasts, at right angles to the blocks and covariates for samples of these usual `weights`."""

    def __init__(self, design: DesignMatrix, weights: Floats, n_draws: int, rng: np.random.Generator) -> None:
        self._design, self._weights = design, weights[:, None]
        covariates = np.sqrt(self._weights) * design.centred(design.covariates, self._weights)
        self._covariates = np.linalg.qr(covariates)[0]
        contrasts = self._free(rng.standard_normal((len(weights), n_draws)))
        self._contrasts = (contrasts / np.linalg.norm(contrasts, axis=0)).astype(np.float32)

    def largest(self, profiles: Profiles, found: LinearFit, components: VarianceComponents) -> Floats:
        """Give curves × draws. The variance is moderated along each curve as it is for the true contrast."""
        weights, freedom = components.weights(profiles.noise), self._design.freedom
        whitened = np.sqrt(weights) * found.adjusted
        squares = (whitened**2).sum(axis=0)
        # The weights differ from point to point, and with them the space that is free to rotate.
        free = self._free(whitened.reshape(len(weights), -1)).reshape(weights.shape)
        free *= np.sqrt(squares / freedom / np.maximum((free**2).sum(axis=0), _TINY))
        # In these units the variance is noise + slope · τ², and `excess` estimates the second term.
        noise = (found.freedom * weights * profiles.noise).sum(axis=0) / freedom
        slope = (found.freedom * weights * components.ratio[:, None, None]).sum(axis=0)
        slope /= np.maximum(np.linalg.norm(slope, axis=1, keepdims=True), _TINY)
        excess = squares / freedom - noise
        # Untested times count towards τ² too, with the share that a contrast leaves of them on average.
        pooled = (slope * (excess - ~profiles.supported * squares / freedom / (freedom + 1))).sum(axis=1)

        own = _local_share(self._design)
        terms = np.stack([noise + own * excess, (1 - own) * slope, slope, noise], axis=2).astype(np.float32)
        samples = free.transpose(1, 2, 0).astype(np.float32)
        largest = np.zeros((len(squares), self._contrasts.shape[1]), np.float32)
        for curve in np.flatnonzero(profiles.supported.any(axis=1)):
            times = profiles.supported[curve]
            largest[curve] = self._of_curve(samples[curve, times], terms[curve, times], pooled[curve], own)
        return np.sqrt(freedom * largest)

    def _of_curve(self, samples: Floats, terms: Floats, pooled: float, own: float) -> Floats:
        """Give the largest t² over the degrees of freedom. This is most of a comparison's time."""
        effects = samples @ self._contrasts
        effects *= effects
        between = np.ones((2, effects.shape[1]), np.float32)
        between[1] = np.maximum(np.float32(pooled) - terms[:, 2] @ effects, 0)
        variance = terms[:, :2] @ between
        variance -= np.float32(own) * effects
        effects /= np.maximum(variance, terms[:, 3:] + np.float32(1e-20), out=variance)
        return effects.max(axis=0)

    def _free(self, vectors: Floats) -> Floats:
        """Take the blocks and covariates out of whitened samples × anything."""
        root = np.sqrt(self._weights)
        vectors = root * self._design.centred(vectors / root, self._weights)
        return vectors - self._covariates @ (self._covariates.T @ vectors)


def difference(
    profiles: Profiles, design: DesignMatrix, n_draws: int, rng: np.random.Generator, fdr: bool = False
) -> Difference:
    """Estimate the effect and its band, and test it against `n_draws` rotations."""
    n_samples, n_curves, n_times = profiles.values.shape
    components = variance_components(profiles, design)
    usual = components.weights(profiles.noise[..., ::10])
    rotations = Rotations(design, (usual / usual.sum(axis=0)).mean(axis=(1, 2)), n_draws, rng)
    estimates, null = np.full((5, n_curves, n_times), np.nan), np.zeros((n_curves, n_draws), np.float32)
    control, control_sd, case_sd, effect, error = estimates
    width = max(1, _BLOCK_VALUES // (n_samples * n_times))
    for block in (slice(start, start + width) for start in range(0, n_curves, width)):
        part, own = profiles.part(block), components.part(block)
        weights = own.weights(part.noise)
        found = fit(design, part.values, weights)
        effect[block] = found.effect
        unaffected = part.values - np.multiply.outer(design.tested, found.effect)
        control[block], control_sd[block] = _moments(unaffected, weights, design.arms == design.arms.min())
        _, case_sd[block] = _moments(unaffected, weights, design.arms == design.arms.max())
        if design.testable:
            error[block] = np.sqrt(_effect_variance(part, found, own, design))
            null[block] = rotations.largest(part, found, own)
    estimates[:, ~profiles.supported] = np.nan
    margin, statistic = stdtrit(max(design.freedom, 1), 0.975) * error, effect / error
    plain, adjusted = step_down(statistic, null)
    if fdr:
        adjusted = np.minimum(adjusted, discovery_rates(statistic, null))
    least = np.maximum(error * np.quantile(null.max(axis=0, initial=0), 0.95), margin)
    return Difference(control, control_sd, case_sd, effect, margin, statistic, plain, adjusted, least)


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


def discovery_rates(statistic: Floats, null: Floats) -> Floats:
    """Give each time the least false discovery rate, among curves, at which it is a finding.

    This is the rule of Benjamini and Hochberg. All curves pool their draws, since those of one curve are too
    few for the small p-values that thousands of genes call for.
    """
    sizes = np.abs(statistic)
    peaks = np.fmax.reduce(sizes, axis=1)
    if not (tested := np.isfinite(peaks)).any():
        return sizes
    draws, peaks = np.sort(null[tested], axis=None), np.sort(peaks[tested])

    def rate(limits: Floats) -> Floats:
        beyond = 1 - np.searchsorted(draws, limits.astype(draws.dtype)) / (1 + len(draws))
        found = len(peaks) - np.searchsorted(peaks, limits)
        return np.maximum(beyond, 2 * ndtr(-limits)) * len(peaks) / np.maximum(found, 1)

    at_lower_limits = np.r_[1, np.minimum.accumulate(rate(peaks))]
    return np.minimum(rate(sizes), at_lower_limits[np.searchsorted(peaks, sizes, "right")])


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
