"""Read labels as times: numbers, dates, ordered categories, or text such as ``24h`` and ``E7.5``."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import Floats, Ints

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


def are_dates(labels: Iterable[str]) -> bool:
    """Tell whether all are dates in the ISO form."""
    return all(_ISO_DATE.fullmatch(label.strip()) for label in labels)


def are_times(labels: Iterable[str]) -> bool:
    """Tell whether each names a time."""
    return all(map(_parse, labels))


def category_times(categories: pd.Index, ranks: Ints | None, key: str) -> tuple[Floats, list[str], str]:
    """Give the categories' times, names and unit. `ranks` are their places in a stated order, if any."""
    names = list(map(str, categories))
    if are_dates(names):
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
                raise ValueError(f"The values in obs[{key!r}] are ambiguous: {error}. {_CURE}") from None
            return ranks.astype(np.float64), names, ""
    if ranks is not None and times != sorted(times):
        raise ValueError(
            f"The order of obs[{key!r}] contradicts the times that its categories name: {names[:20]}. "
            "Reorder them, or drop the order with .cat.as_unordered()."
        )
    return np.array(times), names, unit
