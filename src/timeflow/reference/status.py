"""The table that tells how each file of a cohort fared."""

from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from timeflow.data.formats.schemas import CHECKS
from timeflow.reference.summaries import FileSummary, list_summaries

if TYPE_CHECKING:
    pass

_COLUMNS = ["file", "status", *CHECKS, "error"]
DONE_BEFORE = "done before"


def with_earlier_files(table: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Add to a result of :func:`project_files` the files that other calls projected into its folder."""
    earlier = [
        status_rows(name, DONE_BEFORE, FileSummary.load(path))
        for name, path in list_summaries(folder).items()
        if not (table["file"] == name).any()
    ]
    return pd.concat([status_table(earlier), table], ignore_index=True) if earlier else table


def status_table(rows: list[pd.DataFrame]) -> pd.DataFrame:
    """Join the rows of several files."""
    table = pd.concat(rows, ignore_index=True).reindex(columns=_COLUMNS)
    texts = dict.fromkeys(["sample", *table.filter(like="_markers"), "error"], "string")
    return table.astype(texts | {"cells": "Int64"}).fillna(dict.fromkeys(texts, ""))


def status_rows(name: str, status: str, summary: FileSummary) -> pd.DataFrame:
    """Give a row for each sample of a file."""
    return pd.DataFrame({"file": name, "status": status, **summary.checks})
