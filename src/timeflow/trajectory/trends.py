"""Fit the curves of an AnnData's markers, for each lineage and group. Tools and plots share this."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.design import read_labels
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.signals import Signals, read_signals
from timeflow.data.slots import column_names
from timeflow.data.values import CountsChoice
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.trajectory.curves import MIN_CELLS, Curves, has_curve, tree_curves, without_strays
from timeflow.trajectory.lineages import Lineage, LineageChoice, Tree
from timeflow.trajectory.splines import N_SPLINES
from timeflow.trajectory.topology import Topology

FALSE_DISCOVERY_RATE = 0.05
MAX_GROUPS = 1_000
MAX_SPLINES = 100
MAX_CURVES = 2_000_000
DIRECTIONS = ("down", "flat", "up")
TEST_COLUMNS = ("effect", "p_value", "p_adjusted")


@dataclass(frozen=True)
class TrendSettings:
    """The arguments of :func:`timeflow.tl.trends` that shape the curves and their tests."""

    pseudotime_key: str = keys.PSEUDOTIME
    groupby: str | None = None
    lineages: LineageChoice = None
    fate_key: str | None = None
    layer: str | None = None
    smoothness: float | None = None
    n_splines: int = N_SPLINES
    use_raw: bool | None = None
    covariates: str | Sequence[str] | None = None
    counts: CountsChoice = None
    cross_fit: bool = True

    def __post_init__(self) -> None:
        if not 4 <= self.n_splines <= MAX_SPLINES:
            raise ValueError(f"n_splines must be from 4 to {MAX_SPLINES}, not {self.n_splines}.")
        if self.smoothness is not None and not 0 < self.smoothness < np.inf:
            raise ValueError(f"smoothness must be a positive number, not {self.smoothness}.")
        if isinstance(self.lineages, bool | np.bool_):
            # A file gives back NumPy's False, and True can only mean all.
            object.__setattr__(self, "lineages", None if self.lineages else False)
        elif self.lineages is not None:
            object.__setattr__(self, "lineages", column_names(self.lineages))
        object.__setattr__(self, "covariates", column_names(self.covariates) or None)

    def signals(
        self, adata: AnnData, markers: str | Iterable[str] | None, gene_symbols: str | None
    ) -> Signals:
        """Read what is fitted. Groups are compared, so theirs are the values as they were measured."""
        read = markers, self.layer, self.pseudotime_key, self.use_raw, gene_symbols
        return read_signals(adata, *read, measured=self.groupby is not None)


@dataclass(frozen=True)
class Trend:
    """The curves of all signals in one lineage and group. Without `groupby`, the group is ``""``."""

    lineage: str
    group: str
    rows: Ints  # its cells
    grid: Floats
    curves: Curves
    tests: Mapping[str, Floats] = field(default_factory=dict)  # TEST_COLUMNS, once they are known

    @property
    def name(self) -> str:
        """The lineage and the group, in words."""
        return ", ".join(filter(None, (self.lineage, self.group)))

    @property
    def sure_change(self) -> Floats:
        """Each signal's change, or 0 if a test found it in doubt."""
        return np.where(self.tests.get("p_adjusted", np.nan) > FALSE_DISCOVERY_RATE, 0, self.curves.change)


def fit_trends(
    adata: AnnData, signals: Signals, lineages: list[Lineage], settings: TrendSettings
) -> list[Trend]:
    """Fit all signals in each lineage and group. Lineages share their trunk, and groups a grid."""
    time = read_pseudotime(adata, settings.pseudotime_key)
    groups = None if settings.groupby is None else read_labels(adata, settings.groupby)
    if groups is not None and len(groups.categories) > MAX_GROUPS:
        raise ValueError(
            f"obs[{settings.groupby!r}] has {len(groups.categories):,} groups, and the limit is "
            f"{MAX_GROUPS:,}. Name a column of samples or conditions."
        )
    require_room(len(signals.names), len(lineages) * (1 if groups is None else len(groups.categories)))
    tree = Tree.of(lineages)
    weights, grids = without_strays(time, [own.probability * own.cells for own in tree.lineages])
    grids = {place: grids[place] for place in map(tree.place_of, lineages) if place in grids}
    fitted = {
        group: _fit(signals, time, weights, rows, tree.topology, grids, settings)
        for group, rows in _split(weights.max(axis=1) > 0, groups)
    }
    trends, skipped = [], []
    may_skip = settings.lineages is None and any(has_curve(time[lineage.cells]) for lineage in lineages)
    for lineage in lineages:
        times = time[lineage.cells]
        if not has_curve(times):
            if may_skip:
                skipped.append(lineage.name)
                continue
            cure = "Choose others with lineages=." if lineage.name else "Check the pseudotime."
            raise ValueError(
                f"A curve needs {MIN_CELLS} cells whose pseudotimes differ, but {lineage.name or 'adata'} "
                f"has {len(times):,}, from {times.min():g} to {times.max():g}. {cure}"
            )
        place = tree.place_of(lineage)
        for group, rows in _split(lineage.cells, groups):
            if place in fitted[group]:
                trends.append(Trend(lineage.name, group, rows, grids[place], fitted[group][place]))
            else:
                skipped.append(f"{lineage.name}, {group}" if lineage.name else group)
    if not trends:
        raise ValueError(
            f"No group in obs[{settings.groupby!r}] has {MIN_CELLS} cells whose pseudotimes differ. "
            "Name a column with larger groups."
        )
    if skipped:
        warnings.warn(
            f"These lineages or groups lack {MIN_CELLS} cells whose pseudotimes differ, "
            f"and have no curves: {skipped}.",
            stacklevel=3,
        )
    return trends


