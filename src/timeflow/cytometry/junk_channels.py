"""Which of a file's channels show each kind of junk."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from timeflow.cytometry import channels, dyes
from timeflow.cytometry.channels import Channel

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
