"""Markers along pseudotime."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from timeflow import keys
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.get.curves import curve_settings, curves_to_draw
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats
from timeflow.pl._colors import palette
from timeflow.pl._figure import (
    INK,
    MAX_PANELS,
    AxesLike,
    Drawn,
    finish,
    label,
    legend,
    panels,
    same_limits,
    time_label,
)
from timeflow.pl._scatter import Coloring, draw_cells, holds_labels
from timeflow.pl._staging import StageChoice, Staging
from timeflow.trajectory.lineages import LineageChoice
from timeflow.trajectory.splines import BAND_Z
from timeflow.trajectory.trends import Trend

_MARKERS_IN_GRID, _MARKERS_IN_ROWS = 8, 4
_MOST_OVERLAID_LINEAGES = 6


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
    settings = curve_settings(
        adata,
        key,
        pseudotime_key,
        groupby=groupby,
        lineages=lineages,
        fate_key=fate_key,
        layer=layer,
        use_raw=use_raw,
    )
    time = read_pseudotime(adata, settings.pseudotime_key)
    if color is None or stages is not None or holds_labels(adata, color):
        staging = Staging.of_curves(adata, color, stages, settings)
    else:
        staging = replace(
            Staging.of_curves(adata, None, None, settings),
            coloring=Coloring.of(adata, color, settings.layer, settings.use_raw, gene_symbols),
        )
    stored = key if stages is None else None  # Stages choose cells of their own.
    signals, fitted, positions = curves_to_draw(
        adata, markers, staging.lineages, settings, stored, _MARKERS_IN_GRID, gene_symbols
    )

    in_rows = positions[: _MARKERS_IN_ROWS if markers is None else None]
    crowded = settings.groupby is None and len(fitted) > _MOST_OVERLAID_LINEAGES
    has_room = ax is None and len(fitted) * len(in_rows) <= MAX_PANELS
    overlaid = color is None and len(fitted) > 1 and not (crowded and has_room)
    rows = _overlay_rows(fitted) if overlaid else {trend.name: [trend] for trend in fitted}
    if len(rows) > 1:
        positions = in_rows
        ncols = ncols if crowded and len(positions) == 1 else len(positions)
    axes = panels(len(rows) * len(positions), ax, ncols=ncols)
    labels = dict(zip(positions, signals.shown(positions), strict=True))
    names = dict.fromkeys(trend.group or trend.lineage for trend in fitted)
    colors = palette(adata, settings.groupby or keys.Keys(key).lineage, names)

    for start, (title, row) in zip(range(0, len(axes), len(positions)), rows.items(), strict=True):
        edges = staging.edges(row[0].lineage, row[0].rows, time) if boundaries and staging.orders else None
        for index, position in enumerate(positions, start):
            panel = axes[index]
            if not overlaid:
                draw_cells(panel, time, signals.values(position), staging.coloring, row[0].rows)
            if edges is not None:
                staging.shade(panel, row[0].lineage, edges)
            for trend in row:
                _draw_curve(panel, trend, position, colors[trend.group or trend.lineage] if overlaid else INK)
            lowest = ax is not None or index + ncols >= len(axes)
            across = time_label(settings.pseudotime_key) if lowest else None
            label(panel, x=across, y=labels[position], title=title)
    for column, position in enumerate(positions):
        same_limits(axes[column :: len(positions)])
        _limit_to_values(axes[column :: len(positions)], signals.values(position))
    if overlaid:
        lines = {name: Line2D([], [], color=shade, linewidth=2) for name, shade in colors.items()}
        legend(axes, ax, lines, settings.groupby or "lineage")
    else:
        staging.explain(axes, ax)
    return finish(axes, ax, show, save, "trends")


def _overlay_rows(fitted: list[Trend]) -> dict[str, list[Trend]]:
    """Overlay the groups within each lineage, or without groups, the lineages."""
    rows: dict[str, list[Trend]] = {}
    for trend in fitted:
        rows.setdefault(trend.lineage if trend.group else "", []).append(trend)
    return rows


def _limit_to_values(axes: list[Axes], values: Floats) -> None:
    """Keep a band that flares where cells are few from stretching the axis past all values."""
    values = values[np.isfinite(values)]
    low, high = float(values.min()), float(values.max())
    if low < high:
        margin = 0.05 * (high - low)
        for panel in axes:
            panel.set_ylim(*np.clip(panel.get_ylim(), low - margin, high + margin))


def _draw_curve(panel: Axes, trend: Trend, position: int, color: str) -> None:
    mean, error = trend.curves.mean[position], trend.curves.error[position]
    in_gap = np.isnan(error) & ~np.isnan(mean)
    panel.plot(trend.grid, np.where(in_gap, np.nan, mean), color=color, linewidth=1.4, zorder=4)
    if in_gap.any():
        panel.plot(trend.grid, np.where(in_gap, mean, np.nan), ":", color=color, linewidth=1, zorder=4)
    reach = BAND_Z * error
    panel.fill_between(trend.grid, mean - reach, mean + reach, color=color, alpha=0.22, linewidth=0, zorder=3)
