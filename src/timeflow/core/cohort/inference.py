"""Test curves for a difference between two groups of samples.

A contrast is a unit vector over the samples. The null distribution comes from other such vectors:
relabellings of the samples where there are enough of those, and else random directions, which is exact for
normal values (a rotation test). A curve's statistic is its largest |t|. Adjusted p-values come from the
largest over curves, stepping down, so they allow for the correlation between times, markers and lineages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product
from math import comb
from typing import Self

import numpy as np
from scipy import stats

from timeflow.core.arrays import Floats, Mask
from timeflow.core.cohort.profiles import Profiles

MIN_SAMPLES = 3
N_DRAWS = 2_000
_FEWEST_RELABELLINGS = 400
_PRIOR_FREEDOM = 10  # The weight of a whole curve's variance in the variance at each time.
_BLOCK_VALUES = 500_000


@dataclass(frozen=True)
class Design:
    """Which samples are cases. If `paired`, the i-th case belongs to the i-th control."""

    is_case: Mask
    paired: bool
    method: str
    contrasts: Floats  # The true one, and then those of the null distribution: draws × samples.

    @classmethod
    def of(cls, is_case: Mask, paired: bool, rng: np.random.Generator) -> Self:
        """Choose the test, and draw its contrasts."""
        n_samples, n_cases = len(is_case), int(is_case.sum())
        n_relabellings = 2**n_cases if paired else comb(n_samples, n_cases)
        draws: Floats
        if max(n_cases, n_samples - n_cases) < MIN_SAMPLES:
            method, draws = "none", np.empty((0, n_samples))
        elif n_relabellings < _FEWEST_RELABELLINGS or min(n_cases, n_samples - n_cases) == 1:
            method, draws = "rotation", rng.standard_normal((N_DRAWS, n_samples))
        else:
            method, draws = "permutation", _relabellings(is_case, paired, n_relabellings <= N_DRAWS, rng)
        contrasts = _centred(np.vstack([is_case, draws]), is_case, paired, axis=1)
        return cls(is_case, paired, method, contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True))

    @property
    def least_p(self) -> float:
        """The smallest p-value that can come out: the share of the true contrast and its mirror image."""
        return float(np.mean(np.abs(self.contrasts @ self.contrasts[0]) > 1 - 1e-9))

    @property
    def freedom(self) -> int:
        """The residual degrees of freedom."""
        return len(self.is_case) // 2 - 1 if self.paired else len(self.is_case) - 2


@dataclass(frozen=True)
class Difference:
    """Cases minus controls, curves × times. All is NaN at times without enough cells."""

    effect: Floats
    margin: Floats  # of the 95% band
    statistic: Floats
    null: Floats  # curves × draws: the largest |t|


def difference(profiles: Profiles, design: Design) -> Difference:
    """Estimate the effect, its band and its t statistic, and draw each curve's null distribution."""
    is_case, freedom = design.is_case, design.freedom
    values = _centred(profiles.values, is_case, design.paired, axis=0)
    effect = np.where(
        profiles.supported, values[is_case].mean(axis=0) - values[~is_case].mean(axis=0), np.nan
    )
    margin, statistic = np.full((2, *effect.shape), np.nan)
    null = np.zeros((len(effect), len(design.contrasts) - 1))
    if design.method == "none":
        return Difference(effect, margin, statistic, null)

    tested = np.flatnonzero(profiles.supported.any(axis=1))
    width = max(1, _BLOCK_VALUES // (len(design.contrasts) * effect.shape[1]))
    to_effect = stats.t.ppf(0.975, freedom) * np.sqrt(1 / is_case.sum() + 1 / (~is_case).sum())
    for start in range(0, len(tested), width):
        block = tested[start : start + width]
        supported = profiles.supported[block]
        t, variance = _statistics(values[:, block], profiles.noise[:, block], supported, design)
        statistic[block] = np.where(supported, t[0], np.nan)
        margin[block] = np.where(supported, to_effect * np.sqrt(variance), np.nan)
        null[block] = np.abs(t[1:]).max(axis=2).T
    return Difference(effect, margin, statistic, null)


def p_values(family: Sequence[Difference]) -> list[tuple[Floats, Floats]]:
    """Give each member's p-values by curve, and its p-values by time, adjusted for the whole family."""
    sizes = [np.abs(curve) for member in family for curve in member.statistic]
    null = np.concatenate([member.null for member in family])
    peaks = np.array([np.fmax.reduce(size) for size in sizes])
    plain, adjusted = np.full(len(sizes), np.nan), [np.full(len(size), np.nan) for size in sizes]
    order = np.argsort(-peaks, kind="stable")[: np.isfinite(peaks).sum()]
    least = 0.0
    for curve, among_weaker in zip(order, np.maximum.accumulate(null[order[::-1]])[::-1], strict=True):
        plain[curve] = _tail(null[curve], peaks[curve])
        adjusted[curve] = np.maximum(_tail(among_weaker, sizes[curve]), least)
        least = np.nanmin(adjusted[curve])
    ends = np.cumsum([len(member.effect) for member in family])
    return [
        (plain[end - len(m.effect) : end], np.reshape(adjusted[end - len(m.effect) : end], m.effect.shape))
        for m, end in zip(family, ends, strict=True)
    ]


def _statistics(values: Floats, noise: Floats, supported: Mask, design: Design) -> tuple[Floats, Floats]:
    """Give the moderated t of each contrast, and the true contrast's plain variance."""
    # Single precision is twice as fast, and in these units it neither overflows nor underflows.
    unit = noise.mean(axis=(0, 2))[:, None]
    values, noise = (values / np.sqrt(unit)).astype(np.float32), (noise / unit).astype(np.float32)
    contrasts, usual_noise = design.contrasts.astype(np.float32), noise.mean(axis=0)
    effects = np.tensordot(contrasts, values, 1)
    residual = np.maximum((values**2).sum(axis=0) - effects**2, 0) / design.freedom
    # A small sample that stands alone on its side is noisier than the residuals of the others show.
    extra = np.maximum(np.tensordot(contrasts**2, noise, 1) - usual_noise, 0)
    weights = supported / usual_noise
    weights /= weights.sum(axis=1, keepdims=True)
    between = np.maximum(np.einsum("dct,ct->dc", residual - usual_noise, weights), 0)[..., None]
    own = design.freedom / (design.freedom + _PRIOR_FREEDOM)
    variance = own * residual + (1 - own) * (usual_noise + between) + extra
    return effects * supported / np.sqrt(variance), (residual[0] + extra[0]) * unit


def _tail(null: Floats, sizes: Floats) -> Floats:
    """Give the share of draws, the true contrast among them, that reach each size."""
    # The margin keeps rounding from breaking the tie with the mirror image of the true labels.
    reached = len(null) - np.searchsorted(np.sort(null), sizes * (1 - 1e-4))
    return np.where(np.isnan(sizes), np.nan, (1 + reached) / (1 + len(null)))


def _centred(values: Floats, is_case: Mask, paired: bool, axis: int) -> Floats:
    """Take out the mean of all samples, or of each pair."""
    if not paired:
        return values - values.mean(axis=axis, keepdims=True)
    partners = np.empty(len(is_case), np.intp)
    partners[is_case], partners[~is_case] = np.flatnonzero(~is_case), np.flatnonzero(is_case)
    return (values - values.take(partners, axis=axis)) / 2


def _relabellings(is_case: Mask, paired: bool, every: bool, rng: np.random.Generator) -> Floats:
    """List `every` other way to label the samples, or else draw some."""
    n_samples, n_cases = len(is_case), int(is_case.sum())
    if paired:
        kept = (
            np.array(list(product([True, False], repeat=n_cases)))
            if every
            else rng.random((N_DRAWS, n_cases)) < 0.5
        )
        labels = np.empty((len(kept), n_samples), bool)
        labels[:, is_case], labels[:, ~is_case] = kept, ~kept
    elif every:
        chosen = np.array(list(combinations(range(n_samples), n_cases)))
        labels = (chosen[:, :, None] == np.arange(n_samples)).any(axis=1)
    else:
        labels = rng.permuted(np.tile(is_case, (N_DRAWS, 1)), axis=1)
    return (labels[(labels != is_case).any(axis=1)] if every else labels).astype(np.float64)
