"""Apply a tree of gates, as FlowKit reads it from Gating-ML 2.0 or a FlowJo workspace.

FlowKit's shapes and axes are used as they are. The tree is walked here, so that each gate looks only at its
parent's events, and each of its axes has a compensation of its own, as the standard has it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import Floats, Ints, Mask

GatePath: TypeAlias = tuple[str, ...]
"""A gate's ancestors, and then its name."""
Signal: TypeAlias = Callable[[str, Any], Floats]
"""Gives a channel's linear values after a compensation: None, `OWN_MATRIX`, or a FlowKit matrix."""

OWN_MATRIX = "FCS"


class GateTree:
    """One file's events in the gates of a FlowKit strategy. A gate with an axis that `is_open` holds all."""

    def __init__(self, strategy: Any, signal: Signal, n_events: int, is_open: Callable[[str], bool]) -> None:
        self._strategy, self._signal, self._is_open = strategy, signal, is_open
        # FlowKit's paths begin with "root".
        self._paths = [(*path[1:], name) for name, path in strategy.get_gate_ids()]
        self._inside: dict[GatePath, Mask] = {(): np.ones(n_events, bool)}
        self._dividers: set[GatePath] = set()

    def members(self) -> dict[GatePath, Mask]:
        """Flag each gate's events, parents first. Quadrants count as children of their dividers' parent."""
        inside = {path: self._events(path) for path in self._paths}
        return {
            tuple(name for depth, name in enumerate(path, 1) if path[:depth] not in self._dividers): events
            for path, events in inside.items()
            if path not in self._dividers
        }

    def _events(self, path: GatePath) -> Mask:
        if path not in self._inside:
            parent = self._events(path[:-1])
            if path not in self._inside:  # Quadrants come with their dividers.
                self._apply(path, parent)
        return self._inside[path]

    def _apply(self, path: GatePath, parent: Mask) -> None:
        gate, rows = self._strategy.get_gate(path[-1], ("root", *path[:-1])), np.flatnonzero(parent)
        columns: dict[Any, Any]
        if gate.gate_type == "BooleanGate":
            columns = {
                (used["ref"], "/".join(used["path"])): self._events((*used["path"][1:], used["ref"]))[rows]
                for used in gate.gate_refs
            }
        elif gate.gate_type != "QuadrantGate" and any(
            self._is_open(getattr(d, "id", "")) for d in gate.dimensions
        ):
            self._inside[path] = parent
            return
        else:
            columns = dict(self._axis(dimension, rows) for dimension in gate.dimensions)
        found = gate.apply(pd.DataFrame(columns, copy=False))
        if gate.gate_type == "QuadrantGate":
            self._dividers.add(path)
            self._inside[path] = parent
            parts = {(*path, name): events for name, events in found.items()}
        else:
            parts = {path: found}
        for own, events in parts.items():
            self._inside[own] = np.zeros_like(parent)
            self._inside[own][rows] = events

    # A logarithm or ratio that does not exist lies in no gate.
    @np.errstate(divide="ignore", invalid="ignore")
    def _axis(self, dimension: Any, rows: Ints) -> tuple[str, Floats]:
        """Give the name under which a gate knows one of its axes, and the events' places on it."""
        reference = dimension.compensation_ref
        matrix = reference if reference == OWN_MATRIX else self._strategy.comp_matrices.get(reference)
        if name := getattr(dimension, "ratio_ref", None):
            ratio = self._strategy.transformations[name]
            above, below = (self._signal(channel, matrix)[rows] for channel in ratio.dimensions)
            values = ratio.param_a * (above - ratio.param_b) / (below - ratio.param_c)
        else:
            name = getattr(dimension, "dimension_ref", dimension.id)
            values = self._signal(name, matrix)[rows]
        if dimension.transformation_ref is not None and len(rows):
            values = self._strategy.transformations[dimension.transformation_ref].apply(values[:, None])[:, 0]
        return name, values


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
