"""Read events from a table."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from timeflow.cytometry.files.events import Choices, Events, judged_by_markers, select
from timeflow.cytometry.files.tables import as_numbers, read_table
from timeflow.data.provenance import RNA, FileRecord
from timeflow.numerics.arrays import inspected_rows
from timeflow.panel import channels, value_scale
from timeflow.panel.instruments import has_features_in_rows
from timeflow.panel.roles import MOST_CHANNELS, Column, describe_channels, runs_of_rows
from timeflow.progress import logger

_ROW_NAMES = re.compile(r"|unnamed: 0|x|row\.?names?|cell([ _.]?(id|name))?|barcode", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average|median|sd):?", re.IGNORECASE)
# A number with thousands separators, a unit or the like.
_DECORATED_NUMBER = r"[-+−($€£' ]*\d[\d.,'\s]*[%)$€£-]*"


def read_export(path: Path, choices: Choices, decimal: str | None) -> Events:
    """Read a table with one event in each row."""
    table, row_names = _cells(path, decimal)
    columns = [table[name] for name in table.columns]
    numbers = table.iloc[runs_of_rows(len(table))].select_dtypes("number")
    sample = numbers.reindex(columns=table.columns).to_numpy(np.float64)

    described = [Column(*channels.split_header(name)) for name in table.columns]
    # In a table of counts, a gene that is rare or absent has the few values of a label.
    for evidence in (sample, None):
        selection = select(list(map(_by_content, describe_channels(described, evidence), columns)), choices)
        compensated = any(channel.compensated for channel in selection.panel)
        record = FileRecord(name=path.name, format="table", events=len(table), compensated=compensated)
        record = judged_by_markers(record, selection, sample)
        if record.instrument != RNA or len(columns) > MOST_CHANNELS:
            break
    for position in selection.chosen:
        require_numbers(columns[position])
    panel = value_scale.with_scales(selection.panel, sample, record.scale)
    return Events(
        record=record,
        markers=[panel[position] for position in selection.chosen],
        values=np.ascontiguousarray(table.iloc[:, selection.chosen].to_numpy(np.float32)),
        others={panel[position]: label_values(columns[position]) for position in selection.rest},
        selection=selection,
        row_names=row_names,
    )


def _cells(path: Path, decimal: str | None) -> tuple[pd.DataFrame, list[str] | None]:
    """Read the table, and take the cells' names out of it if it has any."""
    table = read_table(path, decimal, is_text=lambda i, name: i == 0 and bool(_ROW_NAMES.fullmatch(name)))
    first = table.iloc[:, 0]
    if _SUMMARY.fullmatch(str(first.iloc[-1])):
        raise ValueError(f"Line {table.index[-1]} ({first.iloc[-1]!r}) sums up the others. Delete it.")
    is_text = not pd.api.types.is_numeric_dtype(first)
    if is_text and has_features_in_rows(list(table.columns), first.dropna().tolist()):
        raise ValueError(
            f"It has genes or markers in its rows, such as {first.dropna().tolist()[:3]}. Transpose it, "
            "so that each row is a cell. In Python, scanpy.read_csv(path).T does that."
        )
    if not _ROW_NAMES.fullmatch(first.name):
        return table, None
    if first.is_unique and first.notna().all():
        return table.iloc[:, 1:], first.tolist()
    return table.iloc[:, 1:].assign(**{first.name or "row": first}), None


def label_values(column: pd.Series) -> np.ndarray | pd.Categorical:
    """Keep numbers as numbers, whole if they all are, and make text categorical."""
    if not pd.api.types.is_numeric_dtype(column):
        return pd.Categorical(column.to_numpy(object, na_value=None))
    values = column.to_numpy()
    whole = values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and (values % 1 == 0).all()
    return values.astype(np.int64) if whole else values


def _by_content(channel: channels.Channel, column: pd.Series) -> channels.Channel:
    """Take a column of text for a label, whatever its name."""
    if column.dtype.kind != "i" and column.isna().all():
        if channel.kind != channels.MARKER:
            return channel
        logger.warning("The column %r is empty, so it is no marker.", column.name)
        return replace(channel, kind=channels.LABEL, evidence="it is empty")
    if pd.api.types.is_numeric_dtype(column):
        return channel
    # A marker with a few broken cells stays a marker, to be refused by line.
    text = column.dropna().iloc[inspected_rows(column.count())]
    numeric = text.str.fullmatch(_DECORATED_NUMBER) | as_numbers(text, ".").notna()
    return channel if numeric.mean() >= 0.5 else replace(channel, kind=channels.LABEL, evidence="it is text")


def require_numbers(column: pd.Series) -> None:
    """Raise an error that names the first line without a finite number."""
    if pd.api.types.is_numeric_dtype(column):
        bad = ~(column.abs() <= np.finfo(np.float32).max)
    else:
        bad = min((as_numbers(column, mark).isna() for mark in ".,"), key=pd.Series.sum)
        # All are numbers by one reading, which then is not the reading of the other columns.
        bad = bad if bad.any() else column.str.contains("[.,]")
    if bad.any():
        line = bad.idxmax()
        found = "nothing" if pd.isna(column[line]) else repr(str(column[line]))
        raise ValueError(
            f"Line {line} has {found} in the column {column.name!r}, where a plain number belongs. "
            "Mend or delete the row, write numbers without thousands separators and with one kind of "
            "decimal mark, or name the column in labels= if it is no marker."
        )
