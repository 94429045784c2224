"""The kinds of junk, and the channels that show them on a flow cytometer and on a mass cytometer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from timeflow.numerics.arrays import Floats, Mask
from timeflow.panel import channels, dyes
from timeflow.panel.channels import Channel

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
    steering: tuple[Channel, ...] = ()  # the scatter that is among the features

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

    def signals_of(self, names: list[str]) -> Floats:
        """Lay out the markers as other files have them. Those that this one lacks are 0."""
        own = {marker.name: column for column, marker in enumerate(self.markers)}
        if list(own) == names:
            return self.signals
        columns = np.array([own.get(name, -1) for name in names])
        return np.where(columns < 0, 0, self.signals[:, columns])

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
