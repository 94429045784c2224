"""One file's events, whatever its format, and what the user chose of its channels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData
from typing_extensions import override

from timeflow import keys
from timeflow.cytometry.files.panel_table import PanelRow, apply_panel
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import (
    FileRecord,
    judged,
    obs_channels,
    read_panel,
    steps_done,
    steps_to_uns,
    var_channels,
)
from timeflow.data.steps import Draft, Step
from timeflow.data.values import marker_roles
from timeflow.numerics.arrays import Floats
from timeflow.panel import channels
from timeflow.panel.channels import Channel
from timeflow.panel.markers import marker_key
from timeflow.panel.matching import find_markers, listed, matching_markers
from timeflow.panel.roles import told_apart

_NOTED = ("channel", "stain", "marker", "kind", "role")


@dataclass(frozen=True)
class Choices:
    """What the user said about the channels."""

    markers: Sequence[str] | None = None
    labels: Sequence[str] = ()
    panel: Sequence[PanelRow] | None = None


@dataclass(frozen=True)
class Selection:
    """A file's channels once the user has had their say, and the positions of those that go to ``X``."""

    panel: list[Channel]
    chosen: list[int]
    roles: dict[str, str]  # that the panel table gives, by marker
    own_names: dict[str, str]  # that the file has for its channels

    @property
    def rest(self) -> list[int]:
        """The positions of the channels that go to ``obs``."""
        return sorted(set(range(len(self.panel))) - set(self.chosen))


@dataclass(frozen=True)
class Events:
    """The markers as float32, and every other column as it was stored."""

    record: FileRecord
    markers: list[Channel]
    values: np.ndarray
    others: dict[Channel, np.ndarray | pd.Categorical]
    selection: Selection
    row_names: list[str] | None = None


class PanelTable(Step):
    """What a panel table made of each ``channel`` with its ``stain``: its ``marker``, ``kind`` and ``role``.

    Reading has applied it. It is replayed only on channels that have the same detector and the same stain,
    since on another layout of the panel it would give a marker the name of another.
    """

    name = "panel"

    @classmethod
    def of(cls, files: Sequence[Selection]) -> Self:
        """Note the channels of some files."""
        rows = dict.fromkeys(
            (c.detector, file.own_names[c.name], c.name, c.kind, file.roles.get(c.name, ""))
            for file in files
            for c in file.panel
        )
        return cls(dict(zip(_NOTED, map(list, zip(*rows, strict=True)), strict=True)))

    def note(self, adata: AnnData) -> None:
        """Record the table in the cells that were read with it."""
        adata.uns[keys.PREPROCESSING] = steps_to_uns(steps_done(adata) | {self.name: self.parameters})

    @cached_property
    def _rows(self) -> dict[tuple[str, str], list[str]]:
        rows = zip(*(self.parameters[column] for column in _NOTED), strict=True)
        return {(detector, keys.storable(stain)): row for detector, stain, *row in rows}

    def row(self, channel: Channel) -> list[str]:
        """Give the marker, the kind and the role of a channel that was read without the table."""
        return self._rows.get(
            (channel.detector, keys.storable(channel.name)), [channel.name, channel.kind, ""]
        )

    @override
    def apply(self, draft: Draft) -> None:
        """Give channels that were read without the table its names, kinds and roles."""
        adata, row = draft.adata, self.row
        in_x = list(map(row, var_channels(adata)))
        draft.names = told_apart([marker for marker, _, _ in in_x], draft.names)
        draft.var[keys.ROLE] = [
            role or own for (_, _, role), own in zip(in_x, marker_roles(adata), strict=True)
        ]
        if panel := read_panel(adata):
            stored = adata.uns[keys.FILES]
            kinds = [row(channel)[1] for channel in panel]
            draft.uns[keys.FILES] = {**stored, "channels": stored["channels"].assign(kind=kinds)}
        if aside := [c.name for c in obs_channels(adata) if c.kind != channels.MARKER == row(c)[1]]:
            message = f"The source's markers include {listed(aside)}. Read the new files with its panel=."
            draft.doubts.append(Doubt("not replayed", message))


def select(inferred: list[Channel], choices: Choices) -> Selection:
    """Let the panel table, `labels` and `markers` overrule what was inferred."""
    panel, roles = (inferred, {}) if choices.panel is None else apply_panel(choices.panel, inferred)
    panel = [
        replace(c, kind=channels.LABEL, evidence="it is among the labels") if c.name in choices.labels else c
        for c in panel
    ]
    own_names = {channel.name: own.name for channel, own in zip(panel, inferred, strict=True)}
    return Selection(panel, _choose_markers(panel, choices.markers), roles, own_names)


def marker_columns(selection: Selection) -> list[int]:
    """List the columns by which a file is judged: all markers, whichever of them were asked for."""
    return [
        i for i, channel in enumerate(selection.panel) if channel.kind == channels.MARKER
    ] or selection.chosen


def judged_by_markers(record: FileRecord, selection: Selection, sample: Floats) -> FileRecord:
    """Find the instrument and the scale. `sample` has some events of all columns, with NaN for text."""
    columns = [i for i in marker_columns(selection) if np.isfinite(sample[:, i]).any()]
    return judged(record, sample[:, columns], selection.panel)


def _choose_markers(panel: list[Channel], markers: Sequence[str] | None) -> list[int]:
    """Find the channels that go to ``X``: those asked for, by stain or detector, or else all markers."""
    if markers is None:
        chosen = [i for i, c in enumerate(panel) if c.kind == channels.MARKER]
        if not chosen:
            kinds = ", ".join(f"{channel.name} ({channel.kind})" for channel in panel[:20])
            raise ValueError(f"None of its columns looks like a marker: {kinds}. Name them with markers=.")
        return chosen
    names = [channel.name for channel in panel]
    detectors = [channel.detector for channel in panel]
    chosen = []
    for marker in markers:
        found = matching_markers(marker, names)
        if not found and marker in detectors:
            found = [detectors.index(marker)]
        # Another file may have had this marker on another dye.
        found = found or [i for i, name in enumerate(names) if marker_key(name) == marker_key(marker)]
        chosen.append(found[0] if len(found) == 1 else int(find_markers(marker, names)[0]))
    return list(dict.fromkeys(chosen))
