"""Draw the null distribution of a curve's largest |t| by rotating the samples (Langsrud 2005).

Once each sample is divided by its standard deviation, no direction among the samples is special unless the
groups differ. So a random direction stands for a relabelling, also where there are too few of those, or
where covariates or unequal sizes forbid them. All curves share the directions, which keeps their correlation.
"""

import numpy as np

from timeflow.core.arrays import Floats
from timeflow.core.cohort.profiles import Profiles
from timeflow.core.cohort.regression import Design, Fit
from timeflow.core.cohort.variance import Spread, local_share

_TINY = 1e-300


class Rotations:
    """Random contrasts, at right angles to the blocks and covariates for samples of these usual `weights`."""

    def __init__(self, design: Design, weights: Floats, n_draws: int, rng: np.random.Generator) -> None:
        self._design, self._weights = design, weights[:, None]
        covariates = np.sqrt(self._weights) * design.centred(design.covariates, self._weights)
        self._covariates = np.linalg.qr(covariates)[0]
        contrasts = self._free(rng.standard_normal((len(weights), n_draws)))
        self._contrasts = (contrasts / np.linalg.norm(contrasts, axis=0)).astype(np.float32)

    def largest(self, profiles: Profiles, found: Fit, spread: Spread) -> Floats:
        """Give curves × draws. The variance is moderated along each curve as it is for the true contrast."""
        weights, freedom = spread.weights(profiles.noise), self._design.freedom
        whitened = np.sqrt(weights) * found.adjusted
        squares = (whitened**2).sum(axis=0)
        # The weights differ from point to point, and with them the space that is free to rotate.
        free = self._free(whitened.reshape(len(weights), -1)).reshape(weights.shape)
        free *= np.sqrt(squares / freedom / np.maximum((free**2).sum(axis=0), _TINY))
        # In these units the variance is noise + slope · τ², and `excess` estimates the second term.
        noise = (found.freedom * weights * profiles.noise).sum(axis=0) / freedom
        slope = (found.freedom * weights * spread.ratio[:, None, None]).sum(axis=0)
        slope /= np.maximum(np.linalg.norm(slope, axis=1, keepdims=True), _TINY)
        excess = squares / freedom - noise
        # Untested times count towards τ² too, with the share that a contrast leaves of them on average.
        pooled = (slope * (excess - ~profiles.supported * squares / freedom / (freedom + 1))).sum(axis=1)

        own = local_share(self._design)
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
