"""Markers and modules along pseudotime, as curves or as a heat map."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D

from timeflow import get, keys
from timeflow.get.columns import holds_labels, read_column
from timeflow.get.curves import Fitted, Trend, UnitChoice, band, leading_drivers, module_curves
from timeflow.get.descriptions import described
from timeflow.get.records import doubts_along
from timeflow.get.staging import LineageChoice, StageChoice, count_in_bins
from timeflow.numerics.arrays import Floats
from timeflow.pl._figure import (
    INK,
    MAX_PANELS,
    AxesLike,
    Drawn,
    colorbar,
    draw_curve,
    draw_matrix,
    finish,
    label,
    legend,
    mark_doubts,
    palette,
    panels,
    same_limits,
    time_label,
)
from timeflow.pl._scatter import Coloring, draw_cells, graduate
from timeflow.pl._stages import draw_strip, shade_stages

_MAPS_IN_ROW = 6
_MARKERS_IN_GRID, _MARKERS_IN_ROWS, _MARKERS_IN_MAP = 8, 4, 40
_MOST_OVERLAID_LINEAGES = 6
_MAX_NAMED = 100
_TICKS = 4
_STRIP_ROWS, _STRIP_BINS = 1.6, 60
_GENES_IN_TITLE = 3


@described
def trends(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    color: str | None = None,
    stages: StageChoice = None,
    boundaries: bool = True,
    pseudotime_key: str | None = None,
    groupby: str | Literal[False] | None = None,
    lineages: LineageChoice = None,
    fate_key: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    units: UnitChoice = "instrument",
    key: str = keys.TIMEFLOW,
    ncols: int = 4,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot markers along pseudotime, with their fitted curves and 95% bands.

    A single curve is drawn over its cells. The curves of several lineages or groups are overlaid,
    or with `color` each gets a row of panels that shows its cells. So does each of more than six
    lineages. A dotted line crosses any long gap without cells.
    The curves are those of :func:`timeflow.get.trends`: the stored ones if they are current.

    Parameters
    ----------
    adata
        Cells with a pseudotime.
    markers
        Markers, genes or numeric ``obs`` columns. By default, the markers that change most.
    color
        An ``obs`` column or a marker that colours the cells.
    stages
        The labels of `color` from earliest to latest; other cells are left out. A mapping from each
        lineage to its stages defines the lineages too. By default, labels keep their own order if
        they have one, and else go by median pseudotime.
    boundaries
        If `color` holds labels, shade each stage's stretch of pseudotime. As in the TimeFlow paper,
        a stage's stretch holds as many cells as the stage has.
    {curve_settings}
    {gene_symbols}
    {axis_units}
    {curves_key}
    ncols
        The number of panels in a row, unless lineages or groups have rows of their own.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000, n_lineages=1)
    >>> axes = tf.pl.trends(adata, ["CD34", "CD16"], color="stage", pseudotime_key="true_time", show=False)
    >>> [panel.get_ylabel() for panel in axes]
    ['CD34', 'CD16']
    """
    stage_key = color if color is None or stages is not None or holds_labels(adata, color) else None
    fitted = Fitted(
        adata,
        markers,
        gene_symbols,
        key,
        stage_key=stage_key,
        stages=stages,
        pseudotime_key=pseudotime_key,
        groupby=groupby,
        lineages=lineages,
        fate_key=fate_key,
        layer=layer,
        use_raw=use_raw,
    )
    settings, signals, staging, curves, doubts = (
        fitted.settings,
        fitted.signals,
        fitted.staging,
        fitted.trends,
        fitted.doubts,
    )
    coloring, known = None, fitted.units(units)
    if color is not None:
        shading = (
            staging.labels
            if staging
            else read_column(adata, color, settings.layer, settings.use_raw, gene_symbols)
        )
        coloring = Coloring.of(adata, color, shading)
        coloring = coloring if known.parameters else replace(coloring, channel=None)

    positions = fitted.most_changed(_MARKERS_IN_GRID) if markers is None else signals.asked
    in_rows = positions[: _MARKERS_IN_ROWS if markers is None else None]
    crowded = settings.groupby is None and len(curves) > _MOST_OVERLAID_LINEAGES
    has_room = ax is None and len(curves) * len(in_rows) <= MAX_PANELS
    overlaid = color is None and len(curves) > 1 and not (crowded and has_room)
    # Overlaid are the groups within each lineage, or without groups, the lineages.
    rows: dict[str, list[Trend]] = {}
    for trend in curves:
        rows.setdefault((trend.group and trend.lineage) if overlaid else trend.name, []).append(trend)
    if len(rows) > 1:
        positions = in_rows
        ncols = ncols if crowded and len(positions) == 1 else len(positions)
    axes = panels(len(rows) * len(positions), ax, ncols=ncols)
    names = dict.fromkeys(trend.group or trend.lineage for trend in curves)
    colors = palette(adata, settings.groupby or keys.Keys(key).lineage, names) if overlaid else {}
    stretches = {
        title: staging.cutoffs(row[0].lineage, row[0].rows)
        for title, row in rows.items()
        if staging and boundaries
    }

    for column, (position, name) in enumerate(zip(positions, signals.shown(positions), strict=True)):
        own, values = axes[column :: len(positions)], signals.values(position)
        for panel, (title, row) in zip(own, rows.items(), strict=True):
            if not overlaid:
                draw_cells(panel, fitted.time, values, coloring, row[0].rows)
            if coloring and stretches:
                shade_stages(panel, stretches[title], coloring)
            for trend in row:
                _draw_trend(panel, trend, position, colors.get(trend.group or trend.lineage, INK))
            mark_doubts(panel, doubts, [trend.lineage for trend in row])
            label(panel, y=name, title=title)
        same_limits(own)
        _limit_to_values(own, values)
        for panel in own:
            graduate(panel.yaxis, known.readings(signals.names[position]))
    for panel in axes[-ncols:] if ax is None else axes:
        label(panel, x=time_label(settings.pseudotime_key))
    if overlaid:
        legend(axes, ax, _lines(colors), settings.groupby or "lineage")
    elif coloring:
        coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "trends", doubts)


