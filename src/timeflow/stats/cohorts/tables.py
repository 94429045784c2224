"""Run the tests of each contrast, and condense them to findings and distinct effects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from timeflow.data.doubts import Doubt
from timeflow.keys import ALL_CELLS, UNPLACED
from timeflow.numerics.threads import in_threads, one_blas_thread
from timeflow.stats.cohorts.contrasts import Contrast
from timeflow.stats.cohorts.inference import Measured, compare_measures, like_staining
from timeflow.stats.cohorts.least_squares import MIN_SAMPLES
from timeflow.stats.cohorts.profiles import GRID, undecided
from timeflow.trajectory.summary import Summary

CURVE = ["contrast", "lineage", "measure", "marker"]
_AT_PEAK = ["time", "effect", "lower", "upper", "statistic"]
MAX_CURVES = 200_000
_FEWEST_DRAWN = 3  # A sample's own curve is left open where fewer cells lie behind it.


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
    stretches = ["direction", "start", "end", *_AT_PEAK, "p_adjusted"]
    return findings[[*CURVE, *stretches, "staining", "smoothing", "undecided"]]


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


@dataclass(frozen=True)
class Plan:
    """What to test. `n_joint` contrasts share one `alpha`, which with `fdr` is a false discovery rate.

    `may_be_staining` says that staining can still differ between the samples, and `placed_aligned` that it
    at least did not move the cells along time.
    """

    contrasts: Sequence[Contrast]
    n_joint: int
    alpha: float
    fdr: bool
    may_be_staining: bool
    placed_aligned: bool


def compare_summaries(
    summary: Summary, plan: Plan, rng: np.random.Generator
) -> tuple[dict[str, Any], list[Doubt]]:
    """Give the tables of :func:`timeflow.tl.compare` with each sample's curves, and the doubts."""
    if len(plan.contrasts) * len(summary.lineages) * len(summary.markers) > MAX_CURVES:
        raise ValueError(f"That is over {MAX_CURVES:,} curves. Choose fewer with markers= or lineages=.")
    names = _curve_names(summary)
    own = np.full((len(summary.cells), len(names), len(GRID)), np.nan, np.float32)
    # One seed for all, so that a patient's score does not depend on who else is scored.
    seed, drawn_by = rng.integers(2**63), np.zeros(len(own), np.intp)
    for number, contrast in enumerate(plan.contrasts):
        drawn_by[contrast.rows] = number  # Controls are in many contrasts, of which one writes their curves.

    def test(number: int) -> list[tuple[Any, float]]:
        rows, layout, found = plan.contrasts[number].rows, plan.contrasts[number].layout, []
        part, drawing = summary.of_samples(rows), drawn_by[rows] == number
        results = compare_measures(
            part, layout, plan.alpha, plan.n_joint, np.random.default_rng(seed), plan.fdr
        )
        for measure, result in results.items():
            first, values = int((names["measure"] == measure).argmax()), result.profiles.values[drawing]
            enough = (result.profiles.cells[drawing] >= _FEWEST_DRAWN) | (measure == "share")
            place = rows[drawing], slice(first, first + values.shape[1]), slice(values.shape[2])
            own[place] = np.where(enough, values, np.nan)
            found.append(
                (_points(result, measure, part, first, number), result.least_p * layout.design.testable)
            )
        return found

    with one_blas_thread():
        tested = list(chain(*in_threads(test, range(len(plan.contrasts)), "Comparing")))
    parts, least_p = [points for points, _ in tested], max(p for _, p in tested)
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
        side[contrast.rows] = np.where(contrast.is_case, 1, -1)
    sample_curves = {"curves": names.rename(index=str), "values": own, "sides": sides}
    content = {name: table.reset_index(drop=True) for name, table in tables.items()}
    return content | {"sample_curves": sample_curves}, list(_doubts(content, least_p, plan.alpha))


def _doubts(tables: dict[str, pd.DataFrame], least_p: float, alpha: float) -> Iterator[Doubt]:
    contrasts, curves = tables["contrasts"], tables["curves"]
    if least_p > alpha:
        message = f"Some tests cannot reach an adjusted p-value below {least_p:.2g}, which is over alpha."
        yield Doubt("few samples", message)
    if len(untested := contrasts[contrasts["test"] == "none"].head(5)):
        named = (
            f"{row.contrast} ({row.cases} {f'against {row.controls}' if row.controls else 'in a trend'})"
            for row in untested.itertuples()
        )
        has_sides = untested["controls"].any()
        needed = f"{MIN_SAMPLES} subjects on one side" if has_sides else f"{2 * MIN_SAMPLES - 1} subjects"
        pooled = " If the conditions are doses or times, trend=True draws on them all."
        yield Doubt(
            "few samples",
            f"There are too few samples to test {', '.join(named)}. The effects have no p-values. A test "
            f"needs {needed}, or {MIN_SAMPLES} who are their own controls, and covariates use some up. More "
            f"cells or repeated samples do not make up for that.{pooled * bool(has_sides)}",
        )
    timed = set(curves["contrast"][curves["time"].notna()].unique())
    if bare := [name for name in contrasts["contrast"] if name not in timed]:
        yield Doubt(
            "few cells", f"{bare[:5]} have too few cells with a pseudotime for any curve to be tested."
        )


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
    places["smoothing"] = result.widths[curve] * (np.nan if measure == "share" else np.ptp(summary.span))
    return places | {name: values[supported] for name, values in columns.items()}


def _curves(parts: list[dict[str, Any]], names: pd.DataFrame, plan: Plan, summary: Summary) -> pd.DataFrame:
    points = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    contrast = points.pop("contrast")
    labels = {name: column.array[points["curve"]] for name, column in names.items()}
    time = np.where(
        labels["measure"] == "share", np.nan, np.interp(GRID, [0, 1], summary.span)[points["step"]]
    )
    points["curve"] += contrast * len(names)
    points["staining"] &= plan.may_be_staining
    contrasts = pd.Categorical.from_codes(contrast, [contrast.name for contrast in plan.contrasts])
    return pd.DataFrame({"contrast": contrasts, **labels, "time": time, **points})


def _contrasts(plan: Plan, curves: pd.DataFrame) -> pd.DataFrame:
    outside = ((curves["lower"] > 0) | (curves["upper"] < 0)).astype(float).where(curves["lower"].notna())
    by_contrast = curves[["p_adjusted"]].assign(outside=outside).groupby(curves["contrast"], observed=False)
    return pd.DataFrame(
        {
            "contrast": [contrast.name for contrast in plan.contrasts],
            "meaning": [contrast.question.meaning for contrast in plan.contrasts],
            "cases": [contrast.sizes[0] for contrast in plan.contrasts],
            "controls": [contrast.sizes[1] for contrast in plan.contrasts],
            "within_subjects": [contrast.within for contrast in plan.contrasts],
            "test": [
                "rotation" if contrast.layout.design.testable else "none" for contrast in plan.contrasts
            ],
            "outside": by_contrast["outside"].mean().to_numpy(),
            "p_adjusted": by_contrast["p_adjusted"].min().to_numpy(),
        }
    )
