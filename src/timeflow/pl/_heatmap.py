"""Many markers along pseudotime at once."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from timeflow import keys
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.get.curves import curve_settings, read_curves
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats, Mask
from timeflow.pl._colors import COLORMAP, UNLABELLED
from timeflow.pl._figure import AxesLike, Drawn, colorbar, finish, label, literal, panels, time_label
from timeflow.pl._staging import StageChoice, Staging, count_in_bins, draw_strip
from timeflow.trajectory.lineages import LineageChoice
from timeflow.trajectory.trends import Trend

_MARKERS = 40
_SHARED_DISCOUNT = 0.75  # A change that all lineages share counts a quarter as much as a lineage's own.
_FLAT = 0.1  # of the colour scale
_LEAST_SCALE = 8  # standard errors
_MAX_NAMED = 100
_GAP_WIDTH = 0.03  # of the times with cells
_TICKS = 4
_STRIP_ROWS, _STRIP_BINS = 1.6, 60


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
    staging = Staging.of_curves(adata, color, stages, settings)
    stored = key if stages is None else None  # Stages choose cells of their own.
    signals, fitted = read_curves(adata, markers, staging.lineages, settings, stored, gene_symbols)
    rows = _own_markers(fitted) if markers is None else [signals.asked] * len(fitted)

    named = len(rows[0]) <= _MAX_NAMED
    axes = panels(len(fitted), ax, ncols=ncols, size=(3, 1.1 + 0.14 * len(rows[0]) if named else 6))
    for panel, trend, positions in zip(axes, fitted, rows, strict=True):
        scaled, names = _scaled(trend, fitted, positions), signals.shown(positions)
        flat = scaled.ptp(axis=1).filled(0) < _FLAT
        order = np.lexsort((trend.curves.switch_time[positions], trend.curves.peak_time[positions], flat))
        half_step = (trend.grid[1] - trend.grid[0]) / 2
        kept, places = _without_gaps(trend)
        extent = (places[0] - half_step, places[-1] + half_step, len(order) - 0.5, -0.5)
        image = panel.imshow(
            scaled[order][:, kept],
            COLORMAP,
            vmin=0,
            vmax=1,
            extent=extent,
            aspect="auto",
            interpolation="none",
        )
        shown = order if named else order[:0]
        panel.set_yticks(range(len(shown)), [literal(names[row]) for row in shown])
        panel.tick_params(axis="y", length=0)
        panel.spines["left"].set_visible(False)
        if colors := staging.coloring.colors:
            room = _STRIP_ROWS * (1 if named else len(order) / _MARKERS)
            panel.set_ylim(top=-0.5 - room)
            edges = np.linspace(*extent[:2], _STRIP_BINS + 1)
            cells = np.interp(time[trend.rows], trend.grid, places)
            counts = count_in_bins(cells, staging.coloring.codes[trend.rows], len(colors), edges)
            draw_strip(panel, counts, edges, [*colors, UNLABELLED], 0.8 * room / (len(order) + room))
        label(panel, x=time_label(settings.pseudotime_key), title=trend.name)
        if not kept.all():
            _mark_times(panel, trend, places)
    colorbar(axes, ax, image, "scaled expression")
    staging.explain(axes, ax)
    return finish(axes, ax, show, save, "heatmap")


def _own_markers(fitted: list[Trend]) -> list[list[int]]:
    """Choose each panel's markers. The groups of a lineage get the same, so that they can be compared."""
    change = pd.DataFrame([trend.sure_change for trend in fitted]).groupby([t.lineage for t in fitted]).max()
    own = change - _SHARED_DISCOUNT * (change.sum() - change) / max(len(change) - 1, 1)
    return [
        np.argsort(-own.loc[trend.lineage].to_numpy(), kind="stable")[:_MARKERS].tolist() for trend in fitted
    ]


def _without_gaps(trend: Trend) -> tuple[Mask, Floats]:
    """Choose the times to draw, which are few in each gap, and give every time's place on the axis."""
    gap = np.isnan(trend.curves.error[0]) & ~np.isnan(trend.curves.mean[0])
    steps = np.arange(len(gap))
    into_gap = steps - np.maximum.accumulate(np.where(gap, 0, steps))
    kept = into_gap <= np.ceil(_GAP_WIDTH * np.sum(~gap))
    return kept, trend.grid[np.cumsum(kept) - 1]


def _mark_times(panel: Axes, trend: Trend, places: Floats) -> None:
    """Write the true times under an axis from which gaps were cut."""
    filled = np.flatnonzero(~np.isnan(trend.curves.error[0]))
    ticks = filled[np.linspace(0, len(filled) - 1, _TICKS).round().astype(int)]
    decimals = max(0, int(np.ceil(-np.log10(np.ptp(trend.grid) / 20))))
    panel.set_xticks(places[ticks], [f"{time:.{decimals}f}" for time in trend.grid[ticks]])
    panel.xaxis.label.set_text(f"{panel.get_xlabel()}\n(white: no cells, shortened)")


def _scaled(drawn: Trend, fitted: list[Trend], positions: list[int]) -> np.ma.MaskedArray:
    """Scale each marker to [0, 1] over all trends. Neither stray cells nor noise set the scale."""
    mean = np.array([trend.curves.mean[positions] for trend in fitted])
    error = np.array([trend.curves.error[positions] for trend in fitted])
    sound = np.where([trend.curves.supported[positions] for trend in fitted], mean, np.nan)
    low, high = np.nanmin(sound, axis=(0, 2)), np.nanmax(sound, axis=(0, 2))
    scale = np.maximum(high - low, _LEAST_SCALE * np.nanmedian(error, axis=(0, 2)) + 1e-9)
    scaled = (drawn.curves.mean[positions] - low[:, None]) / scale[:, None]
    return np.ma.masked_array(np.clip(scaled, 0, 1), np.isnan(drawn.curves.error[positions]))
