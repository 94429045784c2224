"""Find the events that are far too small to be cells."""

import numpy as np

from timeflow.core.arrays import Floats, Mask
from timeflow.core.cleaning.modes import Mode, deepest_dip, evenly, find_modes, robust_sd, sampled

_BANDWIDTH = 0.12
# Lymphocytes scatter a little over a third of the light that granulocytes do.
_SMALLER, _FAR_SMALLER = np.log(3), np.log(8)
# The sizes of one type of cell vary less than this, on a log scale. Fragments come in all sizes.
_WIDEST_POPULATION = 0.3
# Shares of the cells' total signal.
_DIM, _UNSTAINED = 0.5, 0.1
_FEWEST_CELLS, _MOST_BY_SIZE = 0.1, 0.3  # as shares of the events
_HEAVY_TAIL = 0.25  # of the events under half the cells' size are under a quarter of it
_BRIGHTEST = 0.99
_DECADES = 3


def small_events(size: Floats, left: Mask, signals: Floats, noise: float) -> Mask:
    """Flag the far tail of `size`, and the fragments that lie beyond a dip below the cells.

    A fragment holds less of each marker than a cell. So a small event that outshines the cells in one of the
    linear `signals` is another type of cell, and among dim events the dip is easier to see.
    """
    rows = sampled(left, size, size=20_000)
    if len(rows) == 0 or (unit := np.quantile(size[rows], 1 - _FEWEST_CELLS / 2)) <= 0:
        return np.zeros(len(size), bool)
    logs = np.log((size[rows] / unit).clip(10.0**-_DECADES, 10.0**_DECADES))
    totals = _total(signals[rows])
    cells = _smallest_cells(logs, totals)
    # Objects near the detector's noise, such as bacteria, have no size to speak of.
    if robust_sd(logs[cells.holds(logs)]) > 2 * _WIDEST_POPULATION:
        return np.zeros(len(size), bool)

    whole = logs > cells.peak - _SMALLER
    dim = _DIM * np.median(totals[whole])
    cut, dim_cut = unit * np.exp(cells.peak + _dips(logs - cells.peak, totals < dim))
    flagged = size < float(unit * np.exp(cells.peak - _FAR_SMALLER))
    doubtful = np.flatnonzero(left & ~flagged & (size < float(max(cut, dim_cut))))
    brightest = np.quantile(signals[rows[whole][evenly(whole.sum(), 2_000)]], _BRIGHTEST, axis=0)
    distinct = (signals[doubtful] > np.fmax(brightest, 3 * noise)).any(axis=1)
    flagged[doubtful] = ~distinct & ((size[doubtful] < cut) | (_total(signals[doubtful]) < dim))
    # So many events are not called fragments on their size alone.
    if flagged[rows].mean() > _MOST_BY_SIZE and np.median(totals[flagged[rows]]) >= dim:
        flagged[:] = False
    return flagged


def _dips(logs: Floats, dim: Mask) -> Floats:
    """Find where fragments end among all events and among the dim ones, with the cells' log size at 0."""
    dip = deepest_dip(logs, below=-_SMALLER, stop=-np.log(2), bandwidth=_BANDWIDTH)
    # Weakly stained cells are both small and dim, but they thin out quickly towards the smallest sizes.
    if np.sum(logs < -np.log(4)) < _HEAVY_TAIL * np.sum(logs < -np.log(2)):
        return np.array([dip, -np.inf])
    return np.array([dip, deepest_dip(logs[dim], below=-_SMALLER, stop=-_SMALLER, bandwidth=_BANDWIDTH)])


def _smallest_cells(logs: Floats, totals: Floats) -> Mode:
    """Start from the largest common cells, and go down through the modes that are cells too."""
    modes = find_modes(logs, bandwidth=_BANDWIDTH)
    common = [mode for mode in modes if mode.share >= min(_FEWEST_CELLS, max(m.share for m in modes))]
    cells = chief = max((m for m in common if common[-1].peak - m.peak < _SMALLER), key=lambda m: m.share)
    for mode in reversed(modes[: modes.index(chief)]):
        gap = chief.peak - mode.peak
        if robust_sd(logs[mode.holds(logs)]) > _WIDEST_POPULATION or gap > _FAR_SMALLER:
            continue
        own, theirs = (np.median(totals[one.holds(logs)]) for one in (mode, chief))
        if gap < _SMALLER or own > _DIM * theirs or (mode.share > chief.share and own >= _UNSTAINED * theirs):
            cells = mode
    return cells


def _total(signals: Floats) -> Floats:
    return np.fmax(signals, 0) @ np.ones(signals.shape[1], signals.dtype)
