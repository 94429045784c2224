"""Apply a tree of gates.

Each gate looks only at its parent's events, and each of its axes has a compensation of its own, as
Gating-ML 2.0 has it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

import numpy as np

from timeflow.numerics.arrays import Floats, Ints, Mask

GatePath: TypeAlias = tuple[str, ...]
"""A gate's ancestors, and then its name."""
OWN_MATRIX = "FCS"


@dataclass(frozen=True, eq=False)
class Spectra:
    """A `matrix` of `dyes` × `detectors`. Gates name the dyes."""

    dyes: list[str]
    detectors: list[str]
    matrix: Floats


Compensation: TypeAlias = Spectra | str | None
"""A matrix, or `OWN_MATRIX`, or none."""


@dataclass(frozen=True)
class Dimension:
    """An axis of a gate: a `scale` of one channel or of the two of a ratio, and the gate's limits on it."""

    channels: tuple[str, ...]
    compensation: Compensation
    scale: Callable[..., Floats] = np.asarray
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Region:
    """The events within the limits of the `dimensions` and in any `shape`, or those `outside`."""

    dimensions: Sequence[Dimension]
    shape: Callable[[Floats], Mask] | None = None
    outside: bool = False


@dataclass(frozen=True)
class Boolean:
    """The events in all of the `gates`, or in `any_of` them. Those with a true flag are negated."""

    gates: Sequence[tuple[GatePath, bool]]
    any_of: bool = False


Gates: TypeAlias = dict[GatePath, Region | Boolean | str]
"""Each gate, or why it cannot be applied."""


class GateTree:
    """One file's events in some gates. `signal` gives a channel's linear values after a compensation.

    A gate on the clock was drawn around one acquisition's faults. If the clock `is_open`, it removes nothing.
    """

    def __init__(
        self,
        gates: Gates,
        signal: Callable[[str, Compensation], Floats],
        n_events: int,
        is_clock: Callable[[str], bool],
        is_open: bool,
    ) -> None:
        self._signal, self._is_clock, self._is_open = signal, is_clock, is_open
        self._inside: dict[GatePath, Mask] = {(): np.ones(n_events, bool)}
        self.on_clock: set[GatePath] = set()
        faults = dict.fromkeys(gates, "It depends on itself, or on a gate that does.")
        order = TopologicalSorter({path: _needs(path, gate) for path, gate in gates.items()})
        with suppress(CycleError):  # The gates that are not behind the cycle still come.
            order.prepare()
        while ready := order.get_ready():
            for path in filter(gates.__contains__, ready):
                try:
                    self._inside[path] = self._events(path, gates[path])
                except ValueError as error:
                    faults[path] = str(error)
            order.done(*ready)
        self.members = {path: self._inside[path] for path in gates if path in self._inside}
        """The events of each gate that could be applied."""
        self.skipped = {path: fault for path, fault in faults.items() if path not in self._inside}

    def _events(self, path: GatePath, gate: Region | Boolean | str) -> Mask:
        if isinstance(gate, str):
            raise ValueError(gate)
        if lacking := [needed for needed in _needs(path, gate) if needed not in self._inside]:
            raise ValueError(f"It needs the gate {lacking[0][-1]!r}, which cannot be applied.")
        parent = self._inside[path[:-1]]
        if isinstance(gate, Boolean):
            return parent & self._combined(path, gate)
        dimensions = gate.dimensions
        untimed = [own for own in dimensions if not any(map(self._is_clock, own.channels))]
        if len(untimed) < len(dimensions):
            self.on_clock.add(path)
            if self._is_open and (gate.shape or gate.outside):
                return parent
            dimensions = untimed if self._is_open else dimensions
        rows, inside = np.flatnonzero(parent), np.zeros_like(parent)
        inside[rows] = self._within(dimensions, gate.shape, rows) != gate.outside
        return inside

    def _combined(self, path: GatePath, gate: Boolean) -> Mask:
        if all(used in self.on_clock for used, _ in gate.gates):
            self.on_clock.add(path)
        parts = [
            self._inside[()]
            if negated and self._is_open and used in self.on_clock
            else self._inside[used] != negated
            for used, negated in gate.gates
        ]
        return np.any(parts, axis=0) if gate.any_of else np.all(parts, axis=0)

    # A logarithm or ratio that does not exist lies in no gate.
    @np.errstate(divide="ignore", invalid="ignore")
    def _within(
        self, dimensions: Sequence[Dimension], shape: Callable[[Floats], Mask] | None, rows: Ints
    ) -> Mask:
        signals = [
            [self._signal(name, own.compensation)[rows] for name in own.channels] for own in dimensions
        ]
        inside = np.ones(len(rows), bool)
        if not len(rows):
            return inside
        places = [own.scale(*values) for own, values in zip(dimensions, signals, strict=True)]
        for own, values in zip(dimensions, places, strict=True):
            if own.low is not None:
                inside &= values >= own.low
            if own.high is not None:
                inside &= values < own.high
        return inside & shape(np.column_stack(places)) if shape else inside


def _needs(path: GatePath, gate: Region | Boolean | str) -> list[GatePath]:
    return [path[:-1], *(used for used, _ in (gate.gates if isinstance(gate, Boolean) else ()))]


def gate_titles(paths: Iterable[GatePath], spell: Callable[[str], str]) -> dict[GatePath, str]:
    """Name each gate, with as many of its ancestors as it takes to tell it from the others."""
    lengths = dict.fromkeys(paths, 1)
    while True:
        titles = {path: spell("/".join(path[-length:])) for path, length in lengths.items()}
        counts = Counter(titles.values())
        shared = [path for path, title in titles.items() if counts[title] > 1]
        if not shared:
            return titles
        if all(lengths[path] >= len(path) for path in shared):
            raise ValueError(f"Several gates would be named {titles[shared[0]]!r}. Rename one.")
        lengths |= {path: lengths[path] + 1 for path in shared}


def deepest_gates(members: Mapping[GatePath, Mask], n_events: int) -> Ints:
    """Give the number of each event's deepest gate, the first of them if several are as deep, or give −1."""
    deepest = np.full(n_events, -1)
    for number, path in sorted(enumerate(members), key=lambda gate: (len(gate[1]), -gate[0])):
        deepest[members[path]] = number
    return deepest
