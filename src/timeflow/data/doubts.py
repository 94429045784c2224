"""What speaks against taking a result as it is. The log, the tables, the plots and the report share it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from math import nan
from typing import Self

import pandas as pd

from timeflow.progress import logger


@dataclass(frozen=True)
class Doubt:
    """A `message` that names the cause and the cure, and any stretch of a `lineage` that it is about."""

    kind: str
    message: str
    lineage: str = ""
    start: float = nan
    end: float = nan

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Give lineages new names, also where the message quotes them."""
        quoted = {repr(old): repr(new) for old, new in names.items()}
        message = re.sub("|".join(map(re.escape, quoted)), lambda found: quoted[found[0]], self.message)
        return replace(self, lineage=names.get(self.lineage, self.lineage), message=message)


def doubt_table(doubts: Iterable[Doubt]) -> pd.DataFrame:
    """Give a row for each."""
    table = pd.DataFrame(list(doubts), columns=[field.name for field in fields(Doubt)])
    return table.astype({"start": float, "end": float}).rename(index=str)


def log_doubts(doubts: Iterable[Doubt]) -> None:
    """Warn of each. A doubt about several lineages has a row for each, and one message."""
    for message in dict.fromkeys(doubt.message for doubt in doubts):
        logger.warning("%s", message, extra={"is_doubt": True})
