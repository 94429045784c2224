"""Read when the cells of a time course were captured."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.data.design import read_labels
from timeflow.data.slots import entry, require_cells
from timeflow.data.times import are_dates, are_times, category_times
from timeflow.numerics.arrays import Floats, Ints
from timeflow.progress import logger

MAX_CAPTURES = 1_000
_CAPTURE_COLUMN = re.compile(
    r"(capture|collection)?[ _.]?(time|time[ _.]?point|hours?|days?|weeks?)|capture", re.I
)
_MOST_UNASKED = 30  # More values than this are a cytometer's clock.


@dataclass(frozen=True)
class Captures:
    """The distinct capture times in order, their labels and unit, and each cell's place among them."""

    times: Floats
    labels: list[str]
    unit: str
    codes: Ints

    def per_capture(self, given: float | Sequence[float] | Mapping[Any, float], default: Floats) -> Floats:
        """Spread one number, a number for each capture, or ``{label or time: number}`` over the captures."""
        if not isinstance(given, Mapping | pd.Series):
            if np.ndim(given) and np.shape(given) != self.times.shape:
                raise ValueError(f"Give one number, or one for each of the capture times {self.labels}.")
            return np.broadcast_to(np.asarray(given, dtype=np.float64), self.times.shape).copy()
        places = {name: i for names in (self.times.tolist(), self.labels) for i, name in enumerate(names)}
        values = default.copy()
        for name, value in given.items():
            if name not in places:
                raise KeyError(f"There is no capture time {name!r}. Choose from {self.labels}.")
            values[places[name]] = value
        return values


def read_captures(adata: AnnData, key: str) -> Captures:
    """Read the capture times, or raise an error that says why they cannot be told."""
    column = entry(adata.obs, key, "obs")
    require_cells(adata)
    labels = pd.Categorical(column)
    if missing := int(labels.isna().sum()):
        raise ValueError(
            f"{missing:,} cells have no capture time in obs[{key!r}]. "
            f"Fill them in, or drop them: adata[adata.obs[{key!r}].notna()]."
        )
    used = np.flatnonzero(np.bincount(labels.codes))
    if len(used) > MAX_CAPTURES:
        raise ValueError(
            f"obs[{key!r}] has {len(used):,} distinct values, more than the limit of {MAX_CAPTURES:,} "
            "capture times. Round them, or name the column that tells when cells were collected."
        )
    stated, names, unit = category_times(labels.categories[used], used if labels.ordered else None, key)
    times, first, places = np.unique(stated, return_index=True, return_inverse=True)
    if not np.isfinite(times).all():
        raise ValueError(f"obs[{key!r}] holds infinite times. Correct them, or drop those cells.")
    return Captures(times, [names[i] for i in first], unit, places[np.searchsorted(used, labels.codes)])


def times_on_course(adata: AnnData, key: str, course: Mapping[str, Any]) -> Floats:
    """Read new cells' capture times on the clock of a `course`, from its labels, times and unit.

    Cells without a label have no time.
    """
    labels, known = read_labels(adata, key), pd.Series(course["times"], course["labels"])
    times = known.reindex(labels.categories)
    if len(new := times.index[times.isna()]):
        column = pd.Categorical(adata.obs[key])
        stated = column.categories.map(str)
        if are_dates([*known.index, *new]):
            hours = category_times(pd.Index([known.index[0], *new]), None, key)[0]
            times[new] = known.iloc[0] + hours[1:] - hours[0]
        elif column.ordered and not are_times(known.index):
            # The course counted its ordered categories, so new ones lie between its own.
            if len(places := np.flatnonzero(stated.isin(known.index))) > 1:
                wanted = stated.get_indexer(new)
                beyond = wanted - wanted.clip(places[0], places[-1])
                times[new] = np.interp(wanted, places, known[stated[places]]) + beyond
            else:
                logger.warning(
                    "The course has no captures %s, so their cells are placed by their genes alone. To use "
                    "their order, give obs[%r] the course's categories too.",
                    *(list(new[:20]), key),
                )
        else:
            times[new], _, unit = category_times(column.categories[stated.get_indexer(new)], None, key)
            if unit != course["unit"] or are_dates(new) or are_dates(known.index):
                raise ValueError(
                    f"obs[{key!r}] has times such as {new[0]!r}, and the course such as "
                    f"{known.index[-1]!r}. Write them in the course's unit, or pass capture_key=False."
                )
    return np.append(times.to_numpy(np.float64), np.nan)[labels.codes]


def stated_captures(adata: AnnData) -> Iterator[tuple[str, Ints]]:
    """Yield each column that is named like capture times, with the cells' places among them."""
    for key in adata.obs.columns:
        if _CAPTURE_COLUMN.fullmatch(str(key)) and 2 <= adata.obs[key].nunique() <= _MOST_UNASKED:
            with suppress(ValueError):
                yield key, read_captures(adata, key).codes
