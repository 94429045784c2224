"""Choose each curve's λ: the likeliest, unless the curve then overshoots or ripples.

All is in the basis of `fit`, in which a coefficient is its score over ``data_share + λ (1 − data_share)``.
"""

import numpy as np

from timeflow.core.arrays import Floats, Ints
from timeflow.core.splines.bins import Bins

# The values of λ that are tried, as multiples of the one at which penalty and data weigh the same.
_RELATIVE_SMOOTHNESS = np.logspace(-6, 6, 73)
STIFFEST = _RELATIVE_SMOOTHNESS[-1]
UNPENALISED = 2  # a straight line
_SCATTER_FREEDOM = 50
_OVERSHOOT = 0.05  # of the range of the bins' means
# Smoothing ripples away may move a curve by this much of the cells' scatter on average, and nowhere by
# more than this much of its own range, which is too little to flatten its main peak.
_RIPPLE_IN_SCATTER, _RIPPLE_IN_RANGE = 0.6, 0.3
_CLEAR_Z, _CLEAR_SHARE = 2, 0.02  # A turn counts if it leaves a band of these standard errors and this range.
_STIFFER = np.arange(37)  # Steps of λ, up to a million times the first.


def choose_smoothness(
    bins: Bins, centred: Floats, scores: Floats, data_share: Floats, basis: Floats
) -> tuple[Floats, Floats]:
    """Give λ, and the coefficients before any ripples were smoothed away. Curves are checked on `basis`."""
    choice = _most_likely(bins, centred, scores, data_share)
    choice = _without_overshoot(choice, centred, scores, data_share, basis)
    closest, weight = _shrunk(scores, data_share, choice), bins.weight.sum()
    residual = bins.weight @ (bins.variance + centred**2) - (closest * scores).sum(axis=1)
    scatter = np.sqrt(np.maximum(residual, 0) / weight)
    errors = scatter[:, None] * np.sqrt(
        _shrunk(weight / bins.effective_cells, data_share, choice) @ basis.T**2
    )
    return _RELATIVE_SMOOTHNESS[_without_ripples(choice, scatter, errors, scores, data_share, basis)], closest


def _most_likely(bins: Bins, centred: Floats, scores: Floats, data_share: Floats) -> Ints:
    """Choose λ by restricted maximum likelihood (REML), with the bins as the observations.

    A crowd of cells often holds detail too fine for the splines. With cells as the observations,
    a curve would chase it and ring elsewhere. So the scatter within bins counts as a few
    observations only, which is enough when there are few distinct times.
    """
    within = max(np.sum(bins.weight**2 / bins.squared_weight - 1), 1e-9)
    counted = min(within, _SCATTER_FREEDOM)
    total = bins.weight @ (centred**2 + bins.variance * (counted / within))
    precision = data_share + _RELATIVE_SMOOTHNESS[:, None] * (1 - data_share)
    unexplained = total[:, None] - scores**2 @ (1 / precision).T
    floor = 1e-12 * total[:, None] + np.finfo(float).tiny
    cost = (
        (len(bins.time) + counted - UNPENALISED) * np.log(np.maximum(unexplained, floor))
        + np.log(precision).sum(axis=1)
        - (len(data_share) - UNPENALISED) * np.log(_RELATIVE_SMOOTHNESS)
    )
    return cost.argmin(axis=1)


def _without_overshoot(
    choice: Ints, centred: Floats, scores: Floats, data_share: Floats, basis: Floats
) -> Ints:
    """Raise λ until a curve keeps to the range of its data, which it can leave beside a crowd of cells.

    If no λ achieves that, the one that comes closest is taken.
    """
    low, high = centred.min(axis=0), centred.max(axis=0)
    best, least = choice.copy(), np.full(len(choice), np.inf)
    trial, left = choice, np.arange(len(choice))
    while len(left):
        curves = _shrunk(scores[left], data_share, trial) @ basis.T
        excess = np.maximum(curves.max(axis=1) - high[left], low[left] - curves.min(axis=1))
        better = excess < least[left]
        best[left[better]], least[left[better]] = trial[better], excess[better]
        again = (excess > _OVERSHOOT * (high - low)[left]) & (trial + 1 < len(_RELATIVE_SMOOTHNESS))
        trial, left = trial[again] + 1, left[again]
    return best


def _without_ripples(
    choice: Ints, scatter: Floats, errors: Floats, scores: Floats, data_share: Floats, basis: Floats
) -> Ints:
    """Raise λ of a curve with several turns to the least that leaves the fewest, while it stays nearby.

    With many cells, each cluster's slight offset is significant, though the cells' scatter dwarfs it.
    """
    first = _shrunk(scores, data_share, choice) @ basis.T
    span = np.ptp(first, axis=1)
    rippled = np.flatnonzero(_turns(first, _CLEAR_Z * errors + _CLEAR_SHARE * span[:, None]) > 1)
    trials = np.minimum(choice[rippled, None] + _STIFFER, len(_RELATIVE_SMOOTHNESS) - 1)
    curves = _shrunk(scores[rippled, None], data_share, trials) @ basis.T
    moved = np.abs(curves - first[rippled, None])
    nearby = moved.mean(axis=2) <= _RIPPLE_IN_SCATTER * scatter[rippled, None] + 1e-9
    nearby &= moved.max(axis=2) <= _RIPPLE_IN_RANGE * span[rippled, None]
    turns = np.where(nearby, _turns(curves, _CLEAR_SHARE / 2 * span[rippled, None, None]), np.inf)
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


def _shrunk(scores: Floats | float, data_share: Floats, choice: Ints) -> Floats:
    return scores / (data_share + _RELATIVE_SMOOTHNESS[choice, None] * (1 - data_share))
