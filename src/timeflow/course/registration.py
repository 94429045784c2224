"""Learn each capture's distribution of times, and register the axis to the captures.

The genes order the cells, but say nothing of hours: any rising warp of the axis fits them as well, if the
profiles are warped along. Only the captures' distributions and the profiles' smoothness tell warps apart. So
alternating between cells and profiles creeps along warps, and leaves out their uncertainty.

Here the warp ``δ(τ) = Σ_m a_m B_m(τ)`` and each log σ take one step of Fisher scoring together, with the
cells' places and the profiles integrated out. The inverse of the same information is their covariance.
Smoothness only steadies the first steps, since real profiles are not equally smooth at all times.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from timeflow.course.model import Model, Regression, State
from timeflow.course.placement import informed_share
from timeflow.course.priors import centres
from timeflow.course.times import FIRST_SIGMA, TimePrior, lattice
from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.numerics.groups import group_sums

_LOG_SD_OF_ALL, _LOG_SD_OF_EACH = 0.5, 0.2  # The prior of log σ about its first guess.
STEPS_PER_ROUND = 4  # Of EM, between two registrations.


@dataclass(frozen=True)
class Unknowns:
    """What the user left to the data: by group `sigma` and `strays`, the `length_scale`, and shared `noise`.

    `gaps` holds each group's usual distance from the next capture.
    """

    sigma: Mask
    strays: Mask
    length_scale: bool
    noise: bool
    gaps: Floats


class Registration(NamedTuple):
    """A better `prior`, the `shifts` of the edges, and a root of their covariance, edges × factors."""

    prior: TimePrior
    shifts: Floats
    errors: Floats


def learn_strays(
    prior: TimePrior, likelihood: Floats, groups: Ints, edges: Floats, allowed: Mask
) -> TimePrior:
    """Take steps of EM for the weights of the mixture."""
    for _ in range(STEPS_PER_ROUND * allowed.any()):
        prior = prior.with_strays(prior.counts(likelihood, groups, edges), allowed)
    return prior


def register(model: Model, state: State, unknowns: Unknowns, totals: Tensor | None) -> Registration:
    """Take one step from one fit. With the cells' `totals` at the nodes, smooth profiles count too."""
    edges, groups, likelihood = model.edges, model.cells.groups.cpu().numpy(), model.cells.likelihood(state)
    prior = learn_strays(model.priors.times, likelihood, groups, edges, unknowns.strays)
    known, free, masses = prior.centres, np.flatnonzero(unknowns.sigma), prior.masses(edges)
    # To move an edge hands the prior's density there from the bin above it to the bin below.
    falls = -np.diff(likelihood) / (np.sum(likelihood * masses[groups], axis=1, keepdims=True) + TINY)
    bumps = _bumps(edges, known)
    of_warp = (falls * _at_edges(masses, edges)[groups]) @ bumps[1:-1]
    stretch = _at_edges(prior.normals(edges), edges) * (known[:, None] - edges[1:-1])
    of_sigma = np.sum(falls * stretch[groups], axis=1)

    n_bumps = bumps.shape[1]
    precision = np.linalg.inv(_LOG_SD_OF_ALL**2 + _LOG_SD_OF_EACH**2 * np.eye(len(free)))
    cross = group_sums(of_warp * of_sigma[:, None], groups, len(known))[free]
    information = np.block(
        [
            [of_warp.T @ of_warp + np.eye(n_bumps), cross.T],
            [cross, np.diag(np.bincount(groups, of_sigma**2)[free]) + precision],
        ]
    )
    root = linalg.solve_triangular(np.linalg.cholesky(information), np.eye(len(information)), lower=True).T
    warps = root[:n_bumps]
    # As in restricted maximum likelihood, σ gets back the degrees of freedom that the warp takes.
    gains = np.bincount(groups, of_sigma + np.sum(of_warp @ (warps @ warps.T) * of_warp, axis=1))[free]
    gains += np.bincount(groups, _hidden_spread(model, state, likelihood * masses[groups]))[free]
    excess = np.log(prior.sigma / (FIRST_SIGMA * unknowns.gaps))[free]
    score = np.r_[of_warp.sum(axis=0), gains - precision @ excess]
    if totals is not None:
        pull, stiffness = _smoothness(model, state.log_variances, totals, centres(bumps))
        score[:n_bumps] += pull
        information[:n_bumps, :n_bumps] += stiffness
    step = np.linalg.solve(information, score)
    shifts, logs = bumps @ step[:n_bumps], np.zeros(len(known))
    logs[free] = step[n_bumps:]
    # No bin, and no σ, changes by more than half in one step.
    damping = 0.5 / np.abs(np.r_[np.diff(shifts) / np.diff(edges), logs]).max(initial=0.5)
    errors = bumps @ np.transpose(np.linalg.qr(warps.T, mode="r"))
    return Registration(replace(prior, sigma=prior.sigma * np.exp(damping * logs)), damping * shifts, errors)


