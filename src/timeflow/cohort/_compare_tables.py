"""Run the tests of each contrast, and tabulate them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from timeflow.access.contrasts import Contrast
from timeflow.cohort._findings import CURVE, distinct_effects, findings_of, tests_of
from timeflow.core.cohort.inference import like_staining
from timeflow.core.cohort.measures import Measured, compare_measures
from timeflow.core.cohort.profiles import GRID, undecided
from timeflow.core.cohort.regression import MIN_SAMPLES, Design
from timeflow.core.cohort.summary import UNPLACED, Summary
from timeflow.core.threads import in_threads, one_blas_thread
from timeflow.progress import logger

MAX_CURVES = 200_000
_FEWEST_DRAWN = 3  # A sample's own curve is left open where fewer cells lie behind it.


@dataclass(frozen=True)
class Plan:
    """What to test. `n_joint` contrasts share one `alpha`.

    `anchored` says that anchor samples have corrected the staining, and `placed_aligned` that it at least
    did not move the cells along time.
    """

    contrasts: Sequence[Contrast]
    designs: Sequence[Design]
    n_joint: int
    alpha: float
    anchored: bool
    placed_aligned: bool


def compare_summaries(summary: Summary, plan: Plan, rng: np.random.Generator) -> dict[str, Any]:
    """Give the tables of :func:`timeflow.tl.compare`, and each sample's curves."""
    if len(plan.contrasts) * len(summary.lineages) * len(summary.markers) > MAX_CURVES:
        raise ValueError(f"That is over {MAX_CURVES:,} curves. Choose fewer with markers= or lineages=.")
    names = _curve_names(summary)
    own = np.full((len(summary.cells), len(names), len(GRID)), np.nan, np.float32)
    # One seed for all, so that a patient's score does not depend on who else is scored.
    seed, drawn_by = rng.integers(2**63), np.zeros(len(own), np.intp)
    for number, contrast in enumerate(plan.contrasts):
        drawn_by[contrast.rows] = number  # Controls are in many contrasts, of which one writes their curves.

    def test(number: int) -> list[tuple[Any, float]]:
        rows, design, found = plan.contrasts[number].rows, plan.designs[number], []
        part, drawing = summary.of_samples(rows), drawn_by[rows] == number
        results = compare_measures(part, design, plan.alpha, plan.n_joint, np.random.default_rng(seed))
        for measure, result in results.items():
            first, values = int((names["measure"] == measure).argmax()), result.profiles.values[drawing]
            enough = (result.profiles.cells[drawing] >= _FEWEST_DRAWN) | (measure == "share")
            place = rows[drawing], slice(first, first + values.shape[1]), slice(values.shape[2])
            own[place] = np.where(enough, values, np.nan)
            found.append((_points(result, measure, part, first, number), result.least_p * design.testable))
        return found

    with one_blas_thread():
        tested = list(chain(*in_threads(test, range(len(plan.contrasts)), "Comparing")))
    parts, least_p = [points for points, _ in tested], max(p for _, p in tested)
    if least_p > plan.alpha:
        logger.warning(
            "Some tests cannot reach an adjusted p-value below %.2g, which is over alpha.", least_p
        )

    curves = _curves(parts, names, plan, summary)
    findings = findings_of(curves, plan.alpha, plan.placed_aligned)
    tables = {
        "effects": distinct_effects(findings),
        "findings": findings.drop(columns="undecided"),
        "tests": tests_of(curves),
        "curves": curves.drop(columns=["curve", "step", "p_value", "staining", "undecided"]),
        "contrasts": _contrasts(plan, curves),
    }
    sides = np.zeros((len(plan.contrasts), len(own)), np.int8)
    for side, contrast in zip(sides, plan.contrasts, strict=True):
        side[contrast.cases], side[contrast.controls] = 1, -1
    sample_curves = {"curves": names.rename(index=str), "values": own, "sides": sides}
    return {name: table.reset_index(drop=True) for name, table in tables.items()} | {
        "sample_curves": sample_curves
    }


def _curve_names(summary: Summary) -> pd.DataFrame:
    rows = [
        *((lineage, "abundance", "") for lineage in summary.lineages),
        *((lineage, "share", "") for lineage in [UNPLACED, *summary.lineages[1:]]),
        *((lineage, "marker", marker) for lineage in summary.lineages for marker in summary.markers),
    ]
    names = pd.DataFrame(rows, columns=CURVE[1:])
    return names.astype({name: pd.CategoricalDtype(column.unique()) for name, column in names.items()})


def _points(result: Measured, measure: str, summary: Summary, first: int, contrast: int) -> dict[str, Any]:
    """List the times with enough cells. The measure's curves are numbered from `first`."""
    found, supported = result.difference, result.profiles.supported
    neither = np.zeros_like(supported)
    columns = {
        "control": found.control,
        "control_sd": found.control_sd,
        "case": found.control + found.effect,
        "case_sd": found.case_sd,
        "effect": found.effect,
        "lower": found.effect - found.margin,
        "upper": found.effect + found.margin,
        "statistic": found.statistic,
        "p_value": found.p_value,
        "p_adjusted": found.p_adjusted,
        "staining": like_staining(found, len(summary.markers)) if measure == "marker" else neither,
        "undecided": undecided(summary) if measure == "abundance" else neither,
    }
    curve, step = np.nonzero(supported)
    places = {"contrast": np.full(len(step), contrast), "curve": first + curve, "step": step}
    return places | {name: values[supported] for name, values in columns.items()}


def _curves(parts: list[dict[str, Any]], names: pd.DataFrame, plan: Plan, summary: Summary) -> pd.DataFrame:
    points = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    contrast = points.pop("contrast")
    labels = {name: column.array[points["curve"]] for name, column in names.items()}
    time = np.where(
        labels["measure"] == "share", np.nan, np.interp(GRID, [0, 1], summary.span)[points["step"]]
    )
    points["curve"] += contrast * len(names)
    points["staining"] &= not plan.anchored
    contrasts = pd.Categorical.from_codes(contrast, [contrast.name for contrast in plan.contrasts])
    return pd.DataFrame({"contrast": contrasts, **labels, "time": time, **points})


def _contrasts(plan: Plan, curves: pd.DataFrame) -> pd.DataFrame:
    outside = ((curves["lower"] > 0) | (curves["upper"] < 0)).astype(float).where(curves["lower"].notna())
    by_contrast = (
        curves[["p_adjusted", "time"]].assign(outside=outside).groupby(curves["contrast"], observed=False)
    )
    table = pd.DataFrame(
        {
            "contrast": [contrast.name for contrast in plan.contrasts],
            "cases": [len(contrast.cases) for contrast in plan.contrasts],
            "controls": [len(contrast.controls) for contrast in plan.contrasts],
            "test": ["rotation" if design.testable else "none" for design in plan.designs],
            "outside": by_contrast["outside"].mean().to_numpy(),
            "p_adjusted": by_contrast["p_adjusted"].min().to_numpy(),
        }
    )
    if len(untested := table[table["test"] == "none"].head(5)):
        logger.warning(
            "There are too few samples to test %s. The effects have no p-values. A test needs %d samples "
            "on one side, or as many pairs, and covariates use some up. More cells do not make up for that.",
            ", ".join(
                f"{row.contrast} ({row.cases} against {row.controls})" for row in untested.itertuples()
            ),
            MIN_SAMPLES,
        )
    if bare := list(table["contrast"][by_contrast["time"].count().to_numpy() == 0]):
        logger.warning("%s have too few cells with a pseudotime for any curve to be tested.", bare[:5])
    return table
