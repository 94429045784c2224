"""Find the events that are no live cells: margin events, beads, debris and dead cells."""

import numpy as np
from scipy.spatial.distance import cdist

from timeflow.cytometry.cleaning.modes import (
    OUTLIER_SDS,
    Mode,
    deepest_dip,
    evenly,
    find_modes,
    robust_sd,
    sampled_events,
)
from timeflow.numerics.arrays import Floats, Ints, Mask

# Margin events
# Equal values stay this close through compensation and back, in 32 bits.
_ROUNDING = 2e-6
_LAST_STEP = 1 / 1024  # of the coarsest range
# A pile has this many times the events of the next values down, which mere ties do not.
_PILE, _NEXT_VALUES = 4, 3
_NEIGHBORS, _LANDMARKS, _SAMPLE = 10, 200, 5_000
_FOLD = 64

# Beads
_FEWEST_BEADS = 10
# The brightness of beads varies less than this in each channel, on a log scale. That of cells varies more.
_WIDEST = 0.3
_ISOLATED = 1.1  # The events within one and a half radii of a cluster, over those within one.
_SEEDS = 24
# Beads are this much brighter than a channel's dimmest events, in this share of the channels.
_BEADS_BRIGHTER, _BRIGHT_CHANNELS = np.log(3), 0.8

# Debris
_SIZE_BANDWIDTH = 0.12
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

# Dead cells
_DYE_BANDWIDTH = 0.2
# How much brighter than nine tenths of the live cells a mode of dead cells is, and a lone dead cell.
_BRIGHTER, _FAR_BRIGHTER = 4, 12
_LIVE_QUANTILE = 0.9
_FEWEST_LIVE = 0.1
# Half of the cells in a valley are alive, so the cut lies this share of the way on to the dead cells' peak.
_PAST_VALLEY = 0.3
# Dying cells shrink, so a bright mode of larger cells is only more autofluorescent.
_LARGER, _SHRUNKEN = 1.25, 0.9
_BULKY = 1.5
_RARE = 0.0005
# Spillover is a fixed share of another dye. In its brightest events, that share varies less than this.
_BRIGHTEST_EVENTS, _FIXED_SHARE = 20, 0.15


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
    # These are counts within a radius, which an Index cannot give.
    radius = np.partition(cdist(own, own), _NEIGHBORS)[:, _NEIGHBORS]
    n_own = _NEIGHBORS * len(rows) / len(own)
    n_others = np.median(np.sum(cdist(others, own) <= radius, axis=0)) * len(signals) / len(others)
    return bool(n_own > share * (n_own + n_others))


def uniform_bright_events(signals: Floats, noise: float) -> Mask:
    """Flag tight, isolated clusters that are bright in nearly all channels of linear `signals`."""
    flagged = np.zeros(len(signals), bool)
    sample = np.arcsinh(signals[evenly(len(signals), 10_000)] / noise)
    sample = sample[np.isfinite(sample).all(axis=1)]
    if len(sample) < _FEWEST_BEADS:
        return flagged
    floor = np.quantile(sample, 0.1, axis=0).clip(np.arcsinh(1)) + _BEADS_BRIGHTER
    bright = sample[np.mean(sample > floor, axis=1) >= _BRIGHT_CHANNELS]
    for centre, radius in _tight_clusters(bright, sample):
        # Only those that are near in one channel need be measured in all.
        channel = centre.argmax()
        near = np.flatnonzero(signals[:, channel] > noise * np.sinh(centre[channel] - 2 * radius))
        flagged[near] |= _distances(np.arcsinh(signals[near] / noise), centre) < radius
    return flagged


def _tight_clusters(bright: Floats, sample: Floats) -> list[tuple[Floats, float]]:
    found = []
    while len(bright) >= _FEWEST_BEADS:
        seeds = bright[evenly(len(bright), _SEEDS)]
        near = cdist(seeds, bright) < 2 * _WIDEST * np.sqrt(bright.shape[1])
        members = bright[near[near.sum(axis=1).argmax()]]
        centre = np.median(members, axis=0)
        distances = _distances(sample, centre)
        width = float(np.median(_distances(members, centre)))
        radius = max(2 * width, _WIDEST)
        inside, around = np.sum(distances < radius), np.sum(distances < 1.5 * radius)
        if (
            width > _WIDEST
            or inside < _FEWEST_BEADS
            or around > _ISOLATED * inside
            or inside > len(sample) / 2
        ):
            break
        found.append((centre, radius))
        bright = bright[_distances(bright, centre) >= radius]
    return found


def _distances(points: Floats, centre: Floats) -> Floats:
    """Measure the root mean square difference over channels."""
    return np.sqrt(np.mean((points - centre) ** 2, axis=1))