def _limit_to_values(axes: list[Axes], values: Floats) -> None:
    """Keep a band that flares where cells are few from stretching the axis past all values."""
    values = values[np.isfinite(values)]
    low, high = float(values.min()), float(values.max())
    if low < high:
        margin = 0.05 * (high - low)
        for panel in axes:
            panel.set_ylim(*np.clip(panel.get_ylim(), low - margin, high + margin))


def _draw_trend(panel: Axes, trend: Trend, position: int, color: str) -> None:
    mean, error = trend.curves.mean[position], trend.curves.error[position]
    in_gap = np.isnan(error) & ~np.isnan(mean)
    draw_curve(panel, trend.grid, np.where(in_gap, np.nan, mean), *band(mean, error), color=color)
    if in_gap.any():
        panel.plot(trend.grid, np.where(in_gap, mean, np.nan), ":", color=color, linewidth=1, zorder=4)


def _lines(colors: dict[str, str]) -> dict[str, Line2D]:
    return {name: Line2D([], [], color=color, linewidth=2) for name, color in colors.items()}


@described
def heatmap(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    color: str | None = None,
    stages: StageChoice = None,
    pseudotime_key: str | None = None,
    groupby: str | Literal[False] | None = None,
    lineages: LineageChoice = None,
    fate_key: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    key: str = keys.TIMEFLOW,
    ncols: int = 4,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot fitted curves as rows of a heat map, in the order of their peaks.

    Each lineage or group gets a panel. A marker's colours span its lowest to its highest value in
    any panel, so panels can be compared; a marker that changes by little more than its noise stays
    dark. Markers that are flat in a panel come last. A long gap without cells is cut down to a white
    stripe, across which the axis jumps.

    Parameters
    ----------
    adata
        Cells with a pseudotime.
    markers
        Markers, genes or numeric ``obs`` columns. By default, each lineage gets its own 40: those that
        change most in it, and less in the others. Over 100 rows are drawn without their names.
    color
        An ``obs`` column of labels. A strip above each panel shows their mix at each time.
    stages, pseudotime_key, groupby, lineages, fate_key, layer, use_raw, gene_symbols
        As in :func:`trends`.
    {curves_key}
    {ncols}
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000, n_lineages=1)
    >>> panel = tf.pl.heatmap(adata, ["CD16", "CD34"], pseudotime_key="true_time", show=False)
    >>> [name.get_text() for name in panel.get_yticklabels()]
    ['CD34', 'CD16']
    """
    fitted = Fitted(
        adata,
        markers,
        gene_symbols,
        key,
        stage_key=color,
        stages=stages,
        pseudotime_key=pseudotime_key,
        groupby=groupby,
        lineages=lineages,
        fate_key=fate_key,
        layer=layer,
        use_raw=use_raw,
    )
    curves, staging = fitted.trends, fitted.staging
    coloring = Coloring.of(adata, color, staging.labels) if color and staging else None
    rows = fitted.most_specific(_MARKERS_IN_MAP) if markers is None else [fitted.signals.asked] * len(curves)

    named = len(rows[0]) <= _MAX_NAMED
    axes = panels(len(curves), ax, ncols=ncols, size=(3, 1.1 + 0.14 * len(rows[0]) if named else 6))
    for panel, trend, positions in zip(axes, curves, rows, strict=True):
        table = fitted.scaled(trend, positions)
        image = _draw_map(panel, fitted, trend, table, named)
        if staging and coloring:
            room = _STRIP_ROWS * (1 if named else len(table) / _MARKERS_IN_MAP)
            panel.set_ylim(top=-0.5 - room)
            cells = np.interp(fitted.time[trend.rows], table.columns, trend.grid[: table.shape[1]])
            edges = np.linspace(*image.get_extent()[:2], _STRIP_BINS + 1)
            draw_strip(
                panel,
                *count_in_bins(cells, staging.labels[trend.rows], edges),
                coloring,
                0.8 * room / (len(table) + room),
            )
    colorbar(axes, ax, image, "scaled expression")
    if coloring:
        coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "heatmap", fitted.doubts)


@described
def drivers(
    adata: AnnData,
    lineage: str | None = None,
    *,
    fork: str | None = None,
    n_top: int = 10,
    gene_symbols: str | None = None,
    key: str = keys.TIMEFLOW,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot the strongest drivers as a heat map, with a panel for each lineage and the same rows in all.

    Each block of rows holds genes that are significantly higher on one side of a fork, in the order of their
    onsets. A gene's colours span its lowest to its highest value in any panel.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.drivers` has run.
    lineage
        Draw both sides of this lineage's last fork. By default each lineage gets the drivers of its own.
    fork
        Draw both sides of another fork, as :func:`timeflow.get.drivers` names it.
    n_top
        The most genes for each side.
    {gene_symbols}
    key
        The ``key_added`` of :func:`timeflow.tl.drivers`.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_counts(600, 300)
    >>> tf.tl.drivers(adata, pseudotime_key="true_time", fate_key="true_branch_masks")
    >>> len(tf.pl.drivers(adata, show=False))
    3
    """
    if n_top not in range(1, _MAX_NAMED + 1):
        raise ValueError(f"n_top must be a whole number from 1 to {_MAX_NAMED}, not {n_top!r}.")
    fitted, sides = leading_drivers(adata, lineage, fork, n_top, gene_symbols, key)
    rows, ncols = list(chain(*sides)), min(len(fitted.trends), _MAPS_IN_ROW)
    named = len(rows) <= _MAX_NAMED
    axes = panels(len(fitted.trends), ax, ncols=ncols, size=(2.1, 1.1 + 0.14 * len(rows) if named else 6))
    for index, (panel, trend) in enumerate(zip(axes, fitted.trends, strict=True)):
        table = fitted.scaled(trend, rows, by_peak=False)
        image = _draw_map(panel, fitted, trend, table, named and not index % ncols)
        for edge in np.cumsum(list(map(len, sides)))[:-1]:
            panel.axhline(edge - 0.5, color="white", linewidth=1.5)
    colorbar(axes, ax, image, "scaled expression")
    return finish(axes, ax, show, save, "drivers", fitted.doubts)


