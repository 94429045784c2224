"""Give the levels and the differences in a table in the units of the instrument."""

from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from timeflow.cytometry.units import Units

UnitChoice: TypeAlias = Literal["transformed", "instrument"]


def wants_instrument(units: UnitChoice) -> bool:
    """Check the choice of units."""
    if units not in ("transformed", "instrument"):
        raise ValueError(f'units must be "transformed" or "instrument", not {units!r}.')
    return units == "instrument"


def measured(table: pd.DataFrame, stored: pd.Series, units: Units) -> pd.Series:
    """Take some `stored` levels back, each by the ``marker`` in its row of the `table`."""
    levels = stored.to_numpy(np.float64, copy=True)
    for marker, rows in table.groupby("marker", observed=True).indices.items():
        if marker in units.parameters:
            levels[rows] = units.readings(marker).measured(levels[rows])
    return pd.Series(levels, table.index)


def measured_spread(table: pd.DataFrame, level: pd.Series, spread: pd.Series, units: Units) -> pd.Series:
    """Take a standard deviation back, as half the distance between the levels at either side."""
    half = (measured(table, level + spread, units) - measured(table, level - spread, units)) / 2
    return half.where(table["marker"].isin(units.parameters), spread)


def measured_effects(table: pd.DataFrame, units: Units) -> pd.DataFrame:
    """Give both sides' levels, their difference and their ``ratio``. `table` has the ``control``'s level."""
    control, known = table["control"], table["marker"].isin(units.parameters)
    table = table.assign(case=control + table["effect"])
    base, case = measured(table, control, units), measured(table, table["case"], units)
    columns = {"control": base, "case": case}
    for name in ("effect", "lower", "upper"):
        columns[name] = measured(table, control + table[name], units) - base
    for side in ("control", "case"):
        if f"{side}_sd" in table:
            columns[f"{side}_sd"] = measured_spread(table, table[side], table[f"{side}_sd"], units)
    is_bright = np.minimum(base, case) > table["marker"].map(units.least_bright).astype(float)
    ratio = (case / base).where(is_bright).where(table["measure"] == "marker", 2 ** table["effect"])
    table = table.assign(**{name: own.where(known, table[name]) for name, own in columns.items()})
    table.insert(table.columns.get_loc("upper") + 1, "ratio", ratio)
    return table
