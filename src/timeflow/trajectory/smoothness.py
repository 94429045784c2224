"""Choose the λ of each feature's spline along one lineage.

One change of basis makes both the data's weight B'WB and the penalty P diagonal. After it, a coefficient at
any λ is its score over ``data_share + λ (1 − data_share)`` (Wood 2017, Generalized Additive Models, sections
5.3 and 6.10). So all values of λ are tried at little cost.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from timeflow.numerics.arrays import Floats, Ints
from timeflow.trajectory.bins import ROUNDING, Bins
from timeflow.trajectory.splines import BAND_Z, DEGREE, Basis

_UNPENALISED = 2  # a straight line
# The values of λ that are tried, as multiples of the one at which penalty and data weigh the same.
_REACH = 40
_TRIED = np.sqrt(2) ** np.arange(-_REACH, _REACH + 1)
# Smoothing ripples away may move a curve by this much of its range, which is too little to flatten its main
# peak, and on average by half of the cells' scatter.
_RIPPLE = 0.3
_VISIBLE = 0.02  # A turn counts if it leaves the curve's band by this share of its range.


class Choice(NamedTuple):
    """Each feature's `likeliest` λ, the one that is `chosen`, and the one that makes a curve `straight`."""

    likeliest: Floats
    chosen: Floats
    straight: float


def choose_smoothness(bins: Bins, n_splines: int) -> Choice:
    """Choose for the bins of one lineage."""
    basis, total_weight = Basis(bins.topology, n_splines), bins.weight.sum()
    splines, (penalty,) = basis.along(0, bins.time), basis.penalty({0: np.ones(1)})
    gram = splines.T @ (bins.weight[:, None] * splines)
    unit = np.trace(gram) / np.trace(penalty)
    data_share, rotation = linalg.eigh(gram, gram + unit * penalty)
    data_share[-_UNPENALISED:] = 1
    gains = 1 / (data_share.clip(0, 1) + _TRIED[:, None] * (1 - data_share.clip(0, 1)))

    centred = bins.mean - bins.weight @ bins.mean / total_weight
    scores = centred.T @ (bins.weight[:, None] * splines @ rotation)
    total = bins.weight @ (bins.variance + centred**2)
    residual = np.maximum(
        total[:, None] - scores**2 @ gains.T, ROUNDING * total[:, None] + np.finfo(float).tiny
    )
    # Restricted maximum likelihood (REML), less what λ does not change.
    cost = (np.sum(bins.weight**2 / bins.squared_weight) - _UNPENALISED) * np.log(residual)
    cost -= np.log(gains).sum(axis=1) + (n_splines - _UNPENALISED) * np.log(_TRIED)
    likeliest = cost.argmin(axis=1)

    times = np.linspace(*bins.topology.span(), (DEGREE + 1) * n_splines)
    checked = basis.along(0, times[~bins.gaps(times)[0]]) @ rotation
    scatter = np.sqrt(np.take_along_axis(residual, likeliest[:, None], 1) / total_weight)
    errors = scatter * np.sqrt(gains[likeliest] @ checked.T**2 * total_weight / bins.effective_cells)
    chosen = _without_ripples(likeliest, scatter, errors, scores, gains, checked)
    return Choice(unit * _TRIED[likeliest], unit * _TRIED[chosen], unit * _TRIED[-1])


def _without_ripples(
    choice: Ints, scatter: Floats, errors: Floats, scores: Floats, gains: Floats, basis: Floats
) -> Ints:
    """Raise λ of a curve with several turns to the least that leaves the fewest, while it stays nearby.

    With many cells, each cluster's slight offset is significant, though the cells' scatter dwarfs it.
    """
    first = (scores * gains[choice]) @ basis.T
    span = np.ptp(first, axis=1, keepdims=True)
    rippled = np.flatnonzero(_turns(first, BAND_Z * errors + _VISIBLE * span) > 1)
    trials = np.minimum(choice[rippled, None] + np.arange(_REACH), len(_TRIED) - 1)
    curves = (scores[rippled, None] * gains[trials]) @ basis.T
    moved = np.abs(curves - first[rippled, None])
    nearby = (moved.mean(axis=2) <= scatter[rippled] / 2 + ROUNDING) & (
        moved.max(axis=2) <= _RIPPLE * span[rippled]
    )
    turns = np.where(nearby, _turns(curves, _VISIBLE / 2 * span[rippled, None]), np.inf)
    choice = choice.copy()
    choice[rippled] = trials[np.arange(len(rippled)), turns.argmin(axis=1)]
    return choice


def _turns(curves: Floats, margin: Floats) -> Ints:
    """Count how often curves go from rising to falling, or back, by more than a band of this `margin`."""
    lows, highs = np.moveaxis(curves - margin, -1, 0), np.moveaxis(curves + margin, -1, 0)
    direction, turns = np.zeros((2, *curves.shape[:-1]), np.intp)
    # A level that stays within the band since it last had to move lies between these.
    floor, ceiling = lows[0], highs[0]
    for low, high in zip(lows, highs, strict=True):
        move = (low > ceiling).astype(np.intp) - (high < floor)
        turns += move * direction < 0
        direction = np.where(move, move, direction)
        floor, ceiling = floor.clip(low, high), ceiling.clip(low, high)
    return turns
