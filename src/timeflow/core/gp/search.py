"""Escape from poor modes, in which a stretch of the axis runs backwards."""

from itertools import combinations

import numpy as np

from timeflow.core.arrays import Floats
from timeflow.core.gp.model import Model, State
from timeflow.core.gp.variational import improve, mean_times

_ROUNDS = 6
_CUTS = 8
_HALVING = ((4, 8), (8, 3), (20, 3))  # Successive halving: each round's steps, and the candidates that stay.
_TOLERANCE = 1e-3
_GOLDEN = 0.618  # Shifting the cuts by this share spreads them evenly over the rounds.
_PENALTY = 1.0  # In nats, for each σ_τ that a cell moves.
_LEAST_GAIN = 2.0  # In nats: less is within what further steps would gain anyway.


def untangle(model: Model, state: State) -> State:
    """Try reversing stretches of a batch of one fit, and keep the reversals that are clearly better.

    Real genes share noise that the model takes for independent, which can favour a wrong reversal by a
    little for each of many cells. So a rival pays one nat for each σ_τ that it moves a cell.
    """
    state, bounds = improve(model, state, 50, _TOLERANCE)
    bound, times = bounds[-1, 0], mean_times(model, state)
    sigma = times.new_tensor(model.priors.times.sigma)[model.cells.captures]
    failures = 0
    for attempt in range(_ROUNDS):
        mirrors = _reversals(model, times[0].cpu().numpy(), attempt * _GOLDEN % 1)
        rivals = state.take([0] * len(mirrors)).at(model.times, mirrors)
        for steps, n_kept in _HALVING:
            rivals, bounds = improve(model, rivals, steps, _TOLERANCE)
            rival_times = mean_times(model, rivals)
            gains = bounds[-1] - bound - _PENALTY * ((rival_times - times).abs() / sigma).sum(dim=1)
            kept = gains.topk(n_kept).indices
            rivals = rivals.take(kept)
        best = int(kept[0])
        if gains[best] > _LEAST_GAIN:
            state, bound, times = rivals.take([0]), bounds[-1, best], rival_times[[best]]
        elif (failures := failures + 1) == 2:
            break
    return state


def _reversals(model: Model, cell_times: Floats, phase: float) -> Floats:
    """Map the bins' middles to their mirror images in each stretch between two cuts, stretches × bins."""
    times, period = model.times, model.priors.kernel.period
    if period is None:
        first, last = cell_times.min(), cell_times.max()
        inner = (np.arange(_CUTS - 2) + 0.5 + phase / 2) / (_CUTS - 1.5)
        stretches = combinations(first + (last - first) * np.r_[0, inner, 1], 2)
        inside = np.clip(times, first, last)
        return np.array([np.where((a <= inside) & (inside <= b), a + b - times, times) for a, b in stretches])
    mirrors = []
    for start in period * (np.arange(_CUTS - 2) + phase) / (_CUTS - 2):
        into = (times - start) % period
        for width in period * np.arange(1, _CUTS - 2) / (_CUTS - 2):
            mirrors.append(np.where(into < width, start + width - into, times))
    return times[0] + (np.array(mirrors) - times[0]) % period
