"""The panel table: each channel's marker, role and cofactor, as the user keeps them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.cytometry.files.sources import AnyPath, blaming
from timeflow.cytometry.files.tables import as_numbers, read_table, with_index_as_column
from timeflow.data.provenance import obs_channels, read_files, var_channels
from timeflow.data.values import marker_roles
from timeflow.panel import channels
from timeflow.panel.channels import Channel, spelling_key, without_compensation_mark
from timeflow.panel.dyes import is_reporter
from timeflow.panel.markers import ROLES, TYPE, is_one_antigen, marker_key, names_an_antigen
from timeflow.panel.matching import suggest
from timeflow.panel.roles import measured_kind, told_apart
from timeflow.progress import logger

PanelSource: TypeAlias = AnyPath | pd.DataFrame | Mapping[str, Sequence[str | float]]

NONE = "none"
# Each column's names, as `spelling_key` spells them. The second is CATALYST's.
_COLUMNS = {
    "channel": ("channel", "fcscolname", "detector"),
    "marker": ("marker", "antigen", "stain"),
    "role": ("role", "markerclass", "class", "type", "markertype"),
    "cofactor": ("cofactor", "cofactors"),
}
_ROLES = {role.casefold(): role for role in ("", *ROLES, NONE, *sorted(channels.KINDS))} | {"marker": TYPE}
_BY_STAIN = {channels.MARKER, channels.VIABILITY, channels.DNA, channels.BEADS, channels.UNSTAINED}


@dataclass(frozen=True)
class PanelRow:
    """One row of a panel table. What is blank, or 0, stays as it was inferred."""

    channel: str
    marker: str
    role: str
    cofactor: float


def panel_table(adata: AnnData) -> pd.DataFrame:
    r"""List each channel's marker and role, to edit and to pass as ``panel=`` to :func:`timeflow.read`.

    Parameters
    ----------
    adata
        Cells from :func:`timeflow.read`.

    Returns
    -------
    The columns ``channel``, ``marker``, ``role``, ``cofactor`` and ``evidence``. The channel is blank for a
    marker whose detector differs between files.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "donor.csv")
    ...     _ = path.write_text("FSC-A,PE-A :: CD14,APC-A\n51000,8120,12\n")
    ...     tf.io.panel_table(tf.read(path))[["channel", "marker", "role"]]
      channel marker       role
    0    PE-A   CD14       type
    1   FSC-A  FSC-A    scatter
    2   APC-A  APC-A  unstained
    """
    in_x = var_channels(adata)
    aside = obs_channels(adata)
    moved = {name for file in read_files(adata) for name in file.moved_detectors()}
    roles = [*marker_roles(adata), *(NONE if c.kind == channels.MARKER else c.kind for c in aside)]
    rows = [
        ("" if c.name in moved else c.detector, c.name, role, c.cofactor or np.nan, c.evidence)
        for c, role in zip(in_x + aside, roles, strict=True)
    ]
    return pd.DataFrame(rows, columns=[*_COLUMNS, "evidence"])


def plain_panel(source: PanelSource) -> dict[str, list[str]]:
    """Check a panel table, and give its columns as text, which JSON can hold."""
    rows = read_panel_table(source)
    return {column: [str(getattr(row, column) or "") for row in rows] for column in _COLUMNS}


def read_panel_table(source: PanelSource) -> list[PanelRow]:
    """Read and check a panel table."""
    if isinstance(source, Mapping | pd.DataFrame):
        return _rows(with_index_as_column(pd.DataFrame(source)))
    path = Path(source).expanduser()
    with blaming(path):
        table = read_table(
            path, None, lambda _, name: spelling_key(name) not in _COLUMNS["cofactor"], is_sheet=True
        )
        return _rows(table)


def apply_panel(rows: Sequence[PanelRow], inferred: list[Channel]) -> tuple[list[Channel], dict[str, str]]:
    """Give a file's channels the table's names, kinds and cofactors. Also list the markers' roles."""
    row_of: dict[int, PanelRow] = {}
    for row in rows:
        position = _find_channel(row, inferred)
        if position is None and row.role in ("", *ROLES):
            known = suggest(row.channel or row.marker, (channel.detector for channel in inferred))
            raise ValueError(
                f"It lacks the panel table's {row.marker or 'marker'} on {row.channel!r}. {known}"
            )
        if position is not None and row_of.setdefault(position, row) is not row:
            raise ValueError(f"The panel table has two rows for {inferred[position].detector!r}. Keep one.")
    panel = [_overruled(channel, row_of.get(position)) for position, channel in enumerate(inferred)]
    names = told_apart([channel.name for channel in panel], [channel.detector for channel in panel])
    roles = {names[position]: row.role for position, row in row_of.items() if row.role in ROLES}
    return [replace(channel, name=name) for channel, name in zip(panel, names, strict=True)], roles


