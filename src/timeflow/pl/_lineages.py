"""The tree of lineages along pseudotime, and the markers that tell what they are."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from timeflow import get, keys
from timeflow.get.branches import Branches
from timeflow.get.columns import read_column
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats
from timeflow.pl._figure import (
    GUIDE,
    INK,
    SMALL_TEXT_SIZE,
    UNLABELLED,
    AxesLike,
    Drawn,
    colorbar,
    draw_matrix,
    finish,
    label,
    literal,
    mark_doubts,
    panels,
    time_label,
)
from timeflow.pl._scatter import Coloring

_SHADE = 0.95  # of the space between two lineages
_PALE = 0.35
_DOUBTED = "#fbeee0"
_LETTER = 0.018  # About its width, as a share of the axis.
_MARKERS = 40


@described
def lineages(
    adata: AnnData,
    *,
    color: str | None = None,
    key: str = keys.TIMEFLOW,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Draw the tree of lineages along pseudotime.

    A branch's width grows with the square root of its number of cells, so that rare stages stay
    visible. Weakly attached populations are drawn apart, with no line to the root. Each lineage is labelled
    with its support, and a branch with less than 0.8 is pale. A dot marks a resolved joint, and a ring with
    a question mark one at which the data do not settle the order of the branches. A shade behind a branch
    marks a stretch of :func:`timeflow.get.doubts`.

    Parameters
    ----------
    adata
        Cells with the results of :func:`timeflow.tl.lineages`.
    color
        An ``obs`` column, whose labels share each branch's width, or a marker, whose mean shades it.
        By default the lineage.
    key
        The prefix of the slots read.
    {layer}
    {use_raw}
    {gene_symbols}
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(5_000)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> ax = tf.pl.lineages(adata, color="stage", show=False)
    """
    tree, slots = Branches(adata, key), keys.Keys(key)
    grid = tree.grid
    values = read_column(adata, color or slots.lineage, layer, use_raw, gene_symbols)
    if isinstance(values, pd.Categorical):
        coloring = Coloring.of(adata, color or slots.lineage, values)
        counts = tree.counts(coloring.codes)
    else:
        # The scale is spent on the means that are drawn, and not on the far wider range of single cells.
        means, limits = tree.means(values.values)
        coloring = replace(Coloring.of_numbers(means.ravel(), str(color), limits), channel=values)
        counts = tree.counts(np.full(len(values.values), -1))
    widths, rows, heights = tree.widths, tree.rows, tree.levels
    ends = [grid[band > 0.008].max(initial=grid[0]) for band in widths[tree.tips]]

    (panel,) = axes = panels(1, ax, size=(5.6, max(2.2, 0.8 + 0.45 * len(rows))))
    for i, (segment, middle) in enumerate(zip(tree.segments.itertuples(), tree.middles, strict=True)):
        span = tree.spans[i]
        panel.plot(grid[span], middle[span], color=GUIDE, linewidth=0.7, zorder=1)
        low, style = middle - widths[i] / 2, {"alpha": _PALE if tree.unsupported[i] else 1, "zorder": 2}
        if coloring.scale is None:
            _stack_labels(panel, grid, low, widths[i], counts[i], coloring, **style)
        else:
            _shade(panel, grid, low, widths[i], coloring.scale.to_rgba(means[i]), **style)
        own = tree.doubts[tree.doubts["lineage"].isin(segment.lineages)]
        _shade_doubts(panel, own, segment.start, segment.end, heights[i])
        if "resolved" in tree.segments and i not in tree.tips:
            _mark_joint(panel, segment.end, np.interp(segment.end, grid, middle), segment.resolved)

    _name_tips(panel, tree, rows, ends)
    label(panel, x=time_label(slots.pseudotime))
    if color is not None:
        coloring.explain(axes, ax)
    mark_doubts(panel, tree.doubts)
    return finish(axes, ax, show, save, "lineages", tree.doubts)


