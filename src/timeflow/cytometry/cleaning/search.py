"""Run the checks on all files of a study, each on the events that the earlier ones have left."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from timeflow.cytometry.cleaning.checks import (
    are_clumps,
    doped_events,
    off_scale_population,
    saturated,
    uniform_bright_events,
)
from timeflow.cytometry.cleaning.cuts import Aggregates, Columns, Cut, Dead, DeadByMetal, Debris
from timeflow.cytometry.cleaning.doublets import FusedClouds, WidePulses, relative_clouds
from timeflow.cytometry.cleaning.junk import (
    BEAD,
    CERIUM,
    DEAD,
    DEBRIS,
    DOUBLET,
    MARGIN,
    REASONS,
    UNSTABLE,
    Acquisition,
    isotope_mass,
)
from timeflow.cytometry.cleaning.modes import FEWEST_EVENTS, evenly, sampled_events
from timeflow.cytometry.cleaning.pooling import Measured, shared_cuts
from timeflow.cytometry.cleaning.stability import unstable_events
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.panel.channels import Channel

# The isotopes that are read to find each kind of bead: EQ Four, EQ Six, and the older beta beads.
_BEAD_MASSES = ((140, 151, 153, 165, 175), (89, 115, 140, 159, 175, 209), (139, 141, 159, 169, 175))
# Beads also show in their metals' other isotopes, and in cerium's oxide.
_BEAD_SIDE_MASSES = (113, 142, 156, 176)
# A clock has many ticks. The hours of a time course do not.
_FEWEST_TICKS = 30
_EVEN_BEAT = 0.1
# Saturated events are kept if they are this share of their type of cell. Clumps resemble each other too.
_OFF_SCALE_MARKER, _OFF_SCALE_SCATTER = 0.25, 0.9
_BEAD_COUNTS = 50.0  # of each metal; fresh beads give over a thousand
# With fewer, a cell can be positive for all of them.
_FEWEST_BEAD_METALS, _FEWEST_BEAD_DYES = 3, 5
_BARE = 1 / 8  # of what a cell has
_KINDS: dict[str, type[Cut]] = {
    kind.__name__: kind for kind in (Aggregates, Debris, Dead, DeadByMetal, WidePulses, FusedClouds)
}


@dataclass
class Learned:
    """A study's `cuts`, the `markers` that they read, and the channels in which cells are `off_scale`."""

    markers: list[str] = field(default_factory=list)
    off_scale: list[str] = field(default_factory=list)
    cuts: dict[str, Cut] = field(default_factory=dict)

    def to_uns(self) -> dict[str, Any]:
        """Make arrays of all numbers, since JSON has no infinity."""
        cuts = {
            name: {key: np.array([value]) for key, value in vars(cut).items()}
            for name, cut in self.cuts.items()
        }
        return {"markers": self.markers, "off_scale": self.off_scale, "cuts": cuts}

    @classmethod
    def from_uns(cls, stored: Mapping[str, Any]) -> Self:
        """Read what :meth:`to_uns` wrote. Earlier releases stored nothing."""
        cuts = {
            name: _KINDS[name](**{key: value[0] for key, value in own.items()})
            for name, own in stored.get("cuts", {}).items()
        }
        markers, off_scale = (list(map(str, stored.get(key, []))) for key in ("markers", "off_scale"))
        return cls(markers, off_scale, cuts)


@dataclass
class Verdict:
    """What each check has `found` among some `events`, with which `cuts`, and which were their `own`."""

    events: Acquisition
    left: Mask
    found: dict[str, Mask] = field(default_factory=dict)
    cuts: dict[str, Cut] = field(default_factory=dict)
    own: list[str] = field(default_factory=list)

    def note(self, reason: str, flagged: Mask | None) -> None:
        """Add to the junk, unless the check could not be made."""
        if flagged is not None:
            self.found[reason] = flagged | self.found[reason] if reason in self.found else flagged
            self.left &= ~flagged

    @property
    def codes(self) -> Ints:
        """Each event's position in ``(PASS, *REASONS)``."""
        codes = np.zeros(len(self.events), np.int8)
        for reason in sorted(self.found, key=REASONS.index, reverse=True):
            codes[np.flatnonzero(self.found[reason])] = 1 + REASONS.index(reason)
        return codes


