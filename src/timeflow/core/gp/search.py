"""Let the likelihood overrule the graph's directions, where the cells follow the paper's model closely.

With few genes a course can pass close to its own past, which misleads the graph.
"""

from dataclasses import replace
from itertools import combinations

import numpy as np
import torch

from timeflow.core.arrays import Floats
from timeflow.core.gp.likelihood import State
from timeflow.core.gp.model import Model, Tally
from timeflow.core.gp.variational import anneal, improve, places

_STEPS = 20
_ROUNDS, _CUTS = 4, 8
_HALVING = ((3, 6), (6, 2))  # Successive halving: each round's steps, and the candidates that stay.
_MOST_DISPERSION = 1.3
_LEAST_GAIN = 0.02  # In nats for each cell: less is within what further steps would gain anyway.
_PENALTY = 0.05  # In nats, for each σ_τ that a cell moves.


def likelier_start(model: Model, start: Floats, fates: Floats, trusted: bool) -> Floats | None:
    """Give the times of a fit that is clearly better than one from `start`, if the model can be trusted.

    It is `trusted` if the user chose it, or else if the cells' misfits vary hardly more than it expects.
    """
    starts = model.regress(Tally.of_cells(model.cells.design, start[None], fates))[0], anneal(model)
    state, gain = _best(model, *starts)
    misfits = replace(model.cells, design=model.cells.design.clone()).reweigh(state)
    if not trusted and misfits.var() > _MOST_DISPERSION * 2 * misfits.mean():
        return None
    for round_ in range(_ROUNDS):
        state, more = _best(model, state, _reversals(model, state, round_))
        if not more and round_:
            break
        gain += more
    times = places(model.cells, state).summary[:, 0]
    moved = np.abs(times - start) / model.priors.times.sigma[model.cells.groups.cpu().numpy()]
    return times if gain > _PENALTY * moved.sum() else None


def _best(model: Model, first: State, rivals: State) -> tuple[State, float]:
    """Give the best fit, and what it gains over the `first`."""
    fits, bounds = improve(model, State(*map(torch.cat, zip(first, rivals, strict=True))), _STEPS, 1e-4)
    gains = bounds[-1] - bounds[-1, 0]
    best = int(gains.argmax()) if gains.max() > _LEAST_GAIN * model.genes.n_cells else 0
    return fits.take([best]), float(gains[best])


def _reversals(model: Model, state: State, round_: int) -> State:
    """Turn round each stretch between two cuts, which move from round to round, and keep the best few."""
    tally, times = model.tally(state), model.times
    first, last = np.quantile(places(model.cells, state).summary[:, 0], [0, 1])
    cuts = first + (last - first) * np.r_[0, (np.arange(_CUTS - 2) + 0.5 + round_ / _ROUNDS) / (_CUTS - 1), 1]
    inside = times.clip(first, last)
    mirrors = [
        np.where((a <= inside) & (inside <= b), a + b - times, times) for a, b in combinations(cuts, 2)
    ]
    rivals = model.regress(
        Tally(tally.times.new_tensor(np.array(mirrors)), tally.totals.expand(len(mirrors), -1, -1))
    )[0]
    for steps, n_kept in _HALVING:
        rivals, bounds = improve(model, rivals, steps, 0)
        rivals = rivals.take(bounds[-1].topk(n_kept).indices.tolist())
    return rivals
