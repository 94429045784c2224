"""What junk looks like on a flow cytometer and on a mass cytometer, and which channels show it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from timeflow.cytometry.cleaning.checks import (
    dead_events,
    doped_events,
    off_scale_population,
    saturated,
    small_events,
    uniform_bright_events,
    without_spillover,
)
from timeflow.cytometry.cleaning.doublets import fused_clouds, wide_pulses
from timeflow.cytometry.cleaning.modes import evenly
from timeflow.cytometry.cleaning.stability import unstable_events
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.panel import channels, dyes
from timeflow.panel.channels import Channel

# The isotopes that are read to find each kind of bead: EQ Four, EQ Six, and the older beta beads.
BEAD_MASSES = ((140, 151, 153, 165, 175), (89, 115, 140, 159, 175, 209), (139, 141, 159, 169, 175))
# Beads also show in their metals' other isotopes, and in cerium's oxide.
BEAD_SIDE_MASSES = (113, 142, 156, 176)
CERIUM = 140  # Panels leave it free for the beads.
_CISPLATIN = 195
_FORWARD = re.compile(r"(?<![a-z])(?:fsc|fs(?![a-z])|forward)", re.IGNORECASE)
_BEADS = re.compile(r"(?:eq\W?)?beads?\d?", re.IGNORECASE)
# Unlike Hoechst and DRAQ5, it stays out of live cells.
_IMPERMEANT_DNA_DYE = "dapi"
# Background: in ion counts, and as a share of a flow cytometer's range (150 of 18 bits).
_MASS_NOISE = 10.0
_FLOW_NOISE = 150 / 2**18
# At the top of the range, a smaller share of a dye is lost in another detector's background.
_NO_SPILL = 1e-3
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


@dataclass(frozen=True)
class JunkChannels:
    """The channel that each check reads, or None where the file has none."""

    time: Channel | None = None
    size: Channel | None = None  # forward scatter, or a mass cytometer's DNA
    granularity: Channel | None = None
    area: Channel | None = None
    height: Channel | None = None
    width: Channel | None = None  # or a mass cytometer's event length
    viability: Channel | None = None


def flow_channels(panel: Sequence[Channel]) -> JunkChannels:
    """Assign the channels of a flow cytometer."""
    scatter = [c for c in _of_kind(panel, channels.SCATTER) if not dyes.split_measure(c.detector)[2]]
    forward = [c for c in scatter if _FORWARD.search(f"{c.detector} {c.name}")]
    forward_pulse, side_pulse = _pulse(forward), _pulse([c for c in scatter if c not in forward])
    pulse = next((one for one in (forward_pulse, side_pulse) if len(one) > 1), {})
    dna = [
        c for c in _of_kind(panel, channels.DNA) if _IMPERMEANT_DNA_DYE in f"{c.detector} {c.name}".lower()
    ]
    return JunkChannels(
        time=next(iter(_of_kind(panel, channels.TIME)), None),
        size=_amount(forward_pulse),
        granularity=_amount(side_pulse),
        area=pulse.get(dyes.AREA, pulse.get("")),
        height=pulse.get(dyes.HEIGHT),
        width=pulse.get(dyes.WIDTH),
        viability=_amount(_pulse(_of_kind(panel, channels.VIABILITY) or dna)),
    )


def mass_channels(panel: Sequence[Channel]) -> JunkChannels:
    """Assign the channels of a mass cytometer. Cisplatin is often left without a name."""
    unnamed = {isotope_mass(c): c for c in _of_kind(panel, channels.UNSTAINED)}
    return JunkChannels(
        time=next(iter(_of_kind(panel, channels.TIME)), None),
        size=min(
            _of_kind(panel, channels.DNA), key=lambda c: isotope_mass(c) not in dyes.IRIDIUM, default=None
        ),
        width=next((c for c in _of_kind(panel, channels.PULSE) if "length" in c.detector.lower()), None),
        viability=next(iter(_of_kind(panel, channels.VIABILITY)), unnamed.get(_CISPLATIN)),
    )


def isotope_mass(channel: Channel) -> int | None:
    """Give a channel's mass. One that is only called "Beads" is cerium."""
    mass = dyes.isotope_mass(channel.detector) or dyes.isotope_mass(channel.name)
    return mass or (CERIUM if _BEADS.fullmatch(channel.name) else None)


def _of_kind(panel: Sequence[Channel], kind: str) -> list[Channel]:
    return [channel for channel in panel if channel.kind == kind]


def _pulse(group: Sequence[Channel]) -> dict[str, Channel]:
    """Find the measures of the first detector in a group."""
    parts = {channel: dyes.split_measure(channel.detector)[:2] for channel in group}
    return {measure: c for c, (base, measure) in reversed(parts.items()) if base == parts[group[0]][0]}


def _amount(pulse: dict[str, Channel]) -> Channel | None:
    return pulse.get(dyes.AREA) or pulse.get("") or pulse.get(dyes.HEIGHT)


@dataclass(frozen=True)
class Acquisition:
    """The markers in one matrix, and those other channels whose values are linear."""

    mass: bool
    markers: list[Channel]
    signals: Floats  # events × markers
    linear: bool  # whether the signals are
    others: Mapping[Channel, Floats]
    top: float  # of a flow cytometer's range
    # The channels that still spill into each other, and by how much, if that is known.
    spilled: tuple[Channel, ...] = ()
    spillover: Floats | None = None
    clipped: bool = False  # whether scaling has piled up the signals' extremes

    def __len__(self) -> int:
        return len(self.signals)

    def __getitem__(self, channel: Channel | None) -> Floats | None:
        return self.columns.get(channel) if channel else None

    @cached_property
    def columns(self) -> dict[Channel, Floats]:
        """Every channel's values."""
        return dict(zip(self.markers, self.signals.T, strict=True)) | dict(self.others)

    @cached_property
    def roles(self) -> JunkChannels:
        """The channel that each check reads."""
        return (mass_channels if self.mass else flow_channels)(list(self.others))

    @property
    def noise(self) -> float:
        """The level of the background in a linear signal."""
        return _MASS_NOISE if self.mass else _FLOW_NOISE * self.top

    @cached_property
    def pulse(self) -> tuple[Floats, Floats] | None:
        """The height and the width of a flow cytometer's scatter pulses."""
        area, height, width = (self[c] for c in (self.roles.area, self.roles.height, self.roles.width))
        with np.errstate(divide="ignore", invalid="ignore"):
            if area is not None and height is not None:
                return height, area / height
            if area is not None and width is not None:
                return area / width, width
        return None if height is None or width is None else (height, width)

    @cached_property
    def viability(self) -> Floats | None:
        """The viability dye, compensated. None if there is none, or if it cannot be compensated."""
        if self.roles.viability not in self.spilled:
            return self[self.roles.viability]
        if self.spillover is None or not self.linear:
            return None
        column = np.linalg.inv(self.spillover)[:, self.spilled.index(self.roles.viability)]
        weights = dict(zip(self.spilled, column.astype(np.float32), strict=True))
        of_markers = self.signals @ np.array([weights.get(c, 0) for c in self.markers], np.float32)
        return sum((self.others[c] * weights[c] for c in self.others if c in weights), of_markers)

    def untouched_by(self, channel: Channel) -> Mask:
        """Tell which other markers see none of this channel's dye."""
        touched = {channel}
        if channel in self.spilled:
            if self.spillover is None:
                touched.update(self.spilled)
            else:
                touched.update(
                    compress(self.spilled, self.spillover[self.spilled.index(channel)] > _NO_SPILL)
                )
        return np.array([marker not in touched for marker in self.markers], bool)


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
