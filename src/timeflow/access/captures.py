"""Read capture times from ``obs``, as numbers, ordered categories or text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.access.inputs import entry, require_cells
from timeflow.core.arrays import Floats, Ints
from timeflow.core.time_labels import parse_times

MAX_CAPTURES = 1_000
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].+)?")
_CURE = "Use a column of numbers, or an ordered categorical: pd.Categorical(labels, [...], ordered=True)."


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


def _category_times(categories: pd.Index, ranks: Ints | None, key: str) -> tuple[Floats, list[str], str]:
    """Give the categories' times, names and unit. `ranks` are their places in a stated order, if any."""
    names = list(map(str, categories))
    if all(_ISO_DATE.fullmatch(name.strip()) for name in names):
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
