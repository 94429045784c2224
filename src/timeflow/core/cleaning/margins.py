"""Find the events that overflowed a detector."""

import numpy as np
from scipy.spatial.distance import cdist

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.cleaning.modes import evenly

# Equal values stay this close through compensation and back, in 32 bits.
_ROUNDING = 2e-6
_LAST_STEP = 1 / 1024  # of the coarsest range
# A pile has this many times the events of the next values down, which mere ties do not.
_PILE, _NEXT_VALUES = 4, 3
_NEIGHBORS, _LANDMARKS, _SAMPLE = 10, 200, 5_000
_FOLD = 64


def saturated(values: Floats, top: float) -> list[Ints]:
    """List for each column the rows that are at `top`, or that are piled up at its maximum."""
    maxima = _column_maxima(values)
    lowest = maxima - np.abs(maxima) * values.dtype.type(_ROUNDING)
    rows, columns = np.divmod(np.flatnonzero(values >= lowest), values.shape[1])
    found = []
    for column, maximum in enumerate(maxima):
        pile = rows[columns == column]
        full = abs(maximum - top) <= _LAST_STEP * top
        if not full and len(pile) > _PILE:
            ties = np.unique(values[:, column][values[:, column] < lowest[column]], return_counts=True)[1]
            full = len(pile) > _PILE * ties[-_NEXT_VALUES:].max(initial=0)
        # A column that is mostly at its maximum is a switch or a constant.
        found.append(pile if full and len(pile) < len(values) / 2 else pile[:0])
    return found


def _column_maxima(values: Floats) -> Floats:
    """Reduce many rows at a time, since NumPy is slow along a short axis. NaN does not count."""
    whole = len(values) // _FOLD * _FOLD
    folded = np.fmax.reduce(values[:whole].reshape(-1, _FOLD * values.shape[1]), initial=-np.inf)
    return np.fmax.reduce(np.vstack([folded.reshape(_FOLD, -1), values[whole:]]))


def off_scale_population(
    values: Floats, rows: Ints, signals: Floats, columns: Mask, *, noise: float, share: float
) -> bool:
    """Tell whether the `rows` at the top of `values` are a type of cell that is off scale as a whole.

    They must outnumber the other events in the upper half of the range, so that they are no mere tail. And
    they must make up `share` of each other's neighbours in these `columns` of the linear `signals`.
    """
    if len(rows) <= _NEIGHBORS or not columns.any():
        return False
    sample, top = values[evenly(len(values))], values[rows[0]] * (1 - _ROUNDING)
    if 2 * np.sum(sample >= top) <= np.sum(sample > top / 2):
        return False
    rest = np.setdiff1d(np.arange(len(signals))[evenly(len(signals), _SAMPLE)], rows)
    own, others = (
        np.arcsinh(signals[r][:, columns] / noise) for r in (rows[evenly(len(rows), _LANDMARKS)], rest)
    )
    radius = np.partition(cdist(own, own), _NEIGHBORS)[:, _NEIGHBORS]
    n_own = _NEIGHBORS * len(rows) / len(own)
    n_others = np.median(np.sum(cdist(others, own) <= radius, axis=0)) * len(signals) / len(others)
    return bool(n_own > share * (n_own + n_others))
