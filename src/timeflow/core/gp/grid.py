"""Cut the pseudotime axis into bins that are narrow where they need to be."""

from typing import TypeVar

import numpy as np
from scipy.ndimage import maximum_filter1d
from torch import Tensor

from timeflow.core.arrays import Floats
from timeflow.core.gp.kernel import Kernel
from timeflow.core.gp.priors import TimePrior

Edges = TypeVar("Edges", Floats, Tensor)

_MAX_BINS = 2_048
_BINS_PER_SIGMA = 4
_BINS_PER_LENGTH_SCALE = 8
_BINS_PER_PERIOD = 24
_BINS_PER_POSTERIOR_SD = 1.0


def first_edges(prior: TimePrior, kernel: Kernel) -> Floats:
    """Resolve each capture's prior and the kernel. With a period, cover a whole cycle."""
    cycle = [] if kernel.period is None else [prior.lower.min() + kernel.period]
    ends = np.r_[prior.lower, prior.upper]
    ends = np.unique(np.r_[ends, np.maximum(cycle, ends.max())])
    middles = centres(ends)[:, None]
    allowed = (prior.lower < middles) & (middles < prior.upper)
    for_priors = (allowed * _BINS_PER_SIGMA / prior.sigma).max(axis=1) * np.diff(ends)
    for_kernel = max(
        _BINS_PER_LENGTH_SCALE / kernel.length_scale, _BINS_PER_PERIOD / (kernel.period or np.inf)
    )
    return _spread(ends, np.maximum(for_priors, for_kernel * np.diff(ends)), prior)


def finer_edges(edges: Floats, information: Floats, prior: TimePrior) -> Floats:
    """Split :func:`first_edges` to resolve a cell's posterior, given its Fisher `information` in each bin."""
    # Where the profiles turn, the information vanishes though the posteriors stay narrow.
    density = _BINS_PER_POSTERIOR_SD * np.sqrt(maximum_filter1d(information, _BINS_PER_SIGMA + 1))
    possible = prior.masses(edges).any(axis=0)
    return _spread(edges, np.maximum(possible * density * np.diff(edges), 1), prior)


def centres(edges: Edges) -> Edges:
    """Give the middle of each bin."""
    return (edges[:-1] + edges[1:]) / 2


def _spread(ends: Floats, n_bins: Floats, prior: TimePrior) -> Floats:
    """Put about `n_bins` between each two `ends`. No bin straddles the end of a prior."""
    reached = np.r_[0, np.cumsum(n_bins)]
    edges = np.interp(np.linspace(0, reached[-1], min(round(reached[-1]), _MAX_BINS) + 1), reached, ends)
    bounds = np.r_[prior.lower, prior.upper]
    replaced = np.rint(np.interp(bounds, edges, np.arange(len(edges)))).astype(int)
    return np.unique(np.r_[np.delete(edges, replaced), bounds])
