"""Get the curves that a plot draws."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.access.lineages import Lineage, read_lineages
from timeflow.access.signals import Signals, read_signals
from timeflow.tl._trends_fit import MIN_CELLS, Settings, Trend, fit_trends


def curve_settings(adata: AnnData, key: str, pseudotime_key: str | None, **given: Any) -> Settings:
    """Take the settings of ``tl.trends``, if it ran on this pseudotime, and change those that are `given`."""
    slots = keys.Keys(key)
    stored = Settings(**adata.uns.get(slots.trends, {}).get("params", {"pseudotime_key": slots.pseudotime}))
    if pseudotime_key not in (None, stored.pseudotime_key):
        stored = Settings(str(pseudotime_key))
    changes = {name: value for name, value in given.items() if value is not None}
    if changes.get("groupby") is False:
        changes["groupby"] = None
    settings = replace(stored, **changes)
    if settings.lineages and "lineages" not in changes:
        # The cells may have been subset since, or their lineages renamed, found again or dropped.
        present = read_lineages(adata, settings.pseudotime_key, None, settings.fate_key)
        usable = {lineage.name for lineage in present if lineage.cells.sum() >= MIN_CELLS}
        names = [name for name in np.atleast_1d(settings.lineages) if {name, keys.storable(name)} & usable]
        settings = replace(settings, lineages=names or None)
    return settings


def curves_to_draw(
    adata: AnnData,
    markers: str | Iterable[str] | None,
    lineages: list[Lineage],
    settings: Settings,
    n_top: int,
) -> tuple[Signals, list[Trend], list[int]]:
    """Fit the `markers`, or all, and list the positions of those to draw: by default, the `n_top` best.

    A fit is quick, and unlike stored curves it cannot be out of date after `adata` was subset.
    """
    signals = read_signals(adata, markers, settings.layer, settings.pseudotime_key)
    fitted = fit_trends(adata, signals, lineages, settings)
    if markers is not None:
        return signals, fitted, signals.asked
    change = np.max([trend.curves.change for trend in fitted], axis=0)
    return signals, fitted, np.argsort(-change, kind="stable")[:n_top].tolist()
