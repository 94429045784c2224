"""Run the tests of each contrast, and tabulate them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from timeflow.access.contrasts import Contrast
from timeflow.core.arrays import Floats
from timeflow.core.cohort import profiles
from timeflow.core.cohort.inference import MIN_SAMPLES, Design, Difference, difference, p_values
from timeflow.core.cohort.summary import Summary
from timeflow.progress import logger, progress_bar

UNPLACED = "no pseudotime"
MAX_CURVES = 200_000
_CURVE = ["contrast", "lineage", "measure", "marker"]
_AT_PEAK = ["time", "effect", "lower", "upper", "statistic"]


def compare_summaries(
    summary: Summary,
    contrasts: Sequence[Contrast],
    paired: bool,
    n_joint: int,
    alpha: float,
    rng: np.random.Generator,
) -> dict[str, pd.DataFrame]:
    """Give the tables of :func:`timeflow.tl.compare`. `n_joint` contrasts share one `alpha`."""
    if len(contrasts) * len(summary.lineages) * len(summary.markers) > MAX_CURVES:
        raise ValueError(f"That is over {MAX_CURVES:,} curves. Choose fewer with markers= or lineages=.")
    # One seed for all, so that a patient's score does not depend on who else is scored.
    seed, parts, overview, least = rng.integers(2**63), [], [], 0.0
    with progress_bar("Comparing", len(contrasts)) as bar:
        for contrast in contrasts:
            rows = np.concatenate([contrast.cases, contrast.controls])
            design = Design.of(
                np.arange(len(rows)) < len(contrast.cases), paired, np.random.default_rng(seed)
            )
            parts.append(_curves(summary.of_samples(rows), design, n_joint).assign(contrast=contrast.name))
            overview.append((contrast.name, len(contrast.cases), len(contrast.controls), design.method))
            least = max(least, design.least_p * (design.method != "none"))
            bar.update()
    if (least := least * n_joint * (2 if summary.markers else 1)) > alpha:
        logger.warning(
            "Some comparisons cannot reach an adjusted p-value below %.2g, which is over alpha.", least
        )
    described = pd.DataFrame(overview, columns=["contrast", "cases", "controls", "test"])
    _warn_of_few_samples(described, parts)

    curves = pd.concat(parts, ignore_index=True)
    curves = curves.astype({name: pd.CategoricalDtype(curves[name].unique()) for name in _CURVE})
    curves = curves[[*_CURVE, *curves.columns.drop(_CURVE)]]
    curve = curves.groupby(_CURVE, observed=True, sort=False).ngroup()
    outside = ((curves["lower"] > 0) | (curves["upper"] < 0)).astype(float).where(curves["lower"].notna())
    for name, scores in {
        "outside": outside.groupby(curves["contrast"], observed=True).mean(),
        "p_adjusted": curves.groupby("contrast", observed=True)["p_adjusted"].min(),
    }.items():
        described[name] = scores.reindex(described["contrast"]).to_numpy()
    tables = {
        "findings": _findings(curves, curve, alpha),
        "tests": _ranked(_peaks(curves, curve))[[*_CURVE, *_AT_PEAK, "p_value", "p_adjusted"]],
        "curves": curves.drop(columns=["step", "p_value"]),
        "contrasts": described,
    }
    return {name: table.reset_index(drop=True) for name, table in tables.items()}


def _curves(summary: Summary, design: Design, n_joint: int) -> pd.DataFrame:
    """Test one contrast. Cell numbers get half of alpha, so that the many markers do not drown them."""
    lineages, grid = summary.lineages, np.interp(profiles.GRID, [0, 1], summary.span)
    families = [
        {"abundance": profiles.abundance(summary, design.is_case), "share": profiles.shares(summary)},
        *([{"marker": profiles.expression(summary, design.is_case)}] if summary.markers else []),
    ]
    names = {
        "abundance": [(lineage, "") for lineage in lineages],
        "share": [(lineage, "") for lineage in [UNPLACED, *lineages[1:]]],
        "marker": [(lineage, marker) for lineage in lineages for marker in summary.markers],
    }
    tables = []
    for family in families:
        differences = [difference(member, design) for member in family.values()]
        for (measure, member), found, (plain, adjusted) in zip(
            family.items(), differences, p_values(differences), strict=True
        ):
            curve, step = np.nonzero(member.supported)
            table = pd.DataFrame(names[measure], columns=["lineage", "marker"]).iloc[curve]
            tables.append(
                table.assign(
                    measure=measure,
                    step=step,
                    time=np.nan if measure == "share" else grid[step],
                    **{name: v[curve, step] for name, v in _estimates(member.values, found, design).items()},
                    p_value=plain[curve],
                    p_adjusted=np.minimum(adjusted[curve, step] * len(families) * n_joint, 1),
                )
            )
    return pd.concat(tables)


def _estimates(values: Floats, found: Difference, design: Design) -> dict[str, Floats]:
    estimates: dict[str, Floats] = {}
    for side, own in {"control": values[~design.is_case], "case": values[design.is_case]}.items():
        spread = own.std(axis=0, ddof=1) if len(own) > 1 else np.full(own.shape[1:], np.nan)
        estimates |= {side: own.mean(axis=0), f"{side}_sd": spread}
    band = {"lower": found.effect - found.margin, "upper": found.effect + found.margin}
    return estimates | {"effect": found.effect, **band, "statistic": found.statistic}


def _peaks(curves: pd.DataFrame, groups: pd.Series) -> pd.DataFrame:
    """Take each group's clearest row, or without a test its largest effect."""
    return curves.loc[curves["statistic"].fillna(curves["effect"]).abs().groupby(groups).idxmax()]


def _ranked(table: pd.DataFrame) -> pd.DataFrame:
    return table.iloc[
        np.lexsort([-table["statistic"].abs(), table["p_adjusted"], table["contrast"].cat.codes])
    ]


def _findings(curves: pd.DataFrame, curve: pd.Series, alpha: float) -> pd.DataFrame:
    """Join neighbouring times that differ in the same direction."""
    hits = curves[curves["p_adjusted"] <= alpha]
    begins = (
        (curve[hits.index].diff() != 0) | (hits["step"].diff() != 1) | (np.sign(hits["effect"]).diff() != 0)
    )
    times = hits["time"].groupby(stretch := begins.cumsum())
    hits = hits.assign(
        start=times.transform("min"),
        end=times.transform("max"),
        direction=pd.Categorical.from_codes((hits["effect"] > 0).astype(int), ["down", "up"]),
    )
    return _ranked(_peaks(hits, stretch))[[*_CURVE, "direction", "start", "end", *_AT_PEAK, "p_adjusted"]]


def _warn_of_few_samples(contrasts: pd.DataFrame, curves: list[pd.DataFrame]) -> None:
    if len(untested := contrasts[contrasts["test"] == "none"]):
        listed = [
            f"{row.contrast} ({row.cases} against {row.controls})" for row in untested.head(5).itertuples()
        ]
        logger.warning(
            "There are too few samples to test %s. The effects have no p-values. A test needs %d samples "
            "on one side, or as many pairs, and more cells do not make up for that.",
            ", ".join(listed),
            MIN_SAMPLES,
        )
    bare = [
        name for name, table in zip(contrasts["contrast"], curves, strict=True) if table["time"].isna().all()
    ]
    if bare:
        logger.warning("%s have too few cells with a pseudotime for any curve to be tested.", bare[:5])