def doped_events(metals: Floats, bare: Mask) -> Mask:
    """Of the events that hold all `metals` of a bead, flag those that are `bare` of any sign of a cell.

    Beads that stuck to a cell go too: they hold each metal in the amount that the bare beads do.
    """
    if bare.sum() < _FEWEST_BEADS:
        return bare
    logs = np.log(metals)
    beads = logs[bare][evenly(bare.sum(), 5_000)]
    stuck = ~bare & (np.abs(logs - np.median(beads, axis=0)) < OUTLIER_SDS * robust_sd(beads)).all(axis=1)
    # Few beads stick to a cell. Many such events are cells that are bright in these channels.
    return bare | stuck if stuck.sum() < bare.sum() else bare


def small_events(size: Floats, left: Mask, signals: Floats, noise: float) -> Mask:
    """Flag the far tail of `size`, and the fragments that lie beyond a dip below the cells.

    A fragment holds less of each marker than a cell. So a small event that outshines the cells in one of the
    linear `signals` is another type of cell, and among dim events the dip is easier to see.
    """
    rows = sampled_events(left, size, size=20_000)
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
    dip = deepest_dip(logs, below=-_SMALLER, stop=-np.log(2), bandwidth=_SIZE_BANDWIDTH)
    # Weakly stained cells are both small and dim, but they thin out quickly towards the smallest sizes.
    if np.sum(logs < -np.log(4)) < _HEAVY_TAIL * np.sum(logs < -np.log(2)):
        return np.array([dip, -np.inf])
    return np.array([dip, deepest_dip(logs[dim], below=-_SMALLER, stop=-_SMALLER, bandwidth=_SIZE_BANDWIDTH)])


def _smallest_cells(logs: Floats, totals: Floats) -> Mode:
    """Start from the largest common cells, and go down through the modes that are cells too."""
    modes = find_modes(logs, bandwidth=_SIZE_BANDWIDTH)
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


def dead_events(
    dye: Floats, left: Mask, noise: float, size: Floats | None = None, bulk: Floats | None = None
) -> Mask:
    """Flag the modes of a linear `dye` that lie far above the live cells, and the far tail.

    `noise` is the level below which the detector tells nothing apart. Live cells bind dye and fluoresce in
    proportion to their `bulk`, so bulky ones are allowed that much more.
    """
    rows = sampled_events(left, dye)
    if len(rows) == 0:
        return np.zeros(len(dye), bool)
    if bulk is not None and (typical := np.median(np.nan_to_num(bulk[rows]))) > 0:
        dye = dye / np.fmax(bulk / (_BULKY * float(typical)), 1)
    level = _dead_level(dye[rows], noise, None if size is None else np.nan_to_num(size[rows]))
    # Compensation spreads the cells that are bright in another dye as far above zero as below it.
    return dye > max(level, -float(np.quantile(dye[rows], _RARE)))


def _dead_level(dye: Floats, noise: float, size: Floats | None) -> float:
    scaled = np.arcsinh(dye.clip(0) / noise)
    modes = find_modes(scaled, bandwidth=_DYE_BANDWIDTH)
    for mode in modes[1:]:
        live = scaled < mode.start
        if live.mean() < _FEWEST_LIVE:
            continue
        contrast = noise * np.sinh(mode.peak) / max(noise, np.quantile(dye[live], _LIVE_QUANTILE))
        # That most of a sample is dead takes more evidence, since some dyes mark the live cells.
        few = live.mean() > 0.5
        if size is None:
            dead = contrast > (_BRIGHTER if few else _FAR_BRIGHTER)
        else:
            largest = (_LARGER if few else _SHRUNKEN) * np.median(size[live])
            dead = contrast > _BRIGHTER and np.median(size[mode.holds(scaled)]) < largest
        if dead:
            return float(noise * np.sinh(mode.start + _PAST_VALLEY * (mode.peak - mode.start)))
    return _FAR_BRIGHTER * max(noise, float(np.quantile(dye, _LIVE_QUANTILE)))


def without_spillover(dye: Floats, signals: Floats, noise: float) -> Floats:
    """Subtract what is a fixed share of another signal, where a matrix was missing or too weak."""
    rows = evenly(len(dye), 10_000)
    sample = signals[rows]
    if len(sample) <= _BRIGHTEST_EVENTS:
        return dye
    brightest = np.argpartition(-sample, _BRIGHTEST_EVENTS, axis=0)[:_BRIGHTEST_EVENTS]
    seen, source = dye[rows][brightest], np.take_along_axis(sample, brightest, axis=0)
    ratios = np.fmax(seen, noise) / np.fmax(source, noise)
    shares = np.median(ratios, axis=0)
    fixed = (robust_sd(np.log(ratios)) < _FIXED_SHARE) & (np.median(seen, axis=0) > 2 * noise) & (shares < 1)
    return dye - signals[:, fixed] @ shares[fixed] if fixed.any() else dye