def cut_channels(events: Acquisition) -> dict[str, Channel]:
    """Give the channel in which one number can say what is debris, what is dead and what is a doublet."""
    roles = events.roles
    channels = {
        DEBRIS: roles.size,
        DEAD: None if events.viability is None else roles.viability,
        DOUBLET: roles.width,
    }
    return {reason: channel for reason, channel in channels.items() if channel}


# Broken floats fail every comparison, and pass.
@np.errstate(all="ignore")
def find_junk(
    files: Sequence[Acquisition],
    reasons: Collection[str] = REASONS,
    given: Sequence[Mapping[str, float]] = (),
    learned: Learned | None = None,
) -> list[Verdict]:
    """Run the checks for those of the `reasons` that the files have the channels for.

    For each file, a level in some of its :func:`cut_channels` may be `given`. What has been `learned` before
    is used, and what it lacks is added to it.
    """
    learned = learned or Learned()
    learned.markers = learned.markers or list(dict.fromkeys(c.name for file in files for c in file.markers))
    verdicts = [Verdict(events, np.ones(len(events), bool)) for events in files]
    # A clog and a spoonful of beads are mishaps of one tube.
    for verdict in verdicts:
        for reason, check in ((UNSTABLE, _unstable), (BEAD, _beads)):
            if reason in reasons and len(verdict.events) >= FEWEST_EVENTS:
                verdict.note(reason, check(verdict.events))
    if MARGIN in reasons:
        _margins(verdicts, learned.off_scale)
    for reason, kind, read in _CUTS:
        if reason in reasons:
            open_ = [v for i, v in enumerate(verdicts) if not (given and reason in given[i])]
            _cut(open_, reason, kind, read, learned)
        for verdict, levels in zip(verdicts, given, strict=False):
            if reason in levels:
                verdict.note(reason, _beyond(verdict.events, reason, levels[reason]))
    return verdicts


def _beyond(events: Acquisition, reason: str, level: float) -> Mask:
    values = events.viability if reason == DEAD else events[cut_channels(events)[reason]]
    assert values is not None
    return values < level if reason == DEBRIS else values > level


Reader = Callable[[Acquisition, Floats, Mask], tuple[Columns, int] | None]
"""From a file, its markers and the events left, give a cut's columns, and how many of them must be finite."""


def _cut(verdicts: list[Verdict], reason: str, kind: type[Cut], read: Reader, learned: Learned) -> None:
    """Apply one `kind` of cut to the files that have its channels."""
    judged, files = [], []
    for verdict in verdicts:
        if found := read(verdict.events, verdict.events.signals_of(learned.markers), verdict.left):
            columns, n_finite = found
            judged.append(verdict)
            rows = sampled_events(verdict.left, *columns[:n_finite], size=kind.most_events)
            files.append(Measured(columns, rows, verdict.events.noise))
    cuts = shared_cuts(kind, files, learned.cuts.get(kind.__name__))
    takers = Counter(map(id, cuts))
    if usual := max(filter(None, cuts), key=lambda cut: takers[id(cut)], default=None):
        usual = learned.cuts.setdefault(kind.__name__, usual)
    for verdict, file, cut in zip(judged, files, cuts, strict=True):
        if cut is not None:
            verdict.cuts[reason] = cut
            verdict.note(reason, cut.flag(file.columns))
            verdict.own += [reason] * (cut is not usual)


def _for_aggregates(events: Acquisition, signals: Floats, left: Mask) -> tuple[Columns, int] | None:
    return ((signals,), 0) if events.linear and not events.mass else None


def _for_debris(events: Acquisition, signals: Floats, left: Mask) -> tuple[Columns, int] | None:
    return None if (size := events[events.roles.size]) is None else ((size, signals), 1)


def _for_dead(events: Acquisition, signals: Floats, left: Mask) -> tuple[Columns, int] | None:
    if events.mass or (dye := events.viability) is None:
        return None
    size, side = events[events.roles.size], events[events.roles.granularity]
    size = np.full_like(dye, np.nan) if size is None else size
    side = np.ones_like(dye) if side is None else side
    unmixed = events.linear and not events.spilled
    return (dye, size, side, signals if unmixed else np.broadcast_to(np.float32(0), signals.shape)), 1


def _for_dead_by_metal(events: Acquisition, signals: Floats, left: Mask) -> tuple[Columns, int] | None:
    if not events.mass or (dye := events.viability) is None:
        return None
    unknown = np.broadcast_to(np.float32(np.nan), len(dye))
    return (dye, unknown, unknown, signals[:, :0]), 1


