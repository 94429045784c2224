"""Warm the chains up, and run them until they agree."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from timeflow.core.arrays import Floats, Ints
from timeflow.core.convergence import GOOD_RHAT, diagnose
from timeflow.core.gp.gibbs import Sampler
from timeflow.core.gp.model import Model, State
from timeflow.core.gp.variational import Tick

# Chains start from one fit. Halving the likelihood sends them apart, and over low barriers.
_WARM_UP = np.r_[np.linspace(0.5, 1, 200), np.ones(100)]
_FIRST_CHECK = 500
_MOST_SWEEPS = 4_000
_KEPT_DRAWS = 500
_ENOUGH_RHAT = 1 + (GOOD_RHAT - 1) * 0.8
_HOPELESS_RHAT = 1.5


@dataclass(frozen=True)
class Chains:
    """Draws, with chains × draws as the last two axes, and their diagnostics.

    `times` has a row for each cell, and `log_variances` is 2 × genes. `diagnostics` is R-hat
    and the effective sample size, 2 × cells, and `gene_diagnostics` is the same, 2 × 2 × genes.
    `best` holds the pseudotimes of the most probable sweep.
    """

    times: Floats
    log_variances: Floats
    log_posterior: Floats
    best: Floats
    diagnostics: Floats
    gene_diagnostics: Floats
    n_sweeps: int

    @property
    def max_rhat(self) -> float:
        """The largest R-hat of any pseudotime, ψ or ω."""
        return float(max(self.diagnostics[0].max(), self.gene_diagnostics[0].max()))

    @property
    def min_ess(self) -> float:
        """The smallest effective sample size of any pseudotime, ψ or ω."""
        return float(min(self.diagnostics[1].min(), self.gene_diagnostics[1].min()))

    def thinned(self, stride: int) -> "Chains":
        """Keep one draw in every `stride`."""
        parts = (self.times, self.log_variances, self.log_posterior)
        times, log_variances, log_posterior = (part[..., ::stride] for part in parts)
        return replace(self, times=times, log_variances=log_variances, log_posterior=log_posterior)

    def of_cells(self, cells: Ints) -> "Chains":
        """Reorder the cells."""
        return replace(
            self, times=self.times[cells], best=self.best[cells], diagnostics=self.diagnostics[:, cells]
        )


def sample(
    model: Model,
    start: State,
    n_chains: int,
    n_sweeps: int | None,
    generator: torch.Generator,
    tick: Tick,
) -> tuple[Floats, Chains]:
    """Give each cell's summary, and the draws. Without `n_sweeps`, double the run until R-hat is good."""
    sampler = Sampler(model, start.take([0] * n_chains), generator)
    for heat in _WARM_UP:
        best = sampler.sweep(heat)
        tick()
    best = best._replace(log_posterior=torch.full_like(best.log_posterior, -torch.inf))
    sampler.forget()
    draws, done, goal = [], 0, n_sweeps or _FIRST_CHECK
    while True:
        stride = max(1, goal // _KEPT_DRAWS)
        for sweep in range(done + 1, goal + 1):
            draw = sampler.sweep()
            best = best.or_better(draw)
            if sweep % stride == 0:
                draws.append(draw)
            tick()
        times, log_variances, log_posterior = (
            torch.stack(part, dim=-1).movedim(0, -2).cpu().numpy() for part in zip(*draws, strict=True)
        )
        rhat, ess = diagnose(np.concatenate([times, *log_variances]))
        # Chains that stay far apart are in different modes, and would stay there.
        hopeless = goal > _FIRST_CHECK and rhat.max() > _HOPELESS_RHAT
        if n_sweeps or rhat.max() < _ENOUGH_RHAT or hopeless or goal >= _MOST_SWEEPS:
            best_times = best.times[best.log_posterior.argmax()].cpu().numpy()
            of_cells, of_genes = np.split(np.stack([rhat, ess]), [len(times)], axis=1)
            chains = Chains(
                times, log_variances, log_posterior, best_times, of_cells, of_genes.reshape(2, 2, -1), goal
            )
            return sampler.summary().cpu().numpy(), chains
        draws, done, goal = draws[1::2], goal, 2 * goal