def require_room(n_markers: int, n_trends: int) -> None:
    """Refuse more curves than memory can be expected to hold."""
    if n_markers * n_trends > MAX_CURVES:
        raise ValueError(
            f"{n_markers:,} markers in {n_trends:,} lineages and groups are more than the limit of "
            f"{MAX_CURVES:,} curves. Use adata[:, genes] with fewer genes, or fewer groups."
        )


def rank(signals: Signals, trends: list[Trend]) -> pd.DataFrame:
    """Tabulate each trend's signals, from the one that changes most."""
    tables = []
    for trend in trends:
        curves = trend.curves
        # The test pools all times, so it finds changes that the band at any one time leaves in doubt.
        changes = (curves.change > 0) | (trend.tests.get("p_adjusted", np.nan) <= FALSE_DISCOVERY_RATE)
        table = pd.DataFrame(
            {
                "lineage": trend.lineage,
                "group": trend.group,
                "marker": signals.names,
                "change": curves.change,
                "explained": curves.explained,
                "peak_time": curves.peak_time,
                "switch_time": curves.switch_time,
                "direction": np.array(DIRECTIONS)[curves.direction.astype(int) * changes + 1],
                "smoothness": curves.smoothness,
                **trend.tests,
            }
        )
        tables.append(table.sort_values(["change", "explained"], ascending=False, kind="stable"))
    ranking = pd.concat(tables, ignore_index=True)
    unused = [column for column in ("lineage", "group") if (ranking[column] == "").all()]
    ranking = ranking.drop(columns=unused)
    return ranking.astype(dict.fromkeys(ranking.select_dtypes(exclude="number").columns, "category"))


def _split(cells: Mask, groups: pd.Categorical | None) -> Iterator[tuple[str, Ints]]:
    if groups is None:
        yield "", np.flatnonzero(cells)
        return
    for code, group in enumerate(groups.categories):
        yield group, np.flatnonzero(cells & (groups.codes == code))


def _fit(
    signals: Signals,
    time: Floats,
    weights: Floats,
    rows: Ints,
    topology: Topology,
    grids: Mapping[int, Floats],
    settings: TrendSettings,
) -> dict[int, Curves]:
    """Fit the lineages that have enough cells among `rows`."""
    grids = {place: grid for place, grid in grids.items() if has_curve(time[rows[weights[rows, place] > 0]])}
    shape = topology, grids, settings.n_splines, settings.smoothness
    parts = [tree_curves(time, signals.matrix, weights, rows, *shape)] if len(signals.features) else []
    for curves in parts[0].values() if parts else ():
        if len(bad := np.flatnonzero(np.isnan(curves.mean).all(axis=1))):
            raise ValueError(
                f"There are NaN or infinite values in {[signals.names[i] for i in bad[:10]]}. "
                "Drop those cells or markers, or fill the values in."
            )
    for name, score in zip(signals.obs, signals.scores, strict=True):
        known = rows[np.isfinite(score[rows])]
        parts.append(tree_curves(time, score[:, None], weights, known, *shape))
        for place in grids.keys() - parts[-1].keys():
            raise ValueError(
                f"obs[{name!r}] has values for only {np.count_nonzero(weights[known, place])} of the "
                f"{np.count_nonzero(weights[rows, place]):,} cells of a curve. "
                "Leave it out, or choose lineages and groups that have it."
            )
    return {place: Curves.stack([part[place] for part in parts]) for place in grids}