def _for_pulses(events: Acquisition, signals: Floats, left: Mask) -> tuple[Columns, int] | None:
    return events.pulse and (events.pulse, 2)


def _for_clouds(events: Acquisition, signals: Floats, left: Mask) -> tuple[Columns, int] | None:
    dna, length = events[events.roles.size], events[events.roles.width]
    if not (events.mass and events.linear) or dna is None or length is None:
        return None
    clouds = relative_clouds(dna, length, left)
    return clouds and ((*clouds, signals), 2)


_CUTS: tuple[tuple[str, type[Cut], Reader], ...] = (
    (MARGIN, Aggregates, _for_aggregates),
    (DEAD, Dead, _for_dead),
    (DEAD, DeadByMetal, _for_dead_by_metal),
    # Dead cells shrink, and would hide where debris ends.
    (DEBRIS, Debris, _for_debris),
    (DOUBLET, WidePulses, _for_pulses),
    (DOUBLET, FusedClouds, _for_clouds),
)


def _margins(verdicts: list[Verdict], off_scale: list[str]) -> None:
    """Flag the events at the top of a range, except in channels whose largest pile is of cells."""
    piles = [_piles(verdict.events) for verdict in verdicts]
    found = [
        (verdict.events, channel, rows)
        for verdict, own in zip(verdicts, piles, strict=True)
        for channel, rows in (own or {}).items()
        if len(rows) and channel.name not in off_scale
    ]
    largest = {pile[1].name: pile for pile in sorted(found, key=lambda pile: len(pile[2]))}
    off_scale += [name for name, pile in largest.items() if _are_cells(*pile)]
    for verdict, own in zip(verdicts, piles, strict=True):
        if own is not None:
            flagged = np.zeros(len(verdict.events), bool)
            for channel, rows in own.items():
                flagged[rows] |= channel.name not in off_scale
            verdict.note(MARGIN, flagged)


def _piles(events: Acquisition) -> dict[Channel, Ints] | None:
    """List the saturated events of the channels that order cells, and of forward scatter, for clumps."""
    if events.mass:
        return {}  # Counts of ions have no top of their range.
    scatter = [c for c in (events.roles.size, *events.steering) if c and c in events.others]
    piles = {channel: saturated(events.others[channel][:, None], events.top)[0] for channel in scatter}
    if events.linear and not events.clipped:
        piles |= zip(events.markers, saturated(events.signals, events.top), strict=True)
    return piles or None


def _are_cells(events: Acquisition, channel: Channel, rows: Ints) -> bool:
    """Scatter that orders no cells may run off its scale. Elsewhere, only a whole type of cell may."""
    values, is_scatter = events.columns[channel], channel in events.others
    if is_scatter and channel not in events.steering and not are_clumps(values, rows, events.signals):
        return True
    share = _OFF_SCALE_SCATTER if is_scatter else _OFF_SCALE_MARKER
    return events.linear and off_scale_population(
        values, rows, events.signals, events.untouched_by(channel), noise=events.noise, share=share
    )


def _unstable(events: Acquisition) -> Mask | None:
    time = events[events.roles.time]
    if time is None or len(np.unique(time[evenly(len(time), 1_000)])) < _FEWEST_TICKS:
        return None
    # Cells arrive at random, so an even beat is a row number that a program made up, in rows of any order.
    if np.ptp(beats := np.diff(time[:1_000])) < _EVEN_BEAT * np.abs(beats).mean():
        return None
    witnesses = [events.others[c] for c in (events.roles.size, events.roles.granularity) if c]
    return unstable_events(time, events.signals, witnesses) if np.isfinite(time).all() else None


def _beads(events: Acquisition) -> Mask | None:
    if not events.linear:
        return None
    if events.mass:
        return _metal_beads(events)
    enough = len(events.markers) >= _FEWEST_BEAD_DYES
    return uniform_bright_events(events.signals, events.noise) if enough else None


def _metal_beads(events: Acquisition) -> Mask | None:
    by_mass = {isotope_mass(channel): column for channel, column in events.columns.items()}
    flagged = None
    for masses in _BEAD_MASSES:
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
    other = np.array([isotope_mass(marker) not in masses + _BEAD_SIDE_MASSES for marker in events.markers])
    brightest = events.signals[rows][:, other].max(axis=1) if other.any() else np.inf
    return brightest < _BARE * metals.min(axis=1)
