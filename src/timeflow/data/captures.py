"""Read capture times: numbers, dates, ordered categories, or text such as ``24h`` and ``E7.5``."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.data.design import read_labels
from timeflow.data.slots import entry, require_cells
from timeflow.numerics.arrays import Floats, Ints
from timeflow.progress import logger

_SECONDS = {"s": 1, "min": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_SPELLINGS = {
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?|hp[fit]",
    "d": "d|days?|dp[cfit]|div",
    "w": "w|wks?|weeks?|wp[cfi]|pcw|gw",
    # These count time too, but cannot be mixed with other units. An "m" may be minutes or months.
    "m": "m",
    "months": "mo|months?",
    "years": "y|yrs?|years?",
    "E": "e",
    "P": "p",
    "ZT": "zt",
    "CT": "ct",
    "": "|t|tp|time|time[ _]?point",
}
# A hyphen after a word could be a minus sign, so "day-1" does not match.
_LABEL = re.compile(r"(?:([a-z][a-z _]*?)[ _]*(?!-))?(-?(?:\d+\.?\d*|\.\d+))[ _-]*([a-z]*)")
MAX_CAPTURES = 1_000
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].+)?")
_CURE = "Use a column of numbers, or an ordered categorical: pd.Categorical(labels, [...], ordered=True)."


def parse_times(labels: Sequence[str]) -> tuple[list[float], str]:
    """Give each label's time, and their unit, which is the smallest if they differ.

    Raises ValueError, which lists the labels at fault, if any is not a time or the units do not convert.
    """
    parsed = [_parse(label) for label in labels]
    if unread := [label for label, time in zip(labels, parsed, strict=True) if time is None]:
        raise ValueError(f"these labels are not times: {unread[:20]}")
    times = [time for time in parsed if time is not None]
    # Beside hours or seconds alone, an "m" is no month.
    if set() < {unit for _, unit in times} - {"m", ""} <= {"s", "h"}:
        times = [(number, "min" if unit == "m" else unit) for number, unit in times]
    # Zero needs no unit.
    units = {unit for number, unit in times if unit or number} or {""}
    if len(units) == 1:
        return [number for number, _ in times], units.pop()
    if not units <= _SECONDS.keys():
        raise ValueError(f"these labels are in units that do not convert to each other: {list(labels[:20])}")
    smallest = min(units, key=_SECONDS.__getitem__)
    return [number * _SECONDS.get(unit, 0) / _SECONDS[smallest] for number, unit in times], smallest


def _parse(label: str) -> tuple[float, str] | None:
    match = _LABEL.fullmatch(label.strip().casefold())
    if match is None:
        return None
    units = {
        next((unit for unit, spelling in _SPELLINGS.items() if re.fullmatch(spelling, word or "")), None)
        for word in (match[1], match[3])
    } - {""}
    if None in units or len(units) > 1:
        return None
    return float(match[2]), next(iter(units), None) or ""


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
    category_times, names, unit = _category_times(
        labels.categories[used], used if labels.ordered else None, key
    )
    times, first, places = np.unique(category_times, return_index=True, return_inverse=True)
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
        if _are_dates([*known.index, *new]):
            hours = _category_times(pd.Index([known.index[0], *new]), None, key)[0]
            times[new] = known.iloc[0] + hours[1:] - hours[0]
        elif column.ordered and not _are_times(known.index):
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
            times[new], _, unit = _category_times(column.categories[stated.get_indexer(new)], None, key)
            if unit != course["unit"] or _are_dates(new) or _are_dates(known.index):
                raise ValueError(
                    f"obs[{key!r}] has times such as {new[0]!r}, and the course such as "
                    f"{known.index[-1]!r}. Write them in the course's unit, or pass capture_key=False."
                )
    return np.append(times.to_numpy(np.float64), np.nan)[labels.codes]


def _are_dates(labels: Iterable[str]) -> bool:
    return all(_ISO_DATE.fullmatch(label.strip()) for label in labels)


def _are_times(labels: Iterable[str]) -> bool:
    return all(map(_parse, labels))


def _category_times(categories: pd.Index, ranks: Ints | None, key: str) -> tuple[Floats, list[str], str]:
    """Give the categories' times, names and unit. `ranks` are their places in a stated order, if any."""
    names = list(map(str, categories))
    if _are_dates(names):
        categories = pd.to_datetime(
            [name.strip() for name in names], format="ISO8601", utc=True, errors="coerce"
        )
        if wrong := [name for name, bad in zip(names, categories.isna(), strict=True) if bad]:
            raise ValueError(f"obs[{key!r}] holds dates that do not exist: {wrong[:20]}. Correct them.")
        categories = categories - categories.min()
    if isinstance(categories, pd.TimedeltaIndex):
        return categories.total_seconds().to_numpy() / 3_600, names, "h"
    if pd.api.types.is_any_real_numeric_dtype(categories):
        # By way of text, a single-precision 0.1 stays 0.1.
        names = [str(number).removesuffix(".0") for number in categories.to_numpy()]
        times, unit = list(map(float, names)), ""
    else:
        try:
            times, unit = parse_times(names)
        except ValueError as error:
            if ranks is None:
                raise ValueError(
                    f"The capture times in obs[{key!r}] are ambiguous: {error}. {_CURE}"
                ) from None
            return ranks.astype(np.float64), names, ""
    if ranks is not None and times != sorted(times):
        raise ValueError(
            f"The order of obs[{key!r}] contradicts the times that its categories name: {names[:20]}. "
            "Reorder them, or drop the order with .cat.as_unordered()."
        )
    return np.array(times), names, unit
