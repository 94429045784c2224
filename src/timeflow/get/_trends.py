"""Tables of the markers' curves along pseudotime."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.signals import Signals
from timeflow.get._genes import with_symbols
from timeflow.get.curves import curve_settings, read_curves, stored_markers
from timeflow.get.descriptions import described
from timeflow.stats.genes.measurements import tested_trends
from timeflow.trajectory.lineages import LineageChoice, read_lineages
from timeflow.trajectory.splines import BAND_Z
from timeflow.trajectory.trends import Trend, TrendSettings, rank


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
    signals, curves, _ = _curves(
        adata,
        markers,
        key,
        pseudotime_key,
        gene_symbols,
        groupby=groupby,
        lineages=lineages,
        fate_key=fate_key,
        layer=layer,
        use_raw=use_raw,
    )
    n_times, names = len(curves[0].grid), pd.Categorical(signals.names, list(dict.fromkeys(signals.names)))
    table = pd.DataFrame(
        {
            "lineage": pd.Categorical([curve.lineage for curve in curves]).repeat(len(names) * n_times),
            "group": pd.Categorical([curve.group for curve in curves]).repeat(len(names) * n_times),
            "marker": names[np.tile(np.arange(len(names)).repeat(n_times), len(curves))],
            "pseudotime": np.concatenate([np.tile(curve.grid, len(names)) for curve in curves]),
            "mean": np.concatenate([curve.curves.mean.ravel() for curve in curves]),
            "se": np.concatenate([curve.curves.error.ravel() for curve in curves]),
        }
    )
    return with_symbols(adata, table, gene_symbols).assign(
        lower=table["mean"] - BAND_Z * table["se"], upper=table["mean"] + BAND_Z * table["se"]
    )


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
    signals, curves, settings = _curves(
        adata,
        markers,
        key,
        pseudotime_key,
        gene_symbols,
        groupby=groupby,
        lineages=lineages,
        fate_key=fate_key,
        layer=layer,
        use_raw=use_raw,
    )
    if not curves[0].tests:
        branches = read_lineages(adata, settings.pseudotime_key, settings.lineages, settings.fate_key)
        curves, _ = tested_trends(adata, settings.signals(adata, signals.names, None), branches, settings)
    return with_symbols(adata, rank(signals, curves), gene_symbols)


def _curves(
    adata: AnnData,
    markers: str | Iterable[str] | None,
    key: str,
    pseudotime_key: str | None,
    gene_symbols: str | None,
    **given: Any,
) -> tuple[Signals, list[Trend], TrendSettings]:
    settings = curve_settings(adata, key, pseudotime_key, **given)
    branches = read_lineages(adata, settings.pseudotime_key, settings.lineages, settings.fate_key)
    if markers is None:
        markers = stored_markers(adata, key, settings)
    return *read_curves(adata, markers, branches, settings, key, gene_symbols), settings
