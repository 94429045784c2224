"""The tree of lineages along pseudotime."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import gaussian_filter1d

from timeflow import get, keys
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.slots import entry
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.ordering.tree.consensus import SUPPORTED
from timeflow.pl._colors import UNLABELLED
from timeflow.pl._figure import (
    GUIDE,
    INK,
    SMALL_TEXT_SIZE,
    AxesLike,
    Drawn,
    finish,
    label,
    literal,
    panels,
    time_label,
)
from timeflow.pl._scatter import Coloring

_BINS = 200
_SMOOTHING = 2.0  # bins
_WIDEST = 0.85  # of the space between two lineages
_LETTER = 0.018  # About the width of a letter, in pseudotime.
_PALE = 0.35
_BEND = 0.08  # The pseudotime over which a branch leaves its parent.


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
    a question mark one at which the data do not settle the order of the branches.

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
    slots = keys.Keys(key)
    segments, terminals = get.tree(adata, key=key), get.lineages(adata, key=key).set_index("lineage")
    leads_to = np.array([terminals.index.isin(names) for names in segments["lineages"]])
    time = read_pseudotime(adata, slots.pseudotime)
    # The tree is laid out from 0 to 1, which a time course's hours are scaled to.
    first, last = segments["start"].min(), segments["end"].max()
    first, last = (0, 1) if first >= 0 and last <= 1 else (first, last)
    time = (time - first) / (last - first)
    segments[["start", "end"]] = (segments[["start", "end"]] - first) / (last - first)
    terminals["pseudotime"] = (terminals["pseudotime"] - first) / (last - first)
    coloring = Coloring.of(adata, color or slots.lineage, layer, use_raw, gene_symbols)
    if color is None:
        coloring = coloring.with_grey(keys.SHARED)
    fates, masks = (
        entry(adata.obsm, k, "obsm").to_numpy() for k in (slots.fate_probabilities, slots.branch_masks)
    )
    segment_of = _segments(time, fates * masks, segments, leads_to)
    if coloring.scale is not None:
        coloring = _local_means(coloring, segment_of * _BINS + _bins(time))
    counts = _counts(time, segment_of, len(segments), coloring)
    widths = _WIDEST * np.sqrt(counts.sum(axis=2) / counts.sum(axis=2).max())

    # Lineages take their rows in the order in which the tree reaches them.
    is_tip = leads_to.sum(axis=1) == 1
    order = leads_to[is_tip].argmax(axis=1)
    tip_widths = widths[is_tip][np.argsort(order)]
    order = order[np.argsort(terminals["weakly_attached"].to_numpy()[order], kind="stable")]
    rows = -np.argsort(order).astype(float)
    heights = leads_to @ rows / leads_to.sum(axis=1)

    (panel,) = axes = panels(1, ax, size=(5.6, max(2.2, 0.8 + 0.45 * len(rows))))
    grid = (np.arange(_BINS) + 0.5) / _BINS
    support = np.asarray(segments.get("support", [1] * len(segments)))
    middles: list[Floats] = []
    for index, (parent, start, end) in enumerate(
        segments[["parent", "start", "end"]].itertuples(index=False)
    ):
        leaving = np.clip((grid - start) / _BEND, 0, 1)
        before = heights[index] if parent < 0 else np.interp(start, grid, middles[parent])
        middles.append(before + (heights[index] - before) * leaving**2 * (3 - 2 * leaving))
        span = (grid >= start - 1 / _BINS) & (grid <= end)
        panel.plot(grid[span], middles[index][span], color=GUIDE, linewidth=0.7, zorder=1)
        opacity = _PALE if support[index] < SUPPORTED else 1
        _draw_band(panel, grid, middles[index], widths[index], counts[index], coloring, opacity)
        if "resolved" in segments and not is_tip[index]:
            _mark_joint(panel, end, np.interp(end, grid, middles[index]), segments["resolved"].iloc[index])

    _name_tips(panel, terminals, rows, [grid[band > 0.008].max(initial=0) for band in tip_widths])
    ticks = np.asarray(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(first, last))
    ticks = ticks[(first <= ticks) & (ticks <= last)]
    panel.set_xticks((ticks - first) / (last - first), [f"{tick:g}" for tick in ticks])
    label(panel, x=time_label(slots.pseudotime))
    if color is not None:
        coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "lineages")


def _mark_joint(panel: Axes, time: float, height: float, resolved: bool) -> None:
    size, fill = (3.5, INK) if resolved else (9, "white")
    panel.plot(
        time, height, "o", color=fill, markersize=size, markeredgecolor=INK, markeredgewidth=0.7, zorder=3
    )
    if not resolved:
        panel.plot(time, height, marker="$?$", markersize=5, markeredgewidth=0, color=INK, zorder=4)


def _name_tips(panel: Axes, terminals: pd.DataFrame, rows: Floats, ends: list[float]) -> None:
    """Write each name just past its branch, and extend the axes to hold it."""
    right = 1.0
    for row, end, (name, terminal) in zip(rows, ends, terminals.iterrows(), strict=True):
        notes = [f"support {terminal['support']:.2f}"] if "support" in terminal else []
        notes += ["weakly attached"] * terminal["weakly_attached"]
        lines = [literal(name), *([", ".join(notes)] if notes else [])]
        place = max(end, terminal["pseudotime"]) + 0.02
        panel.text(place, row, "\n".join(lines), va="center", fontsize=SMALL_TEXT_SIZE, color=INK)
        right = max(right, place + _LETTER * max(map(len, lines)))
    panel.spines["left"].set_visible(False)
    panel.spines["bottom"].set_bounds(0, 1)
    panel.set(xlim=(0, right), ylim=(rows.min() - 0.55, 0.55), yticks=[])


def _segments(time: Floats, fates: Floats, segments: pd.DataFrame, leads_to: Mask) -> Ints:
    """Find the segment that each cell has reached on the way to its likeliest fate, or −1 if it has none."""
    likeliest = fates.argmax(axis=1)
    segment_of = np.full(len(time), -1)
    for index, (parent, start) in enumerate(zip(segments["parent"], segments["start"], strict=True)):
        # Parents come before their children.
        segment_of[leads_to[index][likeliest] & ((time >= start) | (parent < 0))] = index
    return np.where(fates.any(axis=1), segment_of, -1)


def _bins(time: Floats) -> Ints:
    return np.nan_to_num(time * _BINS).clip(0, _BINS - 1).astype(np.intp)


def _local_means(coloring: Coloring, place: Ints) -> Coloring:
    """Spend the colour scale on the means that are drawn, and not on the far wider range of single cells."""
    assert coloring.scale is not None
    values = np.linspace(*coloring.scale.get_clim(), len(coloring.colors))[coloring.codes]
    means = pd.Series(values).where(coloring.codes >= 0).groupby(place).transform("mean").to_numpy()
    return Coloring.of_numbers(means.clip(*np.nanquantile(means, [0.005, 0.995])), coloring.title)


def _counts(time: Floats, segment_of: Ints, n_segments: int, coloring: Coloring) -> Floats:
    """Count cells by segment, bin of time and colour, grey first, smoothed along time."""
    placed = (segment_of >= 0) & np.isfinite(time)
    shape = n_segments, _BINS, len(coloring.colors) + 1
    flat = np.ravel_multi_index((segment_of[placed], _bins(time)[placed], coloring.codes[placed] + 1), shape)
    counts = np.bincount(flat, minlength=np.prod(shape)).reshape(shape)
    return gaussian_filter1d(counts.astype(float), _SMOOTHING, axis=1, truncate=2)


def _draw_band(
    panel: Axes,
    grid: Floats,
    middle: Floats,
    width: Floats,
    counts: Floats,
    coloring: Coloring,
    opacity: float,
) -> None:
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-12)
    low = middle - width / 2
    if coloring.scale is None:
        borders = low[:, None] + width[:, None] * np.cumsum(np.pad(shares, ((0, 0), (1, 0))), axis=1)
        for code in np.flatnonzero(counts.any(axis=0)):
            shade = [UNLABELLED, *coloring.colors][code]
            panel.fill_between(
                grid,
                borders[:, code],
                borders[:, code + 1],
                color=shade,
                alpha=opacity,
                linewidth=0,
                zorder=2,
            )
        return
    filled = np.flatnonzero((width[:-1] > 0) & (width[1:] > 0))
    mean_code = shares[:, 1:] @ np.arange(len(coloring.colors)) / np.maximum(1 - shares[:, 0], 1e-12)
    shades = [coloring.colors[round(mean_code[i])] for i in filled]
    high = low + width
    slices = [
        [(grid[i], low[i]), (grid[i + 1], low[i + 1]), (grid[i + 1], high[i + 1]), (grid[i], high[i])]
        for i in filled
    ]
    panel.add_collection(
        PolyCollection(slices, facecolors=shades, edgecolors=shades, alpha=opacity, linewidths=0.3, zorder=2)
    )
