"""Each batch's markers before and after they were aligned."""

from collections.abc import Iterable, Sequence

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from scipy.ndimage import gaussian_filter1d

from timeflow import keys
from timeflow.batches.step import BeforeAndAfter, before_and_after, read_alignment
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats
from timeflow.panel.matching import find_markers
from timeflow.pl._colors import PALETTE, palette
from timeflow.pl._figure import AxesLike, Drawn, finish, label, legend, panels

_N_MARKERS = 4
_BINS, _SMOOTHING = 120, 2.0


@described
def batches(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot the histograms of each batch, before :func:`~timeflow.pp.align` above and after it below.

    Aligned batches have their peaks in the same places. The heights of the peaks may still differ, since
    they follow each batch's mix of populations. Heights are on a square-root scale, so that small peaks show.

    Parameters
    ----------
    adata
        Cells that were aligned.
    markers
        The markers to show. By default the four that moved most.
    {save}
    ax
        Two axes for each marker: first all those for before, then those for after.
    {show}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000)
    >>> adata.obs["batch"] = ["Monday", "Friday"] * 500
    >>> adata.X[::2, 0] += 0.1
    >>> tf.pp.align(adata, batch_key="batch")
    >>> tf.pl.batches(adata, show=False)[0].get_title()
    'CD34'
    """
    names = batch_markers(adata, markers)
    aligned = read_alignment(adata)
    if not names or aligned is None:
        raise ValueError(
            f"There are no aligned batches to draw. Run tf.pp.align, and keep layers[{keys.UNALIGNED!r}]."
        )
    axes = panels(2 * len(names), ax, ncols=len(names), size=(2.2, 1.5))
    if entries := draw_batches(adata, names, axes):
        legend(axes, ax, entries, aligned.batch_key)
    return finish(axes, ax, show, save, "batches")


def batch_markers(adata: AnnData, markers: str | Iterable[str] | None = None) -> list[str]:
    """Name the markers to draw, by default those that moved most. Without an alignment, there are none."""
    cells = before_and_after(adata)
    if cells is None:
        return []
    if markers is None:
        return list((cells.shifts() ** 2).mean().nlargest(_N_MARKERS).index)
    return [cells.markers[i] for i in find_markers(markers, cells.markers)]


def draw_batches(adata: AnnData, markers: Sequence[str], axes: Sequence[Axes]) -> dict[str, str]:
    """Draw on two panels for each marker. Give the legend's entries, unless they are too many."""
    cells, aligned = before_and_after(adata), read_alignment(adata)
    assert cells is not None
    assert aligned is not None
    colors = palette(adata, aligned.batch_key, cells.before)
    for i, marker in enumerate(markers):
        upper, lower = axes[i], axes[len(markers) + i]
        _draw_marker(upper, lower, cells, cells.markers.index(marker), colors)
        label(upper, title=marker, y=None if i else "cells, before")
        label(lower, y=None if i else "cells, after")
    return colors if len(colors) <= len(PALETTE) else {}


def _draw_marker(
    upper: Axes, lower: Axes, cells: BeforeAndAfter, column: int, colors: dict[str, str]
) -> None:
    pooled = np.concatenate([own[:, column] for own in (*cells.before.values(), *cells.after.values())])
    low, high = np.quantile(pooled, [0.0005, 0.9995])
    margin = 0.05 * (high - low or 1)
    edges = np.linspace(low - margin, high + margin, _BINS + 1)
    top = 0.0
    for panel, stage in ((upper, cells.before), (lower, cells.after)):
        for batch, values in stage.items():
            heights = _heights(values[:, column], edges)
            panel.plot((edges[1:] + edges[:-1]) / 2, heights, color=colors[batch], linewidth=1)
            top = max(top, heights.max())
    for panel in (upper, lower):
        panel.set(xlim=edges[[0, -1]], ylim=(0, 1.05 * top), yticks=[])


def _heights(values: Floats, edges: Floats) -> Floats:
    return np.sqrt(gaussian_filter1d(np.histogram(values, edges)[0] / len(values), _SMOOTHING))
