"""Infer the pseudotimes: find the main mode on a sample of the cells, then fit or sample all of them."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from timeflow.core.arrays import Floats, Ints
from timeflow.core.gp import mcmc, variational
from timeflow.core.gp.grid import first_edges
from timeflow.core.gp.model import Model, State
from timeflow.core.gp.priors import Priors
from timeflow.core.gp.search import untangle
from timeflow.core.torch_threads import one_thread
from timeflow.progress import progress_bar

Inference = Literal["auto", "mcmc", "variational"]

_PILOT_CELLS = 1_500
_GROWTH = 8
_MOST_STEPS, _FEWEST_STEPS = 200, 10
_CELL_STEPS = 4_000_000  # Large rungs start near their optimum, so they get fewer steps.
_PILOT_TOLERANCE, _TOLERANCE = 1e-6, 1e-5
_ALWAYS_SAMPLED, _NEVER_SAMPLED = 500, 5_000
MAX_SAMPLED_CELLS = 100_000
HONEST_SHORTFALL = 0.15
_STORED_VALUES = 20_000_000
_MOST_DRAWS, _FEWEST_DRAWS = 1_000, 4


@dataclass(frozen=True)
class Method:
    """How to infer. The chains and sweeps concern MCMC only."""

    inference: Inference = "auto"
    n_chains: int = 4
    n_sweeps: int | None = None


@dataclass(frozen=True)
class Pseudotimes:
    """The posterior of the pseudotimes.

    `summary` holds each cell's mean, standard deviation and 90% interval. `draws` is cells × draws, one
    chain after another. `bounds` traces the variational fit, and `shortfall` is its :func:`shortfall`.
    """

    summary: Floats
    draws: Floats
    edges: Floats
    rank: int
    bounds: Floats
    shortfall: float
    chains: mcmc.Chains | None

    def of_cells(self, cells: Ints) -> "Pseudotimes":
        """Reorder the cells."""
        chains = self.chains and self.chains.of_cells(cells)
        return replace(self, summary=self.summary[cells], draws=self.draws[cells], chains=chains)


def infer(
    values: Tensor, captures: Ints, priors: Priors, method: Method, rng: np.random.Generator
) -> Pseudotimes:
    """Take centred values, sorted by capture."""
    generator = torch.Generator(values.device).manual_seed(int(rng.integers(2**63)))
    with progress_bar("DeLorean", 0) as bar:
        model, state, bounds = _climb(values, captures, priors, rng, bar.update)
        n_draws = int(np.clip(_STORED_VALUES // len(values), _FEWEST_DRAWS, _MOST_DRAWS))
        summary, draws = (
            part.cpu().numpy() for part in variational.pseudotimes(model, state, n_draws, generator)
        )
        missed, chains = shortfall(summary[:, 1], captures, priors.times.sigma), None
        if _should_sample(method.inference, len(values), missed):
            summary, chains = mcmc.sample(
                model, state, method.n_chains, method.n_sweeps, generator, bar.update
            )
            stride = -(-chains.times[0].size // n_draws)
            chains = chains.thinned(stride)
            draws = chains.times.reshape(len(values), -1)
    return Pseudotimes(summary, draws, model.edges, model.basis.shape[1], bounds, missed, chains)


def shortfall(sd: Floats, captures: Ints, sigma: Floats) -> float:
    """Estimate the variance that a variational fit leaves out, as a share of the variance that it reports.

    It takes the profiles' place on the axis as known. But a capture's n cells and their stretch of the
    profiles can slide together, held only by the prior, and that has a variance of σ_τ² / n.
    """
    return float(np.median((sigma**2 / np.bincount(captures))[captures] / sd**2))


def _should_sample(inference: Inference, n_cells: int, missed: float) -> bool:
    if inference != "auto":
        return inference == "mcmc"
    return n_cells <= _ALWAYS_SAMPLED or (n_cells <= _NEVER_SAMPLED and missed > HONEST_SHORTFALL)


def _climb(
    values: Tensor, captures: Ints, priors: Priors, rng: np.random.Generator, tick: variational.Tick
) -> tuple[Model, State, Floats]:
    """Fit ever larger samples of the cells, each starting from the last fit."""
    codes = torch.as_tensor(captures, device=values.device)
    pilot, *larger = [_rung(captures, n_cells, rng) for n_cells in _rung_sizes(len(values))]
    model = Model.of(values[pilot], codes[pilot], priors, first_edges(priors.times, priors.kernel))
    with one_thread():
        state, _ = variational.improve(model, variational.anneal(model), 30, 1e-3)
        model, state = model.refined(state, values[pilot], codes[pilot])
        state = untangle(model, state)
    for rows in [pilot, *larger]:
        model, state = model.refined(state, values[rows], codes[rows])
        max_steps = int(np.clip(_CELL_STEPS // model.genes.n_cells, _FEWEST_STEPS, _MOST_STEPS))
        tolerance = _PILOT_TOLERANCE if rows is pilot else _TOLERANCE
        state, bounds = variational.improve(model, state, max_steps, tolerance, tick)
    return model, state, bounds[:, 0].cpu().numpy()


def _rung_sizes(n_cells: int) -> list[int]:
    sizes = [_PILOT_CELLS]
    while 2 * sizes[-1] < n_cells:
        sizes.append(sizes[-1] * _GROWTH)
    return [*sizes[:-1], n_cells]


def _rung(captures: Ints, n_cells: int, rng: np.random.Generator) -> Ints | slice:
    """Sample about `n_cells`, in order, giving small captures more than their share."""
    if n_cells == len(captures):
        return slice(None)
    sizes = np.bincount(captures)
    chance = np.maximum(n_cells / len(captures), n_cells / (4 * len(sizes) * sizes))
    return np.flatnonzero(rng.random(len(captures)) < chance[captures])