def _draw_map(panel: Axes, fitted: Fitted, trend: Trend, table: pd.DataFrame, named: bool) -> AxesImage:
    """Where gaps were cut, later times take the places of earlier ones."""
    places = trend.grid[: table.shape[1]]
    half_step = (places[1] - places[0]) / 2
    image = draw_matrix(panel, table, (places[0] - half_step, places[-1] + half_step), named=named)
    label(panel, x=time_label(fitted.settings.pseudotime_key), title=trend.name)
    if len(places) < len(trend.grid):
        _mark_times(panel, table, places)
    return image


def _mark_times(panel: Axes, table: pd.DataFrame, places: Floats) -> None:
    """Write the true times under an axis from which gaps were cut."""
    filled = np.flatnonzero(table.notna().any())
    ticks = filled[np.linspace(0, len(filled) - 1, _TICKS).round().astype(int)]
    decimals = max(0, int(np.ceil(-np.log10(np.ptp(table.columns) / 20))))
    panel.set_xticks(places[ticks], [f"{time:.{decimals}f}" for time in table.columns[ticks]])
    panel.xaxis.label.set_text(f"{panel.get_xlabel()}\n(white: no cells, shortened)")


@described
def modules(
    adata: AnnData,
    *,
    gene_symbols: str | None = None,
    key: str = keys.TIMEFLOW,
    ncols: int = 4,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot each module's mean curve in each lineage, with a band that holds the middle half of its genes.

    A panel's title names the genes that change most, among those that follow the module.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.modules` has run.
    key
        The ``key_added`` of :func:`timeflow.tl.modules`.
    {gene_symbols}
    {ncols}
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_counts(600, 300)
    >>> tf.tl.trends(adata, pseudotime_key="true_time", fate_key="true_branch_masks")
    >>> tf.tl.modules(adata, n_modules=4)
    >>> len(tf.pl.modules(adata, show=False))
    4
    """
    pseudotime_key, curves = module_curves(adata, key)
    members = get.modules(adata, gene_symbols=gene_symbols, key=key).groupby("module", observed=True)
    colors = palette(adata, keys.Keys(key).lineage, curves["name"].unique())

    axes = panels(members.ngroups, ax, ncols=ncols)
    for panel, (module, genes) in zip(axes, members, strict=True):
        for name, curve in curves[curves["module"] == module].groupby("name"):
            draw_curve(
                panel, *curve[["pseudotime", "mean", "lower", "upper"]].to_numpy().T, color=colors[name]
            )
        first = ", ".join(genes[gene_symbols or "marker"].iloc[:_GENES_IN_TITLE])
        label(panel, title=f"Module {module} (n = {len(genes):,})\n{first}")
    for panel in axes[-ncols:]:
        label(panel, x=time_label(pseudotime_key))
    for panel in axes[::ncols]:
        label(panel, y="standardised expression")
    same_limits(axes)
    if len(colors) > 1:
        legend(axes, ax, _lines(colors))
    return finish(
        axes, ax, show, save, "modules", doubts_along(adata, pseudotime_key, curves["lineage"].unique())
    )
