"""Get the curves behind tables and plots: the stored ones if they are current, and else new ones."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.checksums import has_slot
from timeflow.data.design import read_labels
from timeflow.data.records import Record, find_record, is_current, writer_of
from timeflow.data.signals import Signals
from timeflow.data.values import marker_roles
from timeflow.panel.markers import COPY
from timeflow.trajectory.curves import Curves
from timeflow.trajectory.lineages import Lineage, read_lineages
from timeflow.trajectory.trends import DIRECTIONS, MIN_CELLS, TEST_COLUMNS, Trend, TrendSettings, fit_trends


def curve_settings(adata: AnnData, key: str, pseudotime_key: str | None, **given: Any) -> TrendSettings:
    """Take the settings of ``tl.trends``, if it ran on this pseudotime, and change those that are `given`."""
    slots = keys.Keys(key)
    record = find_record(adata, slots.trends)
    stored = TrendSettings(**record.params) if record else TrendSettings(slots.pseudotime)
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


def stored_markers(adata: AnnData, key: str, settings: TrendSettings) -> list[str] | None:
    """List those of the markers and ``obs`` columns of the stored curves that are still there."""
    record = find_record(adata, keys.Keys(key).trends)
    if record is None or record.params["pseudotime_key"] != settings.pseudotime_key:
        return None
    fitted = set(record["ranking"]["marker"])
    in_raw = [] if adata.raw is None else adata.raw.var_names
    return [name for name in dict.fromkeys([*adata.var_names, *in_raw, *adata.obs]) if name in fitted] or None


def read_curves(
    adata: AnnData,
    markers: str | Iterable[str] | None,
    lineages: list[Lineage],
    settings: TrendSettings,
    key: str | None,
    gene_symbols: str | None = None,
) -> tuple[Signals, list[Trend]]:
    """Give the curves of the `markers`, or of all. Without a `key`, they are always fitted."""
    signals = settings.signals(adata, markers, gene_symbols)
    record = None if key is None else find_record(adata, keys.Keys(key).trends)
    if record is not None:
        signals = signals.normalised_by(record.entry.get("stable", []))
    if (
        record is not None
        and TrendSettings(**record.params) == settings
        and set(signals.names) <= set(record["ranking"]["marker"])
        and adata.var_names.is_unique
        and _is_current(adata, record)
    ):
        return signals, list(_stored(adata, record, signals, lineages, settings, keys.Keys(str(key))))
    return signals, fit_trends(adata, signals, lineages, settings)


def curves_to_draw(
    adata: AnnData,
    markers: str | Iterable[str] | None,
    lineages: list[Lineage],
    settings: TrendSettings,
    key: str | None,
    n_top: int,
    gene_symbols: str | None = None,
) -> tuple[Signals, list[Trend], list[int]]:
    """Do as :func:`read_curves`, and list the positions of those to draw: by default, the `n_top` best."""
    signals, trends = read_curves(adata, markers, lineages, settings, key, gene_symbols)
    if markers is not None:
        return signals, trends, signals.asked
    change = np.max([trend.sure_change for trend in trends], axis=0)
    copies = set(adata.var_names[np.array(marker_roles(adata)) == COPY])
    ranked = [i for i in np.argsort(-change, kind="stable").tolist() if signals.names[i] not in copies]
    return signals, trends, ranked[:n_top]


def _is_current(adata: AnnData, record: Record) -> bool:
    """Curves that did not count their cells are as current as their pseudotime."""
    dated = record if record.n_cells else writer_of(adata, ("obs", record.params["pseudotime_key"]))
    whole = all(has_slot(adata, slot) for slot in record.outputs)  # anndata.concat drops varm.
    return whole and dated is not None and is_current(adata, dated)


def _stored(
    adata: AnnData,
    record: Record,
    signals: Signals,
    lineages: list[Lineage],
    settings: TrendSettings,
    slots: keys.Keys,
) -> Iterator[Trend]:
    """Gather what ``tl.trends`` laid out."""
    cells = {lineage.name: lineage.cells for lineage in lineages}
    groups = None if settings.groupby is None else read_labels(adata, settings.groupby)
    scores, ranking = signals.names[len(signals.columns) :], record["ranking"]
    for lineage, group, supported in zip(
        record["lineages"], record["groups"], record["supported"], strict=True
    ):
        slot, parts = slots.curves(lineage, group), []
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
        curves = Curves(mean, error, np.broadcast_to(supported, mean.shape), direction=direction, **numbers)
        members = cells[lineage] if groups is None else cells[lineage] & (groups == group)
        yield Trend(
            lineage, group, np.flatnonzero(members), parts[0][0][slot].columns.to_numpy(float), curves, tests
        )
