"""What junk looks like on a flow cytometer and on a mass cytometer."""

from collections.abc import Collection, Mapping

import numpy as np

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.cleaning.beads import doped_events, uniform_bright_events
from timeflow.core.cleaning.debris import small_events
from timeflow.core.cleaning.doublets import fused_clouds, wide_pulses
from timeflow.core.cleaning.margins import off_scale_population, saturated
from timeflow.core.cleaning.modes import evenly
from timeflow.core.cleaning.stability import unstable_events
from timeflow.core.cleaning.viability import dead_events, without_spillover
from timeflow.cytometry.acquisition import Acquisition
from timeflow.cytometry.junk_channels import BEAD_MASSES, BEAD_SIDE_MASSES, CERIUM, isotope_mass

PASS = "pass"
# An event that fails several checks has the first of them as its reason.
REASONS = UNSTABLE, BEAD, MARGIN, DEAD, DEBRIS, DOUBLET = (
    "unstable flow",
    "bead",
    "margin",
    "dead",
    "debris",
    "doublet",
)

# Fewer events show no distribution to judge one of them by.
_FEWEST_EVENTS = 50
# A clock has many ticks. The hours of a time course do not.
_FEWEST_TICKS = 30
_EVEN_BEAT = 0.1
# Saturated events are kept if they are this share of their type of cell. Clumps resemble each other too.
_OFF_SCALE_MARKER, _OFF_SCALE_SCATTER = 0.25, 0.9
_BEAD_COUNTS = 50.0  # of each metal; fresh beads give over a thousand
# With fewer, a cell can be positive for all of them.
_FEWEST_BEAD_METALS, _FEWEST_BEAD_DYES = 3, 5
_BARE = 1 / 8  # of what a cell has


# Broken floats fail every comparison, and pass.
@np.errstate(all="ignore")
def find_junk(events: Acquisition, reasons: Collection[str] = REASONS) -> dict[str, Mask]:
    """Run the checks for those of the `reasons` that the file has the channels for."""
    found: dict[str, Mask] = {}
    for reason, check in _CHECKS:
        # Each check learns what a cell is from the events that the other checks have left.
        left = np.ones(len(events), bool)
        for other in found.keys() - {reason}:
            left &= ~found[other]
        wanted = reason in reasons and np.count_nonzero(left) >= _FEWEST_EVENTS
        if wanted and (flagged := check(events, left)) is not None:
            found[reason] = flagged | found[reason] if reason in found else flagged
    return found


def reason_codes(found: Mapping[str, Mask], n_events: int) -> Ints:
    """Give each event its position in ``(PASS, *REASONS)``."""
    codes = np.zeros(n_events, np.int8)
    for reason in sorted(found, key=REASONS.index, reverse=True):
        codes[np.flatnonzero(found[reason])] = 1 + REASONS.index(reason)
    return codes


def _unstable(events: Acquisition, left: Mask) -> Mask | None:
    time = events[events.roles.time]
    if time is None or len(np.unique(time[evenly(len(time), 1_000)])) < _FEWEST_TICKS:
        return None
    # Cells arrive at random, so an even beat is a row number that a program made up, in rows of any order.
    if np.ptp(beats := np.diff(time[:1_000])) < _EVEN_BEAT * np.abs(beats).mean():
        return None
    witnesses = [events.others[c] for c in (events.roles.size, events.roles.granularity) if c]
    return unstable_events(time, events.signals, witnesses) if np.isfinite(time).all() else None


def _beads(events: Acquisition, left: Mask) -> Mask | None:
    if not events.linear:
        return None
    if events.mass:
        return _metal_beads(events)
    enough = len(events.markers) >= _FEWEST_BEAD_DYES
    return uniform_bright_events(events.signals, events.noise) if enough else None


def _metal_beads(events: Acquisition) -> Mask | None:
    by_mass = {isotope_mass(channel): column for channel, column in events.columns.items()}
    flagged = None
    for masses in BEAD_MASSES:
        present = [by_mass[mass] for mass in masses if mass in by_mass]
        if len(present) >= _FEWEST_BEAD_METALS or (CERIUM in masses and CERIUM in by_mass):
            rows = np.flatnonzero(present[-1] > _BEAD_COUNTS)
            rows = rows[np.logical_and.reduce([column[rows] > _BEAD_COUNTS for column in present])]
            metals = np.column_stack([column[rows] for column in present])
            flagged = np.zeros(len(events), bool) if flagged is None else flagged
            flagged[rows] |= doped_events(metals, _bare(events, rows, masses, metals))
    return flagged


def _bare(events: Acquisition, rows: Ints, masses: tuple[int, ...], metals: Floats) -> Mask:
    """Tell which events show no sign of a cell: hardly any DNA, or without that channel, any other marker."""
    if (dna := events[events.roles.size]) is not None:
        return dna[rows] < np.fmax(
            events.noise, _BARE * np.quantile(np.nan_to_num(dna[evenly(len(dna))]), 0.9)
        )
    other = np.array([isotope_mass(marker) not in masses + BEAD_SIDE_MASSES for marker in events.markers])
    brightest = events.signals[rows][:, other].max(axis=1) if other.any() else np.inf
    return brightest < _BARE * metals.min(axis=1)


def _margins(events: Acquisition, left: Mask) -> Mask | None:
    scatter = [channel for channel in (events.roles.size, events.roles.granularity) if channel]
    if events.mass:
        return np.zeros(len(events), bool)  # Counts of ions have no top of their range.
    if not (scatter or (events.linear and not events.clipped)):
        return None
    full = {channel: saturated(events.others[channel][:, None], events.top)[0] for channel in scatter}
    if events.linear and not events.clipped:
        full |= zip(events.markers, saturated(events.signals, events.top), strict=True)
    n_full = np.bincount(np.concatenate(list(full.values())), minlength=len(events))
    flagged = n_full > 0
    for channel, rows in full.items() if events.linear else ():
        share = _OFF_SCALE_SCATTER if channel in scatter else _OFF_SCALE_MARKER
        rows, phenotype = rows[n_full[rows] == 1], events.untouched_by(channel)
        flagged[rows] = not off_scale_population(
            events.columns[channel], rows, events.signals, phenotype, noise=events.noise, share=share
        )
    return flagged


def _debris(events: Acquisition, left: Mask) -> Mask | None:
    if (size := events[events.roles.size]) is None:
        return None
    return small_events(size, left, events.signals, events.noise if events.linear else 0)


def _dead(events: Acquisition, left: Mask) -> Mask | None:
    if (dye := events.viability) is None:
        return None
    if events.mass:
        return dead_events(dye, left, events.noise)
    size, side = events[events.roles.size], events[events.roles.granularity]
    if events.linear and not events.spilled:
        dye = without_spillover(dye, events.signals, events.noise)
    return dead_events(dye, left, events.noise, size, size if size is None or side is None else size * side)


def _doublets(events: Acquisition, left: Mask) -> Mask | None:
    if not events.mass:
        return events.pulse and wide_pulses(*events.pulse, left)
    dna, length = events[events.roles.size], events[events.roles.width]
    if dna is None or length is None or not events.linear:
        return None
    return fused_clouds(dna, length, left, events.signals, events.noise)


# Debris hides which cells are alive, and shrunken dead cells hide where debris ends, so debris comes twice.
_CHECKS = (
    (UNSTABLE, _unstable),
    (BEAD, _beads),
    (MARGIN, _margins),
    (DEBRIS, _debris),
    (DEAD, _dead),
    (DEBRIS, _debris),
    (DOUBLET, _doublets),
)
