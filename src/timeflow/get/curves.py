"""Tables of the markers' curves along pseudotime, and of the genes behind the lineages."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.units import Units
from timeflow.data.checksums import has_slot
from timeflow.data.design import read_labels
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.records import Record, find_record, is_current, read_current, read_record, writer_of
from timeflow.data.slots import entry
from timeflow.data.values import marker_roles
from timeflow.get._units import UnitChoice, measured, measured_spread, wants_instrument
from timeflow.get.descriptions import described
from timeflow.get.records import doubts_along
from timeflow.get.staging import StageChoice, Staging
from timeflow.numerics.arrays import Floats
from timeflow.panel.markers import COPY
from timeflow.panel.matching import suggest
from timeflow.stats.genes.measurements import tested_trends
from timeflow.trajectory.curves import MIN_CELLS, Curves
from timeflow.trajectory.lineages import LineageChoice, read_lineages
from timeflow.trajectory.splines import BAND_Z
from timeflow.trajectory.trends import (
    DIRECTIONS,
    FALSE_DISCOVERY_RATE,
    TEST_COLUMNS,
    Trend,
    TrendSettings,
    fit_trends,
    rank,
)

_SHARED_DISCOUNT = 0.75  # A change that all lineages share counts a quarter as much as a lineage's own.
_FLAT = 0.1  # of the scale
_LEAST_SCALE = 8  # standard errors
_GAP_WIDTH = 0.03  # of the times with cells


class Fitted:
    """The `trends` of some `signals`: the stored ones if they are current, and else new ones.

    Without `markers`, these are all, or with `stored_only` those that ``tl.trends`` fitted.
    """

    def __init__(
        self,
        adata: AnnData,
        markers: str | Iterable[str] | None,
        gene_symbols: str | None,
        key: str,
        *,
        stage_key: str | None = None,
        stages: StageChoice = None,
        stored_only: bool = False,
        **given: Any,
    ) -> None:
        record = find_record(adata, keys.Keys(key).trends)
        self.adata, self.settings = adata, (settings := _settings(adata, record, key, **given))
        self.time = read_pseudotime(adata, settings.pseudotime_key)
        choice = settings.pseudotime_key, settings.lineages, settings.fate_key
        if stage_key is None and stages is not None:
            raise ValueError('stages= needs the column that holds them, such as color="stage".')
        self.staging = None if stage_key is None else Staging(adata, stage_key, stages, *choice)
        self.lineages = self.staging.lineages if self.staging else read_lineages(adata, *choice)

        record = record if stages is None else None  # Stages choose cells of their own.
        stored = set(record["ranking"]["marker"]) if record else set()
        if markers is None and stored_only and record and record.params["pseudotime_key"] == choice[0]:
            names = [*adata.var_names, *(() if adata.raw is None else adata.raw.var_names), *adata.obs]
            markers = [name for name in names if name in stored] or None
        self.signals = settings.signals(adata, markers, gene_symbols)
        if record:
            self.signals = self.signals.normalised_by(record.entry.get("stable", []))
        if record and stored.issuperset(self.signals.names) and self._is_current(record):
            self.trends = list(self._stored(record, keys.Keys(key)))
        else:
            self.trends = fit_trends(adata, self.signals, self.lineages, settings)

    @property
    def doubts(self) -> pd.DataFrame:
        """The doubts about the pseudotime and these lineages."""
        return doubts_along(
            self.adata, self.settings.pseudotime_key, (trend.lineage for trend in self.trends)
        )

    def units(self, choice: UnitChoice) -> Units:
        """Tell how to take the markers to the chosen units. Columns of ``obs`` stay as they are."""
        return Units.of(self.signals.source if wants_instrument(choice) else None)

    def most_changed(self, n: int) -> list[int]:
        """Give the positions of the signals that change most in any trend."""
        change = np.max([trend.sure_change for trend in self.trends], axis=0)
        copies = set(self.adata.var_names[np.array(marker_roles(self.adata)) == COPY])
        return [
            i for i in np.argsort(-change, kind="stable").tolist() if self.signals.names[i] not in copies
        ][:n]

    def most_specific(self, n: int) -> list[list[int]]:
        """Give each trend the signals that change most in its lineage, and less in the others."""
        names = [trend.lineage for trend in self.trends]
        change = pd.DataFrame([trend.sure_change for trend in self.trends]).groupby(names).max()
        own = change - _SHARED_DISCOUNT * (change.sum() - change) / max(len(change) - 1, 1)
        return np.argsort(-own.loc[names].to_numpy(), kind="stable")[:, :n].tolist()

    def scaled(self, trend: Trend, positions: list[int], *, by_peak: bool = True) -> pd.DataFrame:
        """Give signals × times, by default in the order of their peaks. A gap has few, all NaN.

        A signal runs from 0 to 1 over all trends. Neither stray cells nor noise set that scale.
        """
        every, own = [other.curves for other in self.trends], trend.curves
        sound = [np.where(curves.supported[positions], curves.mean[positions], np.nan) for curves in every]
        low, high = np.nanmin(sound, axis=(0, 2)), np.nanmax(sound, axis=(0, 2))
        noise = np.nanmedian([curves.error[positions] for curves in every], axis=(0, 2))
        scaled = (own.mean[positions].T - low) / np.maximum(high - low, _LEAST_SCALE * noise + 1e-9)
        table = pd.DataFrame(scaled.T.clip(0, 1), self.signals.shown(positions), trend.grid)
        table = table.mask(np.isnan(own.error[positions]))
        flat = ~(table.max(axis=1) - table.min(axis=1) >= _FLAT)
        gap = pd.Series(np.isnan(own.error[0]) & ~np.isnan(own.mean[0]))
        kept = gap.groupby((~gap).cumsum()).cumsum() <= np.ceil(_GAP_WIDTH * np.sum(~gap))
        order = np.lexsort((own.switch_time[positions], own.peak_time[positions], flat))
        return table.iloc[order if by_peak else slice(None), kept.to_numpy()]

    def _is_current(self, record: Record) -> bool:
        """Curves that did not count their cells are as current as their pseudotime."""
        adata = self.adata
        dated = record if record.n_cells else writer_of(adata, ("obs", record.params["pseudotime_key"]))
        return (
            TrendSettings(**record.params) == self.settings
            and adata.var_names.is_unique
            and all(has_slot(adata, slot) for slot in record.outputs)  # anndata.concat drops varm.
            and dated is not None
            and is_current(adata, dated)
        )

    def _stored(self, record: Record, slots: keys.Keys) -> Iterator[Trend]:
        """Gather what ``tl.trends`` laid out."""
        adata, signals, groupby = self.adata, self.signals, self.settings.groupby
        cells = {lineage.name: lineage.cells for lineage in self.lineages}
        groups = None if groupby is None else read_labels(adata, groupby)
        scores, ranking = signals.names[len(signals.columns) :], record["ranking"]
        for lineage, group, supported in zip(
            record["lineages"], record["groups"], record["supported"], strict=True
        ):
            slot, parts = record.spelling(slots.curves(lineage, group)), []
            if len(signals.columns):
                parts.append((adata.varm, signals.columns))
            if scores:
                parts.append((record["obs"], record["obs"][slot].index.get_indexer(scores)))
            mean, error = (
                np.concatenate([np.asarray(tables[name])[rows] for tables, rows in parts], dtype=np.float64)
                for name in (slot, keys.errors(slot))
            )
            own = (ranking.get("lineage", "") == lineage) & (ranking.get("group", "") == group)
            rows = ranking[np.broadcast_to(own, len(ranking))].set_index("marker").loc[signals.names]
            numbers = {name: rows[name].to_numpy() for name in rows.select_dtypes("number")}
            tests = {name: numbers.pop(name) for name in TEST_COLUMNS if name in numbers}
            direction = pd.Index(DIRECTIONS).get_indexer(rows["direction"].astype(str)) - 1.0
            curves = Curves(
                mean, error, np.broadcast_to(supported, mean.shape), direction=direction, **numbers
            )
            members = cells[lineage] if groups is None else cells[lineage] & (groups == group)
            grid = parts[0][0][slot].columns.to_numpy(float)
            yield Trend(lineage, group, np.flatnonzero(members), grid, curves, tests)


def band(mean: Floats, error: Floats) -> tuple[Floats, Floats]:
    """Give the lower and upper ends of a 95% band."""
    return mean - BAND_Z * error, mean + BAND_Z * error


def _settings(
    adata: AnnData, record: Record | None, key: str, pseudotime_key: str | None, **given: Any
) -> TrendSettings:
    """Take the settings of ``tl.trends``, if it ran on this pseudotime, and change those that are `given`."""
    stored = TrendSettings(**record.params) if record else TrendSettings(keys.Keys(key).pseudotime)
    if pseudotime_key not in (None, stored.pseudotime_key):
        stored = TrendSettings(str(pseudotime_key))
    changes = {name: value for name, value in given.items() if value is not None}
    if changes.get("groupby") is False:
        changes["groupby"] = None
    if {"layer", "use_raw"} & changes.keys():
        changes = {"layer": None, "use_raw": None} | changes
    if "fate_key" in changes:
        changes.setdefault("lineages", stored.lineages or None)
    settings = replace(stored, **changes)
    if settings.lineages and "lineages" not in changes:
        # The cells may have been subset since, or their lineages renamed, found again or dropped.
        present = read_lineages(adata, settings.pseudotime_key, None, settings.fate_key)
        usable = {lineage.name for lineage in present if lineage.cells.sum() >= MIN_CELLS}
        names = [name for name in np.atleast_1d(settings.lineages) if {name, keys.storable(name)} & usable]
        settings = replace(settings, lineages=names or None)
    return settings


@described
def trends(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    pseudotime_key: str | None = None,
    groupby: str | Literal[False] | None = None,
    lineages: LineageChoice = None,
    fate_key: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    units: UnitChoice = "transformed",
    key: str = keys.TIMEFLOW,
) -> pd.DataFrame:
    """Get the markers' curves along pseudotime.

    These are the curves that :func:`timeflow.tl.trends` stored, if they are of just these cells and values.
    Otherwise they are fitted, and nothing is stored.

    Parameters
    ----------
    {curves_input}
    {curve_settings}
    {symbols_in_table}
    units
        ``"instrument"`` undoes the scaling and the transform. A curve is then a typical intensity, like
        a geometric mean, and its band is no longer even about it. Genes stay as they are.
    {curves_key}

    Returns
    -------
    A row for each ``lineage``, ``group``, ``marker`` and ``pseudotime`` of a grid, with the curve's ``mean``,
    its standard error ``se``, and the 95% band from ``lower`` to ``upper``. In a gap without cells there
    is no band. Without lineages or groups, their names are empty.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.get.trends(adata, ["CD34", "CD38"], pseudotime_key="true_time").shape
    (400, 8)
    """
    fitted = Fitted(
        adata,
        markers,
        gene_symbols,
        key,
        stored_only=True,
        pseudotime_key=pseudotime_key,
        groupby=groupby,
        lineages=lineages,
        fate_key=fate_key,
        layer=layer,
        use_raw=use_raw,
    )
    curves, names = fitted.trends, fitted.signals.names
    mean, error = np.array([(curve.curves.mean, curve.curves.error) for curve in curves]).swapaxes(0, 1)
    trend, marker, time = np.indices(mean.shape).reshape(3, -1)
    lower, upper = band(mean.ravel(), error.ravel())
    table = {
        "lineage": pd.Categorical([curve.lineage for curve in curves])[trend],
        "group": pd.Categorical([curve.group for curve in curves])[trend],
        "marker": pd.Categorical(names, list(dict.fromkeys(names)))[marker],
        "pseudotime": np.array([curve.grid for curve in curves])[trend, time],
        "mean": mean.ravel(),
        "se": error.ravel(),
        "lower": lower,
        "upper": upper,
    }
    stored, known = pd.DataFrame(table), fitted.units(units)
    if known.parameters:
        levels = {name: measured(stored, stored[name], known) for name in ("mean", "lower", "upper")}
        stored = stored.assign(**levels, se=measured_spread(stored, stored["mean"], stored["se"], known))
    return _with_symbols(adata, stored, gene_symbols)


@described
def ranking(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    pseudotime_key: str | None = None,
    groupby: str | Literal[False] | None = None,
    lineages: LineageChoice = None,
    fate_key: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    key: str = keys.TIMEFLOW,
) -> pd.DataFrame:
    """Rank the markers by how much the curves of :func:`trends` change, with the test of each.

    Parameters
    ----------
    {curves_input}
    {curve_settings}
    {symbols_in_table}
    {curves_key}

    Returns
    -------
    A row for each curve, with the columns that :func:`timeflow.tl.trends` describes.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.get.ranking(adata, "CD34", pseudotime_key="true_time")["direction"].tolist()
    ['down']
    """
    fitted = Fitted(
        adata,
        markers,
        gene_symbols,
        key,
        stored_only=True,
        pseudotime_key=pseudotime_key,
        groupby=groupby,
        lineages=lineages,
        fate_key=fate_key,
        layer=layer,
        use_raw=use_raw,
    )
    curves, settings = fitted.trends, fitted.settings
    if not curves[0].tests:
        curves, _ = tested_trends(
            adata, settings.signals(adata, fitted.signals.names, None), fitted.lineages, settings
        )
    return _with_symbols(adata, rank(fitted.signals, curves), gene_symbols)


def drivers(
    adata: AnnData, lineage: str | None = None, *, gene_symbols: str | None = None, key: str = keys.TIMEFLOW
) -> pd.DataFrame:
    """Get the genes or markers that set each lineage apart, the strongest first.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.drivers` has run.
    lineage
        One lineage. By default all.
    gene_symbols
        A ``var`` column to add to the table.
    key
        The ``key_added`` of :func:`timeflow.tl.drivers`.

    Returns
    -------
    A row for each lineage, fork and marker, with the columns that :func:`timeflow.tl.drivers` describes.
    A lineage's rows open with its own last fork.

    Examples
    --------
    >>> adata = tf.datasets.simulated_counts(600, 300)
    >>> tf.tl.drivers(adata, pseudotime_key="true_time", fate_key="true_branch_masks")
    >>> tf.get.drivers(adata, "B").shape
    (600, 11)
    """
    table = read_current(adata, keys.Keys(key).drivers, "drivers")["ranking"]
    if lineage is not None:
        if keys.storable(lineage) not in (names := table["lineage"].map(keys.storable)).array:
            raise KeyError(f"There are no drivers of {lineage!r}. {suggest(lineage, names.unique())}")
        table = table[names == keys.storable(lineage)]
    return _with_symbols(adata, table.reset_index(drop=True), gene_symbols)


def leading_drivers(
    adata: AnnData, lineage: str | None, fork: str | None, n_top: int, symbols: str | None, key: str
) -> tuple[Fitted, list[list[int]]]:
    """Fit the lineages of one fork or all, and find the signals that rise most surely on each side."""
    table, params = drivers(adata, key=key), read_record(adata, keys.Keys(key).drivers, "drivers").params
    forks = drivers(adata, lineage, key=key)["fork"].astype(str)
    if fork is not None and fork not in forks.array:
        raise KeyError(f"There is no fork {fork!r}. {suggest(fork, forks.unique())}")
    pairs = table[["lineage", "fork"]].drop_duplicates().astype(str)
    if lineage is None and fork is None:
        pairs = pairs.drop_duplicates("lineage")
    else:
        # All sides of a fork name the same lineages, in another order.
        parties = pairs["fork"].map(lambda title: frozenset(re.split(", | vs ", title)))
        pairs = pairs[parties == parties[pairs["fork"] == (fork or forks[0])].iloc[0]]
    found = table[(table["p_adjusted"] <= FALSE_DISCOVERY_RATE) & (table["score"] > 0)]
    found = found[found["fork"].isin(pairs["fork"])].drop_duplicates(["fork", "marker"])
    # A gene that leads on several sides goes to the one where it is clearest.
    found = found.groupby("fork", observed=True).head(n_top).sort_values("score", ascending=False)
    found = found.drop_duplicates("marker")
    sides = [found[found["fork"] == title] for title in pairs["fork"].unique()]
    markers = [list(own.sort_values("onset", kind="stable")["marker"]) for own in sides if len(own)]
    if not markers:
        raise ValueError("No driver is significant here, so there is nothing to draw. See tf.get.drivers.")
    settings: dict[str, Any] = {
        name: params.get(name) for name in ("pseudotime_key", "fate_key", "layer", "use_raw")
    }
    fitted = Fitted(
        adata, list(chain(*markers)), symbols, key, lineages=list(pairs["lineage"]), groupby=False, **settings
    )
    return fitted, [list(map(fitted.signals.names.index, own)) for own in markers]


def modules(adata: AnnData, *, gene_symbols: str | None = None, key: str = keys.TIMEFLOW) -> pd.DataFrame:
    """Get the members of each module, from the one that changes most. Those that follow it poorly come last.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.modules` has run.
    gene_symbols
        A ``var`` column to add to the table.
    key
        The ``key_added`` of :func:`timeflow.tl.modules`.

    Returns
    -------
    A row for each ``marker`` that has a ``module``, with the ``correlation`` of its curves with the module's.

    Examples
    --------
    >>> adata = tf.datasets.simulated_counts(600, 300)
    >>> tf.tl.trends(adata, pseudotime_key="true_time", fate_key="true_branch_masks")
    >>> tf.tl.modules(adata)
    >>> list(tf.get.modules(adata))
    ['module', 'marker', 'correlation']
    """
    members = read_current(adata, keys.Keys(key).modules, "modules")["members"]
    return _with_symbols(adata, members.copy(), gene_symbols)


def module_curves(adata: AnnData, key: str) -> tuple[str, pd.DataFrame]:
    """Name the modules' pseudotime, and give their curves, with lineage and group as one ``name``."""
    record = read_record(adata, keys.Keys(key).modules, "modules")
    curves = record["curves"]
    names = (curves["lineage"].astype(str) + ", " + curves["group"].astype(str)).str.strip(", ")
    return record.params["pseudotime_key"], curves.assign(name=names)


def _with_symbols(adata: AnnData, table: pd.DataFrame, gene_symbols: str | None) -> pd.DataFrame:
    """Add a column of ``var`` beside a table's markers. One that has no symbol keeps its name."""
    if gene_symbols is not None:
        var = adata.raw.var if adata.raw is not None and gene_symbols in adata.raw.var else adata.var
        symbols = entry(var, gene_symbols, "var").dropna().astype(str).to_dict()
        names = table["marker"].map(lambda name: symbols.get(name, name))
        table.insert(table.columns.get_loc("marker") + 1, gene_symbols, names)
    return table