def _stack_labels(
    panel: Axes, grid: Floats, low: Floats, width: Floats, counts: Floats, coloring: Coloring, **style: Any
) -> None:
    for color, own in zip([UNLABELLED, *coloring.colors], counts.T, strict=False):
        if own.any():
            high = low + width * own / np.maximum(counts.sum(axis=1), 1e-12)
            panel.fill_between(grid, low, high, color=color, linewidth=0, **style)
            low = high


def _shade(panel: Axes, grid: Floats, low: Floats, width: Floats, shades: Floats, **style: Any) -> None:
    lower, upper = np.c_[grid, low], np.c_[grid, low + width]
    slices = np.stack([lower[:-1], lower[1:], upper[1:], upper[:-1]], axis=1)
    filled = np.flatnonzero(width[:-1] * width[1:])
    panel.add_collection(PolyCollection(list(slices[filled]), color=shades[filled], linewidths=0.3, **style))


def _shade_doubts(panel: Axes, doubts: pd.DataFrame, first: float, last: float, height: float) -> None:
    for start, end in doubts[["start", "end"]].clip(first, last).to_numpy():
        if start < end:
            corner = start, height - _SHADE / 2
            panel.add_artist(
                Rectangle(corner, end - start, _SHADE, color=_DOUBTED, linewidth=0, zorder=0, gid="doubt")
            )


def _mark_joint(panel: Axes, time: float, height: float, resolved: bool) -> None:
    size, fill = (3.5, INK) if resolved else (9, "white")
    panel.plot(
        time, height, "o", color=fill, markersize=size, markeredgecolor=INK, markeredgewidth=0.7, zorder=3
    )
    if not resolved:
        panel.plot(time, height, marker="$?$", markersize=5, markeredgewidth=0, color=INK, zorder=4)


def _name_tips(panel: Axes, tree: Branches, rows: Floats, ends: list[float]) -> None:
    """Write each name just past its branch, and extend the panel, but not its axis, to hold it."""
    first, last = tree.span
    right, letter = last, _LETTER * (last - first)
    for row, end, (name, terminal) in zip(rows, ends, tree.terminals.iterrows(), strict=True):
        notes = [f"support {terminal['support']:.2f}"] if "support" in terminal else []
        notes += ["weakly attached"] * terminal["weakly_attached"]
        lines = [literal(name), *([", ".join(notes)] if notes else [])]
        place = max(end, terminal["pseudotime"]) + letter
        panel.text(place, row, "\n".join(lines), va="center", fontsize=SMALL_TEXT_SIZE, color=INK)
        right = max(right, place + letter * max(map(len, lines)))
    ticks = [t for t in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(first, last) if first <= t <= last]
    panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    panel.spines["left"].set_visible(False)
    panel.spines["bottom"].set_bounds(first, last)
    panel.set(xlim=(first, right), ylim=(rows.min() - 0.55, 0.55), yticks=[])


@described
def populations(
    adata: AnnData,
    groupby: str = keys.Keys().lineage,
    markers: str | Iterable[str] | None = None,
    *,
    layer: str | None = None,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot each population's mean of each marker, to tell what the populations are.

    A marker's colours span the cells of all populations, from the dimmest 1% to the brightest 1%. So a marker
    that tells no populations apart has the same colour in all.

    Parameters
    ----------
    adata
        Any cells.
    groupby
        The ``obs`` column of populations. By default the lineages.
    markers
        Markers or genes. By default, the 40 that tell the populations apart best, grouped by where they are
        brightest.
    layer
        The layer with their values. By default ``X``, or the values that :func:`timeflow.tl.project` placed.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(500)
    >>> tf.pl.populations(adata, "stage", ["CD34", "CD16"], show=False).images[0].get_array().shape[1]
    2
    """
    table = get.populations(adata, groupby, markers, n_top=_MARKERS if markers is None else None, layer=layer)
    table.index = [f"{name} ({size:,})" for name, size in table.index]
    axes = panels(1, ax, size=(2.2 + 0.2 * table.shape[1], 1.1 + 0.22 * max(3, len(table))))
    colorbar(axes, ax, draw_matrix(axes[0], table), "scaled mean")
    axes[0].tick_params("x", rotation=90)
    return finish(axes, ax, show, save, "populations")
