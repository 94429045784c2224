"""Fit the whole model: choose the priors, infer the pseudotimes, and profile every gene."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse

from timeflow.core.arrays import Floats, Ints
from timeflow.core.gp.inference import Method, Pseudotimes, infer
from timeflow.core.gp.kernel import Kernel
from timeflow.core.gp.moments import Expression, row_chunks
from timeflow.core.gp.priors import Priors, TimePrior, VariancePrior, rough_log_variances, rounding_noise
from timeflow.core.gp.profiles import Profiles, fit_profiles
from timeflow.core.gp.support import supported

_GRID_POINTS = 200


@dataclass(frozen=True)
class Fit:
    """The cells' posterior, and each gene's profile on `grid`, with the time at which it peaks."""

    pseudotimes: Pseudotimes
    priors: Priors
    grid: Floats
    profiles: Profiles
    peaks: Floats


def fit(
    evidence: Expression,
    profiled: Expression,
    captures: Ints,
    prior: TimePrior,
    kernel: Kernel,
    rank: int | None,
    method: Method,
    rng: np.random.Generator,
    device: str | torch.device,
) -> Fit:
    """Fit the pseudotimes to the chosen genes of `evidence`, and profile all the genes of `profiled`.

    `captures` gives each cell's place in ``prior.captures``. Constant genes get a flat profile and no peak.
    """

    def priors_of(genes: Expression) -> Priors:
        rough = rough_log_variances(genes.moments[genes.chosen], prior.captures, kernel)
        return Priors(kernel, prior, VariancePrior.of(rough), rank)

    order = np.argsort(captures, kind="stable")
    place = np.argsort(order, kind="stable")
    centred = _centred(evidence, place)
    priors = replace(priors_of(evidence), rounding=rounding_noise(centred))
    values = torch.as_tensor(centred, device=device)
    pseudotimes = infer(values, captures[order], priors, method, rng).of_cells(place)
    del centred, values

    grid, moments = _grid(pseudotimes.summary[:, 0], prior, kernel), profiled.moments
    mean = np.repeat(moments.mean[:, None], len(grid), axis=1)
    profiles = Profiles(mean, 0 * mean, 0 * mean[:, :2].T)
    # Priors made for the chosen genes would see a trend in every other gene.
    others = np.setdiff1d(np.flatnonzero(moments.varies), profiled.chosen)
    for columns in filter(len, [profiled.chosen, others]):
        genes = replace(profiled, chosen=columns)
        own = replace(priors_of(genes), rank=pseudotimes.rank)
        part = fit_profiles(genes, pseudotimes.draws, pseudotimes.edges, own, grid, device)
        profiles.mean[columns], profiles.sd[columns] = part.mean, part.sd
        profiles.variances[:, columns] = part.variances
    inner = supported(grid, pseudotimes.summary[:, 0], kernel.period)
    peaks = np.where(moments.varies, grid[inner][profiles.mean[:, inner].argmax(axis=1)], np.nan)
    return Fit(pseudotimes, priors, grid, profiles, peaks)


def _centred(genes: Expression, place: Ints) -> Floats:
    values = np.empty((len(place), len(genes.chosen)), dtype=np.float32)
    means = genes.moments[genes.chosen].mean
    for rows, chunk in row_chunks(genes.matrix, genes.chosen):
        values[place[rows]] = (chunk.toarray() if sparse.issparse(chunk) else chunk) - means
    return values


def _grid(times: Floats, prior: TimePrior, kernel: Kernel) -> Floats:
    """Span the cells, closest where profiles bend fastest, or one cycle from before the first capture."""
    if kernel.period is not None:
        start = prior.captures[0] - min(kernel.period, prior.captures[1] - prior.captures[0]) / 2
        return np.linspace(start, start + kernel.period, _GRID_POINTS)
    knots = np.unique(np.r_[times.min(), times.max(), prior.captures])
    clock = kernel.clock(knots)
    return np.interp(np.linspace(clock[0], clock[-1], _GRID_POINTS), clock, knots)
