"""Condense the tested points of all curves to findings, and those to distinct effects."""

from typing import Any

import numpy as np
import pandas as pd

from timeflow.core.cohort.summary import ALL_CELLS

CURVE = ["contrast", "lineage", "measure", "marker"]
_AT_PEAK = ["time", "effect", "lower", "upper", "statistic"]


def tests_of(curves: pd.DataFrame) -> pd.DataFrame:
    """Give each curve at its clearest time."""
    return _ranked(_peaks(curves, curves["curve"]))[[*CURVE, *_AT_PEAK, "p_value", "p_adjusted"]]


def findings_of(curves: pd.DataFrame, alpha: float, placed_aligned: bool) -> pd.DataFrame:
    """Join neighbouring times that differ in the same direction."""
    hits = curves[curves["p_adjusted"] <= alpha]
    begins = (hits["curve"].diff() != 0) | (hits["step"].diff() != 1) | (np.sign(hits["effect"]).diff() != 0)
    times = hits["time"].groupby(stretch := begins.cumsum())
    hits = hits.assign(
        start=times.transform("min"),
        end=times.transform("max"),
        direction=pd.Categorical.from_codes((hits["effect"] > 0).astype(int), ["down", "up"]),
    )
    findings = _ranked(_peaks(hits, stretch)).copy()
    if not placed_aligned:
        # A shifted marker also moves cells along time, and from one lineage to another.
        shifted = findings["contrast"].isin(findings.loc[findings["staining"], "contrast"])
        findings["staining"] |= shifted & (findings["measure"] != "marker")
    return findings[[*CURVE, "direction", "start", "end", *_AT_PEAK, "p_adjusted", "staining", "undecided"]]


def distinct_effects(findings: pd.DataFrame) -> pd.DataFrame:
    """Give each effect once, by one of its findings, with all the ``lineages`` that show it.

    A marker that moves one way is one effect wherever it does. Cells that pile up or are missing are one
    effect where the same cells are counted again: in all cells, or in lineages that have not yet parted.
    """
    rows, lineages = [], []
    for (_, measure, *_), group in findings.groupby(
        ["contrast", "measure", "marker", "direction"], observed=True
    ):
        if measure == "abundance":
            effects = _of_same_cells(group)
        else:
            effects = [group] if measure == "marker" else [group.loc[[row]] for row in group.index]
        for effect in effects:
            own = effect[effect["lineage"] != ALL_CELLS]
            named = list(map(str, own["lineage"].unique()))
            # What one lineage alone shows is diluted in all cells, and what many show is clearest there.
            general = effect[effect["lineage"] == ALL_CELLS] if len(named) != 1 else own
            rows.append((general if len(general) else effect).index[0])
            lineages.append(", ".join(named))
    effects = findings.loc[rows].drop(columns="undecided")
    effects = effects.assign(lineages=pd.Series(lineages, rows, object))
    # Strong effects all have the least p-value that the draws allow, so the statistic ranks them.
    return effects.iloc[np.lexsort([-effects["statistic"].abs(), effects["contrast"].cat.codes])]


def _of_same_cells(findings: pd.DataFrame) -> list[pd.DataFrame]:
    """Group findings of abundance, clearest first. Those in all cells come last, to join a lineage's."""
    ordered = findings.iloc[np.argsort(findings["lineage"] == ALL_CELLS, kind="stable")]
    groups: list[list[Any]] = []
    for row in ordered.itertuples():
        for group in groups:
            first = group[0]
            same_cells = row.lineage == ALL_CELLS or (row.undecided and first.undecided)
            if same_cells and row.start <= first.end and first.start <= row.end:
                group.append(row)
                break
        else:
            groups.append([row])
    return [findings.loc[[row[0] for row in group]] for group in groups]


def _peaks(curves: pd.DataFrame, groups: pd.Series) -> pd.DataFrame:
    """Take each group's clearest row, or without a test its largest effect."""
    return curves.loc[curves["statistic"].fillna(curves["effect"]).abs().groupby(groups).idxmax()]


def _ranked(table: pd.DataFrame) -> pd.DataFrame:
    return table.iloc[
        np.lexsort([-table["statistic"].abs(), table["p_adjusted"], table["contrast"].cat.codes])
    ]
