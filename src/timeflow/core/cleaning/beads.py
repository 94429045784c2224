"""Find calibration and counting beads: particles that are all alike."""

import numpy as np
from scipy.spatial.distance import cdist

from timeflow.core.arrays import Floats, Mask
from timeflow.core.cleaning.modes import OUTLIER_SDS, evenly, robust_sd

_FEWEST_BEADS = 10
# The brightness of beads varies less than this in each channel, on a log scale. That of cells varies more.
_WIDEST = 0.3
_ISOLATED = 1.1  # The events within one and a half radii of a cluster, over those within one.
_SEEDS = 24
# Beads are this much brighter than a channel's dimmest events, in this share of the channels.
_BRIGHTER, _BRIGHT_CHANNELS = np.log(3), 0.8


def uniform_bright_events(signals: Floats, noise: float) -> Mask:
    """Flag tight, isolated clusters that are bright in nearly all channels of linear `signals`."""
    flagged = np.zeros(len(signals), bool)
    sample = np.arcsinh(signals[evenly(len(signals), 10_000)] / noise)
    sample = sample[np.isfinite(sample).all(axis=1)]
    if len(sample) < _FEWEST_BEADS:
        return flagged
    floor = np.quantile(sample, 0.1, axis=0).clip(np.arcsinh(1)) + _BRIGHTER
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
