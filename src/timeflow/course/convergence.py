"""Rank-normalised split R-hat and bulk effective sample size (Vehtari et al. 2021).

``R-hat = √(pooled variance / variance within chains)``, and ``ESS = draws / (1 + 2 Σ autocorrelation)``.
ArviZ takes one quantity at a time, and the sampler checks every cell while it runs.
"""

import numpy as np
from scipy import fft, stats
from scipy.special import ndtri

from timeflow.course.moments import CHUNK_VALUES
from timeflow.numerics.arrays import TINY, Floats

GOOD_RHAT = 1.05


def diagnose(draws: Floats) -> tuple[Floats, Floats]:
    """Give R-hat and the effective sample size of each quantity in `draws`, quantities × chains × draws."""
    n_blocks = 1 + draws.size // CHUNK_VALUES
    rhat, ess = zip(*map(_diagnose_block, np.array_split(draws, min(n_blocks, len(draws)))), strict=True)
    return np.concatenate(rhat), np.concatenate(ess)


def _diagnose_block(draws: Floats) -> tuple[Floats, Floats]:
    half = draws.shape[2] // 2
    halves = np.concatenate([draws[:, :, :half], draws[:, :, -half:]], axis=1)
    bulk = _normal_scores(halves)
    tails = _normal_scores(np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True)))
    return np.maximum(_rhat(bulk), _rhat(tails)), _effective_size(bulk)


def _normal_scores(draws: Floats) -> Floats:
    ranks = stats.rankdata(draws.reshape(len(draws), -1), axis=1)
    n_draws = ranks.shape[1]
    # Ranks are whole or halves, so a small table holds every score.
    scores = ndtri((np.arange(2, 2 * n_draws + 1) / 2 - 3 / 8) / (n_draws + 1 / 4))
    return scores[(2 * ranks).astype(np.intp) - 2].reshape(draws.shape)


def _variances(draws: Floats) -> tuple[Floats, Floats]:
    """Give the variance within chains, and that of all chains pooled."""
    n_draws = draws.shape[2]
    within = np.maximum(draws.var(axis=2, ddof=1).mean(axis=1), TINY)
    return within, within * (n_draws - 1) / n_draws + draws.mean(axis=2).var(axis=1, ddof=1)


def _rhat(draws: Floats) -> Floats:
    within, pooled = _variances(draws)
    return np.sqrt(pooled / within)


def _effective_size(draws: Floats) -> Floats:
    """Sum the autocorrelations in pairs for as long as the pairs are positive and fall (Geyer 1992)."""
    _, n_chains, n_draws = draws.shape
    length = fft.next_fast_len(2 * n_draws, real=True)
    spectrum = fft.rfft(draws - draws.mean(axis=2, keepdims=True), length)
    covariance = fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), length)[:, :n_draws] / n_draws
    within, pooled = _variances(draws)
    correlation = 1 - (within[:, None] - covariance) / pooled[:, None]
    correlation[:, 0] = 1
    pairs = correlation[:, : n_draws - 1 : 2] + correlation[:, 1::2]
    time = 2 * np.minimum.accumulate(np.maximum(pairs, 0), axis=1).sum(axis=1) - 1
    total = n_chains * n_draws
    return total / np.maximum(time, 1 / np.log10(total))
