"""Read times from labels such as ``24h``, ``D2`` and ``E7.5``."""

import re
from collections.abc import Sequence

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