def _hidden_spread(model: Model, state: State, posterior: Floats) -> Floats:
    """Give what each cell would add to the score of log σ, if it showed the noise that is hidden.

    Without it, cells would scatter less than their noise says, and σ would shrink to make up for that.
    """
    omega, sigma = state.log_variances[0, 1].exp().cpu().numpy(), model.priors.times.sigma
    signal = state.profiles[0].var(dim=0).cpu().numpy() / omega
    first, second = (posterior @ model.times**power / (posterior.sum(axis=1) + TINY) for power in (1, 2))
    informed = informed_share(np.sqrt(np.abs(second - first**2)), sigma[model.cells.groups.cpu().numpy()])
    return informed * (1 - informed) * np.average(model.priors.rounding / omega, weights=signal + TINY)


def _at_edges(masses: Floats, edges: Floats) -> Floats:
    """Give the density at the inner edges. As a harmonic mean, it is 0 where a prior is cut off."""
    density = masses / np.diff(edges)
    return 2 * density[:, 1:] * density[:, :-1] / (density[:, 1:] + density[:, :-1] + TINY)


def _bumps(times: Floats, captures: Floats) -> Floats:
    """Give the basis of warps, times × functions. Their weights have standard normal priors."""
    knots = lattice(np.pad(captures, 1, "reflect", reflect_type="odd"))
    spacing = np.gradient(knots)
    return spacing * np.exp(-(((times[:, None] - knots) / spacing) ** 2) / 2)


def _smoothness(model: Model, log_variances: Tensor, totals: Tensor, warps: Floats) -> tuple[Floats, Floats]:
    """Give the gradient and the Gauss–Newton curvature of the profiles' evidence, as the nodes are warped."""
    n_lineages, regression = model.cells.n_lineages, Regression.of_nodes(model.genes, model.basis, totals)
    mean, variance = (part[0] for part in regression.profiles(model.basis, log_variances))
    by_bin = torch.cat([mean, variance], dim=1).unflatten(0, (-1, n_lineages))
    slopes = torch.gradient(by_bin, spacing=(centres(model.cells.edges),), dim=0)[0].flatten(0, 1)
    (slope, growth), bumps = slopes.chunk(2, dim=1), totals.new_tensor(warps.repeat(n_lineages, axis=0))
    sums, counts, precision = totals[0, :, :-1], totals[0, :, -1:], torch.exp(-log_variances[0, 1])
    pull = ((sums - counts * mean) * slope - counts * growth / 2) @ precision
    curvature = bumps.T @ (bumps * counts * (slope.square() @ precision)[:, None])
    # What the profiles can follow costs nothing.
    followed = (model.basis @ regression.rotation[0] * counts).T @ (slope.T[:, :, None] * bumps)
    followed *= (regression.weights(log_variances)[1][0].sqrt() * precision).T[:, :, None]
    curvature -= followed.flatten(0, 1).T @ followed.flatten(0, 1)
    return (pull @ bumps).cpu().numpy(), curvature.cpu().numpy()
