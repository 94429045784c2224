"""Write tables for spreadsheets. Polars does it about ten times as fast as pandas."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from timeflow.io.atomic import replacing
from timeflow.io.sources import AnyPath

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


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
    # The header is a row of its own, since names may repeat.
    header = pl.DataFrame([_defused(pd.Series(flat.columns))]).transpose()
    rows = pl.DataFrame({str(i): _cells(column) for i, (_, column) in enumerate(flat.items())})
    with replacing(Path(path), overwrite) as draft, draft.open("wb") as file:
        for part in (header, rows):
            # Quotes keep a semicolon in a name from starting a new cell where that is the delimiter.
            part.write_csv(file, include_header=False, include_bom=part is header, quote_style="non_numeric")


def _cells(column: pd.Series) -> pl.Series:
    if not pd.api.types.is_numeric_dtype(column):
        return _defused(column)
    if isinstance(column.dtype, np.dtype):
        return pl.Series(column.to_numpy(), nan_to_null=True)
    return pl.Series(column.to_numpy(object, na_value=None).tolist())


def _defused(column: pd.Series) -> pl.Series:
    text = column.astype("string").to_numpy(object, na_value=None).tolist()
    return pl.Series(text, dtype=pl.String).str.replace(_FORMULA, "'$1")
