"""The priors of the pseudotimes and of each gene's two variances, and the grid of bins that they call for."""

from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np
from scipy.ndimage import maximum_filter1d
from torch import Tensor

from timeflow.course.axis import Kernel
from timeflow.course.moments import CaptureMoments
from timeflow.course.times import TimePrior
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.ties import ties

Edges = TypeVar("Edges", Floats, Tensor)

WIDEST_TRUNCATION = 8.0  # A normal has less mass beyond this than double precision can hold.
_WEAKEST_SIGNAL = 0.1
_SMALLEST_SHARE = 1e-3
_NARROWEST_LOG_SD = 0.5

_MAX_BINS = 2_048
_BINS_PER_SCALE = 4  # In each σ, each length scale, and each radian of a cycle.
_BINS_PER_POSTERIOR_SD = 1.0


@dataclass(frozen=True)
class VariancePrior:
    """Normal priors for log ψ, a gene's temporal variance, and log ω, its noise, in that order."""

    mean: Floats
    sd: Floats

    @classmethod
    def of(cls, moments: CaptureMoments, centres: Floats, kernel: Kernel) -> Self:
        """Set the priors by empirical Bayes, from the variance between and within the captures."""
        log_variances = _rough_log_variances(moments, centres, kernel)
        sd = log_variances.std(axis=1, ddof=min(1, log_variances.shape[1] - 1))
        # Rough estimates that happen to agree, as those of a few genes can, are still rough.
        return cls(log_variances.mean(axis=1), np.maximum(sd, _NARROWEST_LOG_SD))


@dataclass(frozen=True)
class Priors:
    """All that is assumed before the pseudotimes are inferred.

    `rank` fixes the size of the basis, and `rounding` is each gene's :func:`rounding_noise`. The lineages
    have these `shares` of the cells.
    """

    kernel: Kernel
    times: TimePrior
    variances: VariancePrior
    rank: int | None = None
    rounding: Floats | float = 0.0
    shares: Floats = field(default_factory=lambda: np.ones(1))
    of_components: bool = False

    def for_values(self, values: Floats, groups: Ints) -> Self:
        """Set the priors of ψ and ω anew."""
        return replace(
            self,
            variances=VariancePrior.of(CaptureMoments.of(values, groups), self.times.centres, self.kernel),
        )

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


def _rough_log_variances(moments: CaptureMoments, centres: Floats, kernel: Kernel) -> Floats:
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


def centres(edges: Edges) -> Edges:
    """Give the middle of each bin."""
    return (edges[:-1] + edges[1:]) / 2


def first_edges(prior: TimePrior, kernel: Kernel) -> Floats:
    """Resolve each capture's prior and the kernel. With a period, cover a whole cycle."""
    cycle = [] if kernel.period is None else [prior.lower.min() + kernel.period]
    ends = np.r_[prior.lower, prior.upper]
    ends = np.unique(np.r_[ends, np.maximum(cycle, ends.max())])
    middles = centres(ends)[:, None]
    allowed = (prior.lower < middles) & (middles < prior.upper)
    for_priors = (allowed * _BINS_PER_SCALE / prior.sigma).max(axis=1) * np.diff(ends)
    for_kernel = _BINS_PER_SCALE / min(kernel.length_scale, (kernel.period or np.inf) / (2 * np.pi))
    return _spread(ends, np.maximum(for_priors, for_kernel * np.diff(ends)), prior)


def finer_edges(edges: Floats, information: Floats, prior: TimePrior) -> Floats:
    """Split :func:`first_edges` to resolve a cell's posterior, given its Fisher `information` in each bin."""
    # Where the profiles turn, the information vanishes though the posteriors stay narrow.
    density = _BINS_PER_POSTERIOR_SD * np.sqrt(maximum_filter1d(information, _BINS_PER_SCALE + 1))
    possible = prior.masses(edges).any(axis=0)
    return _spread(edges, np.maximum(possible * density * np.diff(edges), 1), prior)


def _spread(ends: Floats, n_bins: Floats, prior: TimePrior) -> Floats:
    """Put about `n_bins` between each two `ends`. No bin straddles the end of a prior."""
    reached = np.r_[0, np.cumsum(n_bins)]
    edges = np.interp(np.linspace(0, reached[-1], min(round(reached[-1]), _MAX_BINS) + 1), reached, ends)
    bounds = np.r_[prior.lower, prior.upper]
    replaced = np.rint(np.interp(bounds, edges, np.arange(len(edges)))).astype(int)
    return np.unique(np.r_[np.delete(edges, replaced), bounds])
