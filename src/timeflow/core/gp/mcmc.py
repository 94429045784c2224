"""Warm the chains up, and run them until they agree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch

from timeflow.core.arrays import Floats, Ints
from timeflow.core.convergence import GOOD_RHAT, diagnose
from timeflow.core.gp.gibbs import Draw, Sampler
from timeflow.core.gp.likelihood import State
from timeflow.core.gp.model import Model
from timeflow.core.gp.variational import Tick

# Halving the likelihood sends the chains apart, and over low barriers.
_WARM_UP = np.r_[1 / np.linspace(0.5, 1, 100), np.ones(50)]
_SETTLING = np.ones(100)
_CHECKS = (500, 1_000, 1_500, 2_000, 3_000, 4_000, 6_000, 8_000)
_KEPT_DRAWS = 500
_ENOUGH_RHAT = GOOD_RHAT - 0.005
_TWO_MODES_RHAT = 1.2
_STRANDED = 4.0  # In nats.
_MOST_RESTARTS = 2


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
    n_restarts: int = 0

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
    tether: float,
    n_chains: int,
    n_sweeps: int | None,
    generator: torch.Generator,
    tick: Tick,
) -> tuple[Floats, Floats, Chains]:
    """Give each cell's summary and fates, and the draws. The chains take turns among the fits in `start`.

    Without `n_sweeps`, run until R-hat is good, or too far from it for the longest run to get there.
    If there is one fit, a chain that is stranded in a far less probable mode starts again from the best.
    """
    sampler = Sampler(
        model, start.take([chain % len(start.profiles) for chain in range(n_chains)]), tether, generator
    )
    for n_restarts in range(_MOST_RESTARTS + 1):
        for temperature in _SETTLING if n_restarts else _WARM_UP:
            sampler.sweep(temperature)
            tick()
        for chains in _run(sampler, _CHECKS if n_sweeps is None else [n_sweeps], tick):
            level = chains.log_posterior.mean(axis=1)
            stranded = (level < level.max() - _STRANDED) & (chains.max_rhat > _TWO_MODES_RHAT)
            stranded &= len(start.profiles) == 1 and n_sweeps is None and n_restarts < _MOST_RESTARTS
            # In one mode, R-hat's excess over 1 falls in step with the sweeps.
            at_last = 1 + (chains.max_rhat - 1) * chains.n_sweeps / _CHECKS[-1]
            if stranded.any() or chains.max_rhat < _ENOUGH_RHAT or at_last > GOOD_RHAT:
                break
        if not stranded.any():
            break
        sampler.follow(np.where(stranded, level.argmax(), np.arange(n_chains)).tolist())
    summary, fates = sampler.summary()
    return summary.cpu().numpy(), fates.cpu().numpy(), replace(chains, n_restarts=n_restarts)


def _run(sampler: Sampler, checks: Sequence[int], tick: Tick) -> Iterator[Chains]:
    """Yield the chains so far after each of `checks` sweeps, thinned to a bounded length."""
    sampler.forget()
    kept: dict[int, Draw] = {}
    best = sampler.sweep()
    for done, goal in pairwise([0, *checks]):
        stride = 2 ** (max(1, goal // _KEPT_DRAWS).bit_length() - 1)
        kept = {sweep: draw for sweep, draw in kept.items() if sweep % stride == 0}
        for sweep in range(done + 1, goal + 1):
            draw = sampler.sweep()
            if draw.log_posterior.max() > best.log_posterior.max():
                best = draw
            if sweep % stride == 0:
                kept[sweep] = draw
            tick()
        times, log_variances, log_posterior = (
            torch.stack(part, dim=-1).movedim(0, -2).cpu().numpy()
            for part in zip(*kept.values(), strict=True)
        )
        of_genes = np.stack(diagnose(np.concatenate(log_variances))).reshape(2, 2, -1)
        best_times = best.times[best.log_posterior.argmax()].cpu().numpy()
        yield Chains(
            times, log_variances, log_posterior, best_times, np.stack(diagnose(times)), of_genes, goal
        )
