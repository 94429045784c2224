"""Turn bytes into text, and a table's file into the text of a CSV file."""

import csv
import datetime
import gzip
import io
import itertools
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from timeflow.progress import logger

_LARGEST_SHEET = 300_000  # bytes: some thousands of rows


def decode(data: bytes) -> str:
    """Read text by its byte-order mark, or else as UTF-8 or, where that cannot be, as Windows wrote it."""
    # Latin-1 has the five bytes that Windows-1252 lacks.
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""


def read_text(path: Path) -> str:
    """Read a text file, which may be gzipped, or the first sheet of a workbook that has a table."""
    try:
        match path.suffix.lower():
            case ".xlsx":
                return _first_sheet(path)
            case ".gz":
                return decode(gzip.decompress(path.read_bytes()))
            case _:
                return decode(path.read_bytes())
    # openpyxl raises the last two for a missing part, and for broken XML.
    except (gzip.BadGzipFile, EOFError, zlib.error, zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(
            f"It is truncated, or no {path.suffix} file ({error}). Copy or save it again."
        ) from None


def _first_sheet(path: Path) -> str:
    # Imported here, since few need it and it takes as long as reading a million events.
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns of styles that it cannot keep.
        # Only a workbook that is loaded whole shows its merged cells, and tables of events have none.
        large = path.stat().st_size > _LARGEST_SHEET
        book = openpyxl.load_workbook(file, read_only=large, data_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in visible:
            if large:
                sheet.reset_dimensions()  # Some writers state wrong ones.
            else:
                _fill_merged_rows(sheet)
        filled = [sheet for sheet in visible if _has_table(sheet.values)]
        if len(filled) > 1:
            logger.warning(
                "%s has several sheets with tables. Reading the first, %r.", path.name, filled[0].title
            )
        text = io.StringIO()
        csv.writer(text).writerows(map(_as_typed, row) for sheet in filled[:1] for row in sheet.values)
    return text.getvalue()


def _fill_merged_rows(sheet: Any) -> None:
    """Repeat a label in each row that it was merged over."""
    for merged in list(sheet.merged_cells.ranges):
        if merged.min_col == merged.max_col:
            sheet.unmerge_cells(merged.coord)
            for row in range(merged.min_row + 1, merged.max_row + 1):
                sheet.cell(row, merged.min_col, sheet.cell(merged.min_row, merged.min_col).value)


def _has_table(rows: Iterable[tuple[object, ...]]) -> bool:
    """Tell a table, with two rows of two cells at least, from a cover sheet."""
    wide = (row for row in rows if sum(cell is not None for cell in row) > 1)
    return len(list(itertools.islice(wide, 2))) == 2


def _as_typed(cell: object) -> object:
    """Write a date without the midnight that Excel adds to it."""
    return cell.date() if isinstance(cell, datetime.datetime) and cell.time() == datetime.time() else cell