def _rows(table: pd.DataFrame) -> list[PanelRow]:
    own = {spelling_key(name): name for name in table}
    found = {column: own[name] for column, names in _COLUMNS.items() for name in names[::-1] if name in own}
    if not found.keys() & {"channel", "marker"}:
        raise ValueError(
            f"A panel table needs a column 'channel' or 'marker', and may have 'role' and 'cofactor'. "
            f"This one has {list(table.columns)[:20]}."
        )
    if unused := [name for name in table if name not in found.values() and name not in ("evidence", "")]:
        logger.warning(
            "The panel table's columns %s are not used. It may have %s.", unused[:10], list(_COLUMNS)
        )
    text = table[list(found.values())].set_axis(list(found), axis=1).reindex(columns=list(_COLUMNS))
    # `write_table` puts an apostrophe before text that a spreadsheet would take for a formula.
    text = text.astype("string").fillna("").map(lambda cell: re.sub(r"^'(?=[-+=@])|^NA$", "", cell.strip()))
    cofactors = as_numbers(text["cofactor"], ".")
    rows = []
    for (line, (channel, marker, role, cofactor)), number in zip(text.iterrows(), cofactors, strict=True):
        if role.casefold() not in _ROLES:
            raise ValueError(f"Row {line} has the role {role!r}. {suggest(role, [*_ROLES.values()][1:])}")
        if cofactor and not 0 < number < np.inf:
            raise ValueError(f"Row {line} has the cofactor {cofactor!r}, where a number above zero belongs.")
        if channel or marker:
            rows.append(PanelRow(channel, marker, _ROLES[role.casefold()], float(np.nan_to_num(number))))
    if repeated := [name for name, n in Counter(row.channel for row in rows).items() if name and n > 1]:
        raise ValueError(f"The panel table has two rows for {repeated[0]!r}. Keep one.")
    return rows


def _find_channel(row: PanelRow, panel: list[Channel]) -> int | None:
    """Go by the detector. Go by the marker if the row has none, or if this file left that detector unused."""
    detector = without_compensation_mark(channels.split_header(row.channel)[0])
    position = channels.only_match(detector, (str, spelling_key), [c.detector for c in panel])
    if position is not None and panel[position].kind != channels.UNSTAINED:
        return position
    named = channels.only_match(
        row.marker or row.channel, (str, spelling_key, marker_key), [c.name for c in panel]
    )
    return position if named is None else named


def _overruled(channel: Channel, row: PanelRow | None) -> Channel:
    if row is None or row.role == NONE:
        evidence = "it is not in the panel table" if row is None else "the panel table says so"
        if channel.kind == channels.MARKER:
            channel = replace(channel, kind=channels.UNUSED, evidence=evidence)
    elif row.role:
        kind = channels.MARKER if row.role in ROLES else row.role
        channel = replace(channel, kind=kind, evidence="the panel table says so")
    elif row.marker and channel.kind in _BY_STAIN and marker_key(row.marker) != marker_key(channel.name):
        # As in a file, "CD69" on the detector "7-AAD-A" is a marker, and "Live/Dead" on any is none.
        is_stain = (
            channel.kind == channels.UNSTAINED or names_an_antigen(row.marker) or is_reporter(row.marker)
        )
        kind = measured_kind(row.marker) or (channels.MARKER if is_stain else channel.kind)
        if kind in _BY_STAIN - {channel.kind}:
            channel = replace(channel, kind=kind, evidence="the panel table gives it a stain")
    if row is None:
        return channel
    name = row.marker or channel.name
    if is_one_antigen(name) and is_one_antigen(channel.name) and marker_key(name) != marker_key(channel.name):
        logger.warning("The panel table renames %r on %s to %r.", channel.name, channel.detector, name)
    return replace(channel, name=name, cofactor=row.cofactor)
