"""The pairs of channels in which a cytometrist would look for each kind of junk."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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


def junk_views(events: Acquisition, codes: Ints, n_shown: int) -> Iterator[Biplot]:
    """Sample the events in each view that the file has the channels for."""
    rows, roles = evenly(len(events), n_shown), events.roles
    codes, beads = codes[rows], codes[rows] == 1 + REASONS.index(BEAD)
    marker = _telling(events, rows, codes == 1 + REASONS.index(UNSTABLE))
    pulse = [*filter(None, (roles.area, roles.height, roles.width)), None, None]
    pairs = {
        "Flow": (roles.time, marker),
        "Size": (roles.size, roles.width if events.mass else roles.granularity),
        "Pulse": (None if events.mass else pulse[0], pulse[1]),
        "Viability": (roles.size or marker, None if events.viability is None else roles.viability),
        "Beads": (
            roles.size or marker,
            _telling(events, rows, beads, brighter=True) if beads.any() else None,
        ),
    }
    cofactors: dict[Any, float] = dict.fromkeys(events.markers, events.noise * events.linear)
    cofactors |= {roles.size: events.noise * events.mass, roles.viability: events.noise}
    columns: dict[Any, Any] = {**events.columns, roles.viability: events.viability}
    for title, (x, y) in pairs.items():
        if x and y:
            points = np.array([columns[x][rows], columns[y][rows]], np.float32).T
            yield Biplot(title, x.name, y.name, cofactors.get(x, 0.0), cofactors.get(y, 0.0), points, codes)


def _telling(events: Acquisition, rows: slice, flagged: np.ndarray, *, brighter: bool = False) -> Channel:
    """Choose the marker in which some events differ most from the others, or else the brightest."""
    signals = np.nan_to_num(
        np.arcsinh(events.signals[rows] / (events.noise if events.linear else 1)), posinf=0, neginf=0
    )
    if flagged.all() or not flagged.any():
        return events.markers[signals.mean(axis=0).argmax()]
    shift = (signals[flagged].mean(axis=0) - signals[~flagged].mean(axis=0)) / (signals.std(axis=0) + 0.1)
    return events.markers[(shift if brighter else np.abs(shift)).argmax()]
