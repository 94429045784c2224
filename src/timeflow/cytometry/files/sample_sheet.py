"""Add the columns of a sample sheet to the cells."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from timeflow import keys
from timeflow.cytometry.files.sources import AnyPath, blaming, composed, sample_name
from timeflow.cytometry.files.table_events import label_values
from timeflow.cytometry.files.tables import as_numbers, read_table, with_index_as_column
from timeflow.progress import logger


def describe_samples(
    sheet: AnyPath | pd.DataFrame, files: Mapping[str, Path], decimal: str | None, *, expect_all: bool = False
) -> pd.DataFrame:
    """Get the sheet's row for each file, in the order of `files`. `expect_all` warns of the other rows."""
    if isinstance(sheet, pd.DataFrame):
        table = with_index_as_column(sheet)
        return _rows_of(table, table, files, expect_all)
    path = Path(sheet).expanduser()
    with blaming(path):
        text = read_table(path, decimal, lambda position, name: True, is_sheet=True)
        names = {name for name in text if name == keys.SAMPLE or _holds_names(text[name].dropna())}
        table = read_table(path, decimal, lambda _, name: name in names, is_sheet=True)
        return _rows_of(table, text, files, expect_all)


def _holds_names(cells: pd.Series) -> bool:
    """Tell names from numbers: 007 is not 7, and mouse 1.10 is not mouse 1.1."""
    numbers = as_numbers(cells.drop_duplicates().str.replace(",", "."), ".")
    return cells.str.fullmatch(r"0\d+").any() or not numbers[numbers % 1 > 0].is_unique


def _rows_of(
    table: pd.DataFrame, text: pd.DataFrame, files: Mapping[str, Path], expect_all: bool
) -> pd.DataFrame:
    suffixes = {sample: composed(path.name).removeprefix(sample_name(path)) for sample, path in files.items()}
    spellings = {
        composed(spelling).casefold(): sample
        for sample, path in files.items()
        for spelling in (f"{path.parent.name}/{path.name}", str(path), sample + suffixes[sample], sample)
    }

    def sample_of(cell: object) -> str | None:
        name = composed(str(cell)).strip().replace("\\", "/")
        return (
            name
            if name in files
            else spellings.get(name.casefold()) or spellings.get(Path(name).name.casefold())
        )

    matches = {name: text[name].astype(object).map(sample_of) for name in text}
    key = _file_column(text, matches)
    samples = matches[key].dropna()
    if missing := [sample for sample in files if sample not in set(samples)]:
        raise ValueError(
            f"The sample sheet has no row for {missing[:5]}. One of its columns must hold each file's name; "
            f"{key!r} holds {text[key].dropna().tolist()[:5]}."
        )
    if expect_all and (absent := text[key][matches[key].isna()].dropna().tolist()):
        logger.warning(
            "%d row(s) of the sample sheet have no result, and are left out: %s", len(absent), absent[:20]
        )
    if samples.duplicated().any():
        repeated = samples[samples.duplicated()].iloc[0]
        raise ValueError(f"The sample sheet has several rows for {repeated!r}. Keep one.")
    rows = table.loc[pd.Series(samples.index, index=samples.to_numpy())[list(files)]].drop(columns=key)
    for name, column in rows.select_dtypes(exclude="number").items():
        cells = column.dropna().astype(str)
        odd = cells[as_numbers(cells, ".").isna() & as_numbers(cells, ",").isna()]
        if 0 < len(odd) <= len(cells) / 2:
            logger.warning("The sample sheet's %r is read as text, since it holds %r.", name, odd.iloc[0])
    return pd.DataFrame({keys.storable(name): label_values(rows[name]) for name in rows if name})


def _file_column(text: pd.DataFrame, matches: Mapping[str, pd.Series]) -> str:
    """Choose the column that names the files. Bare numbers fit ``1.fcs`` by chance, so they come last."""

    def rank(name: str) -> tuple[bool, bool, int]:
        found = text[name][matches[name].notna()].astype(str).str.strip()
        spelled_out = not found.str.isdecimal().all()
        return spelled_out, spelled_out or (name != "" and len(found) > 0), matches[name].nunique()

    key = max(matches, key=rank)
    for rival, samples in matches.items():
        if rank(rival) == rank(key) and not samples.equals(matches[key]):
            raise ValueError(
                f"The columns {key!r} and {rival!r} both hold the files' names, and disagree. Delete one, "
                "or write the files' names with their suffix."
            )
    return key
