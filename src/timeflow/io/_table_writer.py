"""Write tables for spreadsheets. orjson spells numbers about ten times as fast as pandas."""

import re
from itertools import groupby
from pathlib import Path

import numpy as np
import orjson
import pandas as pd

from timeflow.atomic import replacing
from timeflow.cytometry.files.sources import AnyPath

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_CHUNK_ROWS = 20_000


def write_table(table: pd.DataFrame, path: AnyPath, *, overwrite: bool = False) -> None:
    """Write a table, with its index, as a CSV file that is safe to open in a spreadsheet.

    Text that a spreadsheet would run as a formula, such as ``=1+1``, gets an apostrophe before it.

    Parameters
    ----------
    table
        The table, such as ``adata.obs``.
    path
        The file to write. It appears whole or not at all.
    overwrite
        Whether to replace a file that exists.

    Examples
    --------
    >>> import pathlib, tempfile, pandas
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "cells.csv")
    ...     tf.io.write_table(pandas.DataFrame({"sample": ["=1+1"]}), path)
    ...     print(path.read_text("utf-8-sig"), end="")
    "index","sample"
    0,"'=1+1"
    """
    flat = table.reset_index(allow_duplicates=True)
    columns = [column for _, column in flat.items()]
    with replacing(Path(path), overwrite) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        file.write(",".join(_quoted(flat.columns)) + "\n")
        for start in range(0, len(flat), _CHUNK_ROWS):
            chunk = (column.iloc[start : start + _CHUNK_ROWS] for column in columns)
            blocks = [
                block for kind, run in groupby(chunk, _number_type) for block in _blocks(list(run), kind)
            ]
            file.write("\n".join(map(",".join, zip(*blocks, strict=True))) + "\n")


def _number_type(column: pd.Series) -> str | None:
    """Name the type of a column that JSON can hold. It has no infinity."""
    plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
    return column.dtype.name if plain and not np.isinf(column.to_numpy()).any() else None


def _blocks(columns: list[pd.Series], kind: str | None) -> list[list[str]]:
    """Give the text of each row: for neighbouring columns of one type together, or else for each column."""
    if kind is not None:
        text = orjson.dumps(np.column_stack(columns).copy(), option=orjson.OPT_SERIALIZE_NUMPY).decode()
        return [text[2:-2].replace("null", "").split("],[")]
    blocks = []
    for column in columns:
        codes, distinct = column.factorize()
        cells = (
            map(str.lower, map(str, distinct)) if pd.api.types.is_numeric_dtype(column) else _quoted(distinct)
        )
        blocks.append(np.array([*cells, ""], dtype=object)[codes].tolist())
    return blocks


def _quoted(texts: pd.Index) -> list[str]:
    # Quotes keep a semicolon in a name from starting a new cell where that is the delimiter.
    defused = (f"'{text}" if _FORMULA.match(text) else text for text in map(str, texts.tolist()))
    return ['"' + text.replace('"', '""') + '"' for text in defused]
