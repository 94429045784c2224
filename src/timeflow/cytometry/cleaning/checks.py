"""Find the events that are off scale, and the beads."""

import numpy as np
from scipy.spatial.distance import cdist

from timeflow.cytometry.cleaning.cuts import total
from timeflow.cytometry.cleaning.modes import OUTLIER_SDS, evenly, robust_sd
from timeflow.numerics.arrays import Floats, Ints, Mask

# Margin events
# Equal values stay this close through compensation and back, in 32 bits.
_ROUNDING = 2e-6
_LAST_STEP = 1 / 1024  # of the coarsest range
# A pile has this many times the events of the next values down, which mere ties do not.
_PILE, _NEXT_VALUES = 4, 3
_NEIGHBORS, _LANDMARKS, _SAMPLE = 10, 200, 5_000
_FOLD = 64
# Of cells that run off a scale, at least this many for each lie in its last tenth.
_TAIL = 0.05

# Beads
_FEWEST_BEADS = 10
# The brightness of beads varies less than this in each channel, on a log scale. That of cells varies more.
_WIDEST = 0.3
_ISOLATED = 1.1  # The events within one and a half radii of a cluster, over those within one.
_SEEDS = 24
# Beads are this much brighter than a channel's dimmest events, in this share of the channels.
_BEADS_BRIGHTER, _BRIGHT_CHANNELS = np.log(3), 0.8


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


def are_clumps(size: Floats, rows: Ints, signals: Floats) -> bool:
    """Tell whether the `rows` at the top of `size` lie beyond a gap, and hold several cells' dyes."""
    near = np.count_nonzero(size > 0.9 * size[rows[0]]) - len(rows)
    if near >= _TAIL * len(rows):
        return False
    own, usual = (signals[r][evenly(len(size[r]), _SAMPLE)] for r in (rows, slice(None)))
    return bool(np.median(total(own)) > 2 * np.median(total(usual)))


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
