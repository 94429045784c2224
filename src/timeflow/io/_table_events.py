"""Read events from a CSV or TSV export."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from timeflow.access.files import FileRecord, judged
from timeflow.core.arrays import inspected_rows
from timeflow.cytometry import channels
from timeflow.io._events import Events, choose_markers, with_labels
from timeflow.io._spreadsheet import as_numbers, read_table
from timeflow.progress import logger

_ROW_NAMES = re.compile(r"|unnamed: 0|x|row\.?names?|cell([ _.]?(id|name))?|barcode", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average|median|sd):?", re.IGNORECASE)
# A number with thousands separators, a unit or the like.
_DECORATED_NUMBER = r"[-+−($€£' ]*\d[\d.,'\s]*[%)$€£-]*"
_SHORTEST_COUNTER = 10


def read_export(
    path: Path, markers: Sequence[str] | None, labels: Sequence[str], decimal: str | None
) -> Events:
    """Read a table with one event in each row."""
    table = read_table(path, decimal, is_text=lambda i, name: i == 0 and bool(_ROW_NAMES.fullmatch(name)))
    if _SUMMARY.fullmatch(str(table.iloc[-1, 0])):
        raise ValueError(f"Line {table.index[-1]} ({table.iloc[-1, 0]!r}) sums up the others. Delete it.")
    row_names = None
    first = table.iloc[:, 0]
    if _ROW_NAMES.fullmatch(first.name):
        table = table.iloc[:, 1:]
        if first.is_unique and first.notna().all():
            row_names = first.tolist()
        else:
            table = table.assign(**{first.name or "row": first})

    panel = channels.describe_channels(*zip(*map(channels.split_header, table.columns), strict=True))
    columns = [table[name] for name in table.columns]
    panel = list(map(_by_content, with_labels(panel, labels), columns))
    chosen = choose_markers(panel, markers)
    for position in chosen:
        require_numbers(columns[position])
    values = np.ascontiguousarray(table.iloc[:, chosen].to_numpy(np.float32))

    # All markers count, so that the verdict does not depend on which were asked for.
    numeric = [i for i, column in enumerate(columns) if pd.api.types.is_numeric_dtype(column)]
    signals = [i for i in numeric if panel[i].kind == channels.MARKER] or chosen
    sample = table.iloc[inspected_rows(len(table)), signals].to_numpy(np.float64)
    record = FileRecord(
        name=path.name, format="table", events=len(table), compensated=any(c.compensated for c in panel)
    )
    return Events(
        record=judged(record, sample, list(table.columns)),
        markers=[panel[position] for position in chosen],
        values=values,
        others={panel[i]: label_values(columns[i]) for i in range(len(panel)) if i not in chosen},
        row_names=row_names,
    )


def label_values(column: pd.Series) -> np.ndarray | pd.Categorical:
    """Keep numbers as numbers, whole if they all are, and make text categorical."""
    if not pd.api.types.is_numeric_dtype(column):
        return pd.Categorical(column.to_numpy(object, na_value=None))
    values = column.to_numpy()
    whole = values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and (values % 1 == 0).all()
    return values.astype(np.int64) if whole else values


def _by_content(channel: channels.Channel, column: pd.Series) -> channels.Channel:
    """Spot the labels and counters that their names do not give away."""
    if channel.kind != channels.MARKER:
        return channel
    if column.isna().all():
        logger.warning("The column %r is empty, so it is no marker.", column.name)
        return replace(channel, kind=channels.LABEL)
    if not pd.api.types.is_numeric_dtype(column):
        # A marker with a few broken cells stays a marker, to be refused by line.
        text = column.dropna().iloc[inspected_rows(column.count())]
        numeric = text.str.fullmatch(_DECORATED_NUMBER) | as_numbers(text, ".").notna()
        return channel if numeric.mean() >= 0.5 else replace(channel, kind=channels.LABEL)
    if len(column) >= _SHORTEST_COUNTER and (np.diff(column.to_numpy()) == 1).all():
        return replace(channel, kind=channels.COUNTER)
    return channel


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
