"""The priors of the pseudotimes and of each gene's two variances."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr

from timeflow.core.arrays import Floats, Ints
from timeflow.core.gp.kernel import Kernel
from timeflow.core.gp.moments import CaptureMoments
from timeflow.core.ties import ties

WIDEST_TRUNCATION = 8.0  # A normal has less mass beyond this than double precision can hold.
_WEAKEST_SIGNAL = 0.1
_SMALLEST_SHARE = 1e-3
_NARROWEST_LOG_SD = 0.5


@dataclass(frozen=True)
class TimePrior:
    """A normal around the centre of each group of cells, cut off `truncate` standard deviations away."""

    centres: Floats
    sigma: Floats
    truncate: float

    @property
    def lower(self) -> Floats:
        """The earliest pseudotime that each group allows."""
        return self.centres - self.truncate * self.sigma

    @property
    def upper(self) -> Floats:
        """The latest pseudotime that each group allows."""
        return self.centres + self.truncate * self.sigma

    def masses(self, edges: Floats) -> Floats:
        """Give the probability of each bin, groups × bins."""
        inside = np.clip(edges, self.lower[:, None], self.upper[:, None])
        masses = np.diff(ndtr((inside - self.centres[:, None]) / self.sigma[:, None]))
        return masses / masses.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class VariancePrior:
    """Normal priors for log ψ, a gene's temporal variance, and log ω, its noise, in that order."""

    mean: Floats
    sd: Floats

    @classmethod
    def of(cls, log_variances: Floats) -> Self:
        """Set the priors by empirical Bayes, from :func:`rough_log_variances`."""
        sd = log_variances.std(axis=1, ddof=min(1, log_variances.shape[1] - 1))
        # Rough estimates that happen to agree, as those of a few genes can, are still rough.
        return cls(log_variances.mean(axis=1), np.maximum(sd, _NARROWEST_LOG_SD))


@dataclass(frozen=True)
class Priors:
    """All that is assumed before the pseudotimes are inferred.

    `rank` fixes the size of the basis, and `rounding` is each gene's :func:`rounding_noise`.
    """

    kernel: Kernel
    times: TimePrior
    variances: VariancePrior
    rank: int | None = None
    rounding: Floats | float = 0.0
    of_components: bool = False

    @classmethod
    def of(
        cls,
        values: Floats,
        groups: Ints,
        kernel: Kernel,
        times: TimePrior,
        rank: int | None,
        rounding: Floats,
    ) -> Self:
        """Set the priors of ψ and ω from the variance between and within the groups."""
        rough = rough_log_variances(CaptureMoments.of(values, groups), times.centres, kernel)
        return cls(kernel, times, VariancePrior.of(rough), rank, rounding)

    def basis(self, times: Floats, n_cells: int) -> Floats:
        """Give the eigenfunctions whose signal in `n_cells` is over a tenth of a typical gene's noise."""
        log_psi, log_omega = self.variances.mean
        # Unlike genes, a few components hold most of the signal.
        log_psi += self.of_components * self.variances.sd[0]
        return self.kernel.basis(times, _WEAKEST_SIGNAL / n_cells * np.exp(log_omega - log_psi), self.rank)


def rounding_noise(values: Floats) -> Floats:
    """Give the variance that repeated values hide in each gene, as if they had been rounded.

    Without it, a gene that is nearly always 0 looks free of noise, and its few other cells steer the fit.
    """
    noise = []
    for column in values.T:
        counts, gap = ties(column)
        step = gap.clip(max=np.ptp(column))
        noise.append(np.sum(counts * step**2, where=counts > 2) / (12 * len(column)))
    return np.array(noise)


def rough_log_variances(moments: CaptureMoments, centres: Floats, kernel: Kernel) -> Floats:
    """Estimate log ψ and log ω, 2 × genes, as if each cell's pseudotime were the centre of its group."""
    expected_spread = max(
        1 - Kernel(kernel.length_scale, kernel.period)(centres, centres).mean(), _SMALLEST_SHARE
    )
    psi = moments.means.var(axis=0, ddof=1) / expected_spread
    replicated = moments.sizes > 1
    if replicated.any():
        sizes = moments.sizes[replicated, None]
        omega = np.mean(moments.variances[replicated] * sizes / (sizes - 1), axis=0)
    else:
        omega = np.mean(np.diff(moments.means, axis=0) ** 2, axis=0) / 2
    return np.log(np.maximum([psi, omega], _SMALLEST_SHARE * moments.variance))
