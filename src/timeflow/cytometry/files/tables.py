"""Read tables as people and spreadsheets save them."""

import csv
import gzip
import io
import re
import statistics
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from bs4.dammit import UnicodeDammit
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from timeflow.panel.matching import listed
from timeflow.progress import logger

# Zipping shrinks a sheet of measurements up to ten times, and only a small one further.
_MOST_COMPRESSION, _SMALL_BYTES = 20, 16 * 2**20
# A formula's text, and after it no value. A result that is blank text has the type "str".
_UNCALCULATED = re.compile(
    rb'<c r="(\w+)"(?![^>]*"str")[^>]*><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
_LINES_INSPECTED = 500
_BYTES_INSPECTED = 2_000_000  # Fewer lines will do if each has a whole genome.
_DELIMITERS = "\t;,|"
# From a first line that is a keyword to the first empty row, or failing one, to the last keyword.
_KEYWORD_BLOCK = re.compile(r'(?="?(?:\$|FJ_|FCSversion))(?:(?:.*+\n)+?[,;\t]*\r?\n(?=.)|(?:"?\$.*+\n)+)')
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")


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
    except (gzip.BadGzipFile, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(
            f"It is truncated, or no {path.suffix} file ({error}). Copy or save it again."
        ) from None
    except CalamineError as error:
        raise ValueError(f"It cannot be read ({error}). Copy the table alone to a new workbook.") from None


def _first_sheet(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > _SMALL_BYTES + _MOST_COMPRESSION * path.stat().st_size:
            raise ValueError(
                f"It unpacks to {unpacked / 1e6:,.0f} MB, far more than its size. Save it as CSV."
            )
        sheets = (archive.read(name) for name in archive.namelist() if "/worksheets/" in name)
        uncalculated = {cell for xml in sheets if b"<f" in xml for cell in _UNCALCULATED.findall(xml)}
    with CalamineWorkbook.from_path(path) as book:
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        visible = [book.get_sheet_by_name(name, load_merged_cells=True) for name in names]
    filled = list(filter(_has_table, visible)) or [sheet for sheet in visible if sheet.height]
    if len(filled) > 1:
        logger.warning("%s has several sheets with tables. Reading the first, %r.", path.name, filled[0].name)
    if uncalculated:
        cells = listed(sorted(cell.decode() for cell in uncalculated))
        problem = (
            f"The formulas in {cells} were saved without their values. Open it in a spreadsheet, and save it."
        )
        if len(visible) == 1:
            raise ValueError(problem)
        logger.warning("%s: %s", path.name, problem)  # They may be on another sheet.
    return _as_csv(filled[0]) if filled else ""


def _has_table(sheet: CalamineSheet) -> bool:
    """Tell a table, with two rows of two cells at least, from a cover sheet."""
    return sum(len(row) - row.count("") > 1 for row in sheet.to_python(nrows=_LINES_INSPECTED)) > 1


def _as_csv(sheet: CalamineSheet) -> str:
    rows: list[Any] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A label holds for each row that it was merged over.
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        for row in rows[top : bottom + 1] if left == right < len(rows[0]) else ():
            row[left] = rows[top][left]
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_typed, row) for row in rows)
    return text.getvalue()


def _as_typed(cell: object) -> object:
    """Write whole numbers without a fraction, and errors as the spreadsheet shows them."""
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else getattr(cell, "value", cell)


def read_table(
    path: Path,
    decimal: str | None,
    is_text: Callable[[int, str], bool],
    *,
    small_numbers: bool = False,
    is_sheet: bool = False,
) -> pd.DataFrame:
    """Read a table whose index is each row's line number. Blank cells are missing; empty rows are dropped.

    Columns for which `is_text`, given the position and name, is true are never taken for numbers.
    With `small_numbers`, 1,234 is known to be a fraction. A table that `is_sheet` describes samples or
    channels: most of its rows may have one cell, and R's ``NA`` is missing there.
    """
    text, skipped = _without_keywords(read_text(path))
    content = text.encode()
    del text
    try:
        delimiter, header, header_line, rows = _find_layout(content, skipped, is_sheet)
        text_columns = [i for i, name in enumerate(header) if is_text(i, name)]
        cells = [c for row in rows for i, c in enumerate(row) if i not in text_columns]
        decimal = decimal or _decimal_mark(cells, delimiter, small_numbers)
        # One spare column catches a row that is too long, which pandas would otherwise cut short.
        width = max(len(header), *map(len, rows)) + 1
        table = pd.read_csv(
            io.BytesIO(content),
            sep=delimiter,
            names=range(width),
            skiprows=header_line - skipped,
            decimal="." if decimal == delimiter else decimal,
            dtype=dict.fromkeys(text_columns, str),
            keep_default_na=False,
            na_values=["", "NA"] if is_sheet else [""],
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"Its rows do not form a table: {str(error).strip()}") from None
    table.index += header_line + 1
    for position in table.columns:
        if table[position].dtype.kind not in "iuf":
            table[position] = _tidied(table[position], None if position in text_columns else decimal)
    table = table.dropna(how="all")

    names = header + [""] * (width - len(header))
    used = [i for i, name in enumerate(names) if name or table[i].notna().any()]
    if unnamed := [i for i in used[1:] if not names[i]]:
        raise ValueError(
            f"Line {table[unnamed[0]].first_valid_index()} has a value in column {unnamed[0] + 1}, which has "
            f"no name in line {header_line}. Name the column, or mend the row."
        )
    if repeated := [name for name, n in Counter(names[i] for i in used).items() if n > 1]:
        raise ValueError(f"Several columns are named {repeated[0]!r}. Give each its own name.")
    return table[used].set_axis([names[i] for i in used], axis=1)


def with_index_as_column(table: pd.DataFrame) -> pd.DataFrame:
    """Lay a user's DataFrame out as its file would be read."""
    return table.reset_index(drop=isinstance(table.index, pd.RangeIndex)).rename(columns=str)


def as_numbers(text: pd.Series, decimal: str) -> pd.Series:
    """Convert text to numbers. What is no number becomes NaN."""
    swapped = text.str.translate(str.maketrans(",.", ".,")) if decimal == "," else text
    return pd.to_numeric(swapped.str.replace("−", "-"), errors="coerce").astype(float)


def _tidied(column: pd.Series, decimal: str | None) -> pd.Series:
    """Strip the spaces around text, and convert it if it then is all numbers."""
    text = column.astype("string").str.strip().replace("", pd.NA)
    if decimal is None:
        return text
    numbers = as_numbers(text, decimal)
    return numbers if numbers.count() == text.count() else text


def _without_keywords(text: str) -> tuple[str, int]:
    """Cut off the FCS keywords that FlowJo puts above a table, and count their lines."""
    block = _KEYWORD_BLOCK.match(text)
    if not block or not re.search(r"\$(TOT|PAR)\b", block[0]):
        return text, 0
    return text[block.end() :], len(block[0].splitlines())


def _find_layout(content: bytes, skipped: int, is_sheet: bool) -> tuple[str, list[str], int, list[list[str]]]:
    """Give the delimiter, the header, its line, and the first rows below it."""
    with io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="") as file:
        lines = file.readlines(_BYTES_INSPECTED)[:_LINES_INSPECTED]
    filled = sum(bool(line.strip()) for line in lines)
    if any("\0" in line for line in lines):
        raise ValueError('It is not text. Save it as "CSV UTF-8".')
    counts = {mark: sum(mark in line for line in lines) for mark in _DELIMITERS}
    likely = [mark for mark in _DELIMITERS if 2 * counts[mark] >= filled]
    for delimiter in [*likely, max(counts, key=lambda mark: counts[mark])]:
        # A row's width leaves out the empty cells that spreadsheets pad it with.
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in reader]
        widths = [max((i + 1 for i, cell in enumerate(row) if cell), default=0) for row in rows]
        if sum(width > 1 for width in widths) > widths.count(1):
            break
    else:
        if not (is_sheet and any(widths)):
            raise ValueError("It has no table. It needs columns parted by commas, semicolons or tabs.")

    usual = statistics.mode([width for width in reversed(widths) if width > 1] or [1])
    # A title has few cells, however it is padded. R leaves the row names' column out of the header.
    line = next(i for i, row in enumerate(rows) if widths[i] >= usual or sum(map(bool, row)) == usual - 1 > 1)
    header = [""] * (usual - len(rows[line])) + rows[line]
    if 2 * sum(bool(_NUMBER.fullmatch(name)) for name in header) >= sum(map(bool, header)):
        raise ValueError(
            f"Line {skipped + line + 1} holds numbers, where the columns' names belong. Add a header."
        )
    below = [row for row, width in zip(rows[line + 1 :], widths[line + 1 :], strict=True) if width]
    if not below:
        raise ValueError(f"It has no rows below the header in line {skipped + line + 1}.")
    return delimiter, [" ".join(name.split()) for name in header], skipped + line + 1, below


def _decimal_mark(cells: list[str], delimiter: str, small_numbers: bool) -> str:
    """Tell 1,5 from 1.5, and stop if the only marks could as well part thousands."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    marked = {mark: [cell for cell in numbers if mark in cell] for mark in ".,"}
    sure = {
        mark: sum(small_numbers or not re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell) for cell in found)
        for mark, found in marked.items()
    }
    if any(sure.values()):
        return max(sure, key=lambda mark: sure[mark])
    if doubtful := marked[","] or (marked["."] if delimiter != "," else []):
        raise ValueError(
            f"{doubtful[0]!r} could be a fraction or thousands. If it is a fraction, pass "
            f'decimal="{doubtful[0][-4]}". If not, save the file without thousands separators.'
        )
    return "."
