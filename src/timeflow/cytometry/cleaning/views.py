"""The pairs of channels in which a cytometrist would look for each kind of junk."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from timeflow.cytometry.cleaning.junk import BEAD, REASONS, UNSTABLE, Acquisition
from timeflow.cytometry.cleaning.modes import evenly
from timeflow.numerics.arrays import Floats, Ints
from timeflow.panel.channels import Channel


@dataclass(frozen=True)
class Biplot:
    """Some events on two axes, with their reasons' `codes`. An axis without a cofactor is linear."""

    title: str
    x: str
    y: str
    x_cofactor: float
    y_cofactor: float
    points: Floats
    codes: Ints


@dataclass(frozen=True)
class _Axis:
    name: str
    values: Floats
    cofactor: float = 0.0


def junk_views(events: Acquisition, codes: Ints, n_shown: int) -> list[Biplot]:
    """Sample the events in each view that the file has the channels for."""
    rows = evenly(len(events), n_shown)
    return [
        Biplot(
            title,
            x.name,
            y.name,
            x.cofactor,
            y.cofactor,
            np.array([x.values, y.values], np.float32).T,
            codes[rows],
        )
        for title, x, y in _pairs(events, codes[rows], rows)
        if x and y
    ]


def _pairs(events: Acquisition, codes: Ints, rows: slice) -> Iterator[tuple[str, _Axis | None, _Axis | None]]:
    def axis(channel: Channel | None, cofactor: float = 0.0) -> _Axis | None:
        return _Axis(channel.name, events.columns[channel][rows], cofactor) if channel else None

    roles, noise = events.roles, events.noise if events.linear else 0.0
    size = axis(roles.size, events.noise if events.mass else 0.0)
    marker = axis(_telling(events, rows, codes == 1 + REASONS.index(UNSTABLE)), noise)
    yield "Flow", axis(roles.time), marker
    yield "Size", size, axis(roles.width if events.mass else roles.granularity)
    if events.pulse and not events.mass:
        first, second = [c for c in (roles.area, roles.height, roles.width) if c][:2]
        yield "Pulse", axis(first), axis(second)
    if roles.viability and events.viability is not None:
        yield "Viability", size or marker, _Axis(roles.viability.name, events.viability[rows], events.noise)
    if (beads := codes == 1 + REASONS.index(BEAD)).any():
        yield "Beads", size or marker, axis(_telling(events, rows, beads, brighter=True), noise)


def _telling(events: Acquisition, rows: slice, flagged: np.ndarray, *, brighter: bool = False) -> Channel:
    """Choose the marker in which some events differ most from the others, or else the brightest."""
    signals = np.nan_to_num(
        np.arcsinh(events.signals[rows] / (events.noise if events.linear else 1)), posinf=0, neginf=0
    )
    if flagged.all() or not flagged.any():
        return events.markers[signals.mean(axis=0).argmax()]
    shift = (signals[flagged].mean(axis=0) - signals[~flagged].mean(axis=0)) / (signals.std(axis=0) + 0.1)
    return events.markers[(shift if brighter else np.abs(shift)).argmax()]
