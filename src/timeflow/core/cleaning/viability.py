"""Find the cells that took up a viability dye."""

import numpy as np

from timeflow.core.arrays import Floats, Mask
from timeflow.core.cleaning.modes import evenly, find_modes, robust_sd, sampled

_BANDWIDTH = 0.2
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


def dead_events(
    dye: Floats, left: Mask, noise: float, size: Floats | None = None, bulk: Floats | None = None
) -> Mask:
    """Flag the modes of a linear `dye` that lie far above the live cells, and the far tail.

    `noise` is the level below which the detector tells nothing apart. Live cells bind dye and fluoresce in
    proportion to their `bulk`, so bulky ones are allowed that much more.
    """
    rows = sampled(left, dye)
    if len(rows) == 0:
        return np.zeros(len(dye), bool)
    if bulk is not None and (typical := np.median(np.nan_to_num(bulk[rows]))) > 0:
        dye = dye / np.fmax(bulk / (_BULKY * float(typical)), 1)
    level = _dead_level(dye[rows], noise, None if size is None else np.nan_to_num(size[rows]))
    # Compensation spreads the cells that are bright in another dye as far above zero as below it.
    return dye > max(level, -float(np.quantile(dye[rows], _RARE)))


def _dead_level(dye: Floats, noise: float, size: Floats | None) -> float:
    scaled = np.arcsinh(dye.clip(0) / noise)
    modes = find_modes(scaled, bandwidth=_BANDWIDTH)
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
