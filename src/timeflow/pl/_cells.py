"""The cells in a plane, with their root, paths, fates or density."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patheffects import withStroke
from scipy.ndimage import gaussian_filter1d

from timeflow import get, keys
from timeflow.get.branches import Branches
from timeflow.get.columns import Channels, Plane, Readings, holds_labels, read_column
from timeflow.get.descriptions import described
from timeflow.get.ordering import Cells, fate_columns, landmarks, routes
from timeflow.get.records import doubts_along
from timeflow.get.staging import count_in_bins, labels_in_time_order
from timeflow.numerics.arrays import Floats
from timeflow.pl._figure import (
    INK,
    PALETTE,
    SMALL_TEXT_SIZE,
    AxesLike,
    Drawn,
    finish,
    label,
    literal,
    panels,
)
from timeflow.pl._scatter import Coloring, crowding, draw_plane, graduate, histograms

MAX_PATHS = 500
_MOST_STARS = 10
_NAME_SIZE = (0.4, 0.045)  # as shares of the panel


@described
def cells(
    adata: AnnData,
    x: str | None = None,
    y: str | None = None,
    *,
    basis: str | None = None,
    color: str | None = None,
    tree: bool = False,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    key: str | None = keys.TIMEFLOW,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot the cells on two channels, on an embedding, or as histograms of one channel.

    Channels are labelled in the instrument's units, before and after preprocessing, so a threshold can be
    read off an axis. Raw files are shown compensated by their own matrix. Stray events lie on the edges.
    A star marks the root, and a ring each terminal state.

    Parameters
    ----------
    adata
        Any cells.
    x, y
        Two markers, channels that were set aside such as ``"FSC-A"``, or numeric ``obs`` columns. With `x`
        alone, each sample or each label of `color` gets a histogram.
    basis
        An ``obsm`` entry to draw on instead, with or without its ``X_``. By default a stored embedding,
        or else the first two principal components of the markers.
    color
        An ``obs`` column, a channel, a gate, or a lineage, which shows the probability of that fate.
        By default, how crowded the cells are in the plot.
    tree
        Draw the tree of lineages through the cells.
    {layer}
    {use_raw}
    {gene_symbols}
    key
        The ``key_added`` of the ordering whose root and terminal states are marked. ``None`` marks nothing.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(500)
    >>> tf.pl.cells(adata, "CD34", "CD38", color="stage", show=False).get_xlabel()
    'CD34'
    """
    channels = Channels(adata, layer, use_raw, gene_symbols)
    if x is not None and y is None and basis is None and not tree:
        return finish(_histogram(channels, x, color, key, ax), ax, show, save, "cells")
    if (x is None) != (y is None) or (x is not None and basis is not None):
        raise ValueError("Name two channels, as in tf.pl.cells(adata, 'CD34', 'CD38'), or else a basis=.")
    if shown := [channels.read(name) for name in (x, y) if name is not None]:
        plane = Plane.of_channels(shown)
    else:
        plane = Plane.of(adata, basis, None, layer)
    title, shading = (
        ("", Readings("", crowding(*plane.points.T))) if color is None else channels.color(color, key)
    )
    coloring = Coloring.of(adata, title, shading)
    roots, terminals = landmarks(adata, key)
    ends = {name: plane.points[cell] for name, cell in terminals.items()}
    lines = []
    if tree:
        branches = Branches(adata, key or keys.TIMEFLOW)
        lines = branches.lines(plane.points)
        ends = {
            name: lines[tip][-1] for name, tip in zip(branches.terminals.index, branches.tips, strict=True)
        }

    (panel,) = axes = panels(1, ax, size=(3.6, 3.4))
    draw_plane(panel, plane, coloring)
    _draw_lines(panel, lines, 1.2)
    if len(roots):
        # A population of roots gets one star, in its middle.
        stars = plane.points[roots]
        _mark(panel, stars if len(roots) <= _MOST_STARS else np.nanmedian(stars, axis=0), 130, "*")
    _name_ends(panel, ends)
    if color is not None:
        coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "cells")


def _histogram(
    channels: Channels, name: str, color: str | None, key: str | None, ax: AxesLike | None
) -> list[Axes]:
    adata, channel = channels.adata, channels.read(name)
    color = color or (keys.SAMPLE if holds_labels(adata, keys.SAMPLE) else None)
    groups = Coloring.of(adata, *channels.color(color, key)) if color else Coloring.plain(adata.n_obs)
    if groups.scale is not None:
        raise ValueError(f"A histogram is coloured by labels, and {color!r} is a number. Name a y for it.")
    middles, shares = histograms(channel.values, groups.codes, len(groups.colors))
    (panel,) = axes = panels(1, ax, size=(3.6, 2.4))
    for own, shade in zip(shares, groups.colors, strict=True):
        panel.plot(middles, own, color=shade, linewidth=1)
    panel.set(yticks=[], ylim=(0, None))
    label(panel, x=channel.name, y="share of the cells")
    graduate(panel.xaxis, channel)
    groups.explain(axes, ax)
    return axes


def _draw_lines(panel: Axes, lines: list[Floats], width: float) -> None:
    if lines:
        # A white edge keeps them in sight over dark cells.
        panel.add_collection(
            LineCollection(lines, colors="white", linewidths=width + 1.1, alpha=0.7, zorder=3)
        )
        panel.add_collection(LineCollection(lines, colors=INK, linewidths=width, zorder=3))


def _mark(panel: Axes, points: Floats, area: float, marker: str = "o") -> None:
    x, y = points.T
    panel.scatter(
        x, y, area, marker=marker, color="white", edgecolors=INK, linewidths=0.8, zorder=4 + (marker == "*")
    )


def _name_ends(panel: Axes, ends: dict[str, Floats]) -> None:
    taken: list[Floats] = []
    panel.autoscale_view()
    for name, point in sorted(ends.items(), key=lambda end: end[1][1]):
        _mark(panel, point, 24)
        place = panel.transLimits.transform(point)
        # Names are placed from the bottom up, each above those that it would cover.
        place[1] = max(
            [place[1], *(y + _NAME_SIZE[1] for x, y in taken if abs(x - place[0]) < _NAME_SIZE[0])]
        )
        taken.append(place)
        rightwards = place[0] < 0.6
        panel.text(
            place[0] + (0.025 if rightwards else -0.025),
            place[1],
            literal(name),
            transform=panel.transAxes,
            ha="left" if rightwards else "right",
            va="center",
            fontsize=SMALL_TEXT_SIZE,
            color=INK,
            path_effects=[withStroke(linewidth=2, foreground="white")],
            zorder=6,
        )


@described
def paths(
    adata: AnnData,
    *,
    basis: str | None = None,
    markers: Sequence[str] | None = None,
    to: Cells | None = None,
    n_paths: int = 30,
    smooth: bool = True,
    color: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    key: str = keys.TIMEFLOW,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot some of the shortest paths from the root, on an embedding or on two markers.

    A star marks each root at which a path starts, and a ring marks each end.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.pseudotime` has run.
    {plane}
    to
        The cells at which paths may end, in any form that ``root`` takes, such as
        ``{"stage": "Monocyte"}``. By default, all cells.
    n_paths
        The most paths to draw. Their ends are spread over the cells of `to`.
    smooth
        Smooth each path. Otherwise it goes from cell to cell.
    color
        An ``obs`` column or a marker that colours the cells. By default, the pseudotime.
    {use_raw}
    {gene_symbols}
    {layer}
    key
        The ``key_added`` of :func:`timeflow.tl.pseudotime`.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(500)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.pl.paths(adata, markers=["CD34", "CD38"], color="stage", show=False).get_xlabel()
    'CD34'
    """
    if not 1 <= n_paths <= MAX_PATHS:
        raise ValueError(f"n_paths must be from 1 to {MAX_PATHS}, not {n_paths}.")
    plane, time = Plane.of(adata, basis, markers, layer), keys.Keys(key).pseudotime
    lines = [plane.points[route] for route in routes(adata, plane.points, to, n_paths, layer, key)]
    starts, ends = (np.unique([line[i] for line in lines], axis=0) for i in (0, -1))
    lines = list(map(_smoothed, lines)) if smooth else lines
    if holds_labels(adata, color := color or time):
        coloring = Coloring.of(adata, color, labels_in_time_order(adata, color, time))
    else:
        coloring = Coloring.of(adata, color, read_column(adata, color, layer, use_raw, gene_symbols))

    (panel,) = axes = panels(1, ax, size=(3.8, 3.6))
    draw_plane(panel, plane, coloring)
    _draw_lines(panel, lines, 0.7)
    _mark(panel, ends, 10)
    _mark(panel, starts, 130, "*")
    coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "paths")


def _smoothed(line: Floats) -> Floats:
    """Smooth a line and keep its ends, by mirroring it through them first."""
    steps = np.arange(len(line))
    places = np.linspace(0, steps[-1], 100)
    line = np.column_stack([np.interp(places, steps, coordinate) for coordinate in line.T])
    mirrored = np.pad(line, ((50, 50), (0, 0)), mode="reflect", reflect_type="odd")
    return gaussian_filter1d(mirrored, 7, axis=0)[50:-50]


@described
def fates(
    adata: AnnData,
    lineages: str | Sequence[str] | None = None,
    *,
    basis: str | None = None,
    markers: Sequence[str] | None = None,
    entropy: bool = True,
    layer: str | None = None,
    key: str = keys.TIMEFLOW,
    ncols: int = 4,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Colour the cells by their probability of each fate, with a panel for each lineage.

    Parameters
    ----------
    {lineages_input}
    lineages
        The lineages to draw. By default all.
    {plane}
    entropy
        Add a panel of how undecided each cell is: the entropy of its fates, as a share of the most possible.
    {layer}
    key
        The ``key_added`` of :func:`timeflow.tl.lineages`.
    {ncols}
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=2)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> len(tf.pl.fates(adata, show=False))
    3
    """
    table, plane = fate_columns(adata, lineages, entropy, key), Plane.of(adata, basis, markers, layer)
    axes = panels(table.shape[1], ax, ncols=ncols, size=(2.3, 2.3))
    for panel, (title, values) in zip(axes, table.items(), strict=True):
        coloring = Coloring.of_numbers(values.to_numpy(), "probability", (0, 1))
        draw_plane(panel, plane, coloring)
        label(panel, title=title)
    coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "fates", doubts_along(adata, keys.Keys(key).pseudotime, table))


@described
def density(
    adata: AnnData,
    *,
    basis: str | None = None,
    markers: Sequence[str] | None = None,
    layer: str | None = None,
    key: str = keys.TIMEFLOW,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot a flow's training curve, the histogram of log densities, and the cells coloured by them.

    A held-out curve that still climbs at its end asks for more steps. A density that did not come
    from a flow, such as the neighbours' that an ordering stores, has no training curve, and so two panels.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.density` or :func:`timeflow.tl.pseudotime` has run.
    basis, markers, layer
        Where to draw the cells, as in :func:`paths`.
    key
        The ``key_added`` of that call.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(500)
    >>> tf.tl.density(adata)
    >>> len(tf.pl.density(adata, markers=["CD34", "CD38"], show=False))
    3
    """
    log_density, curve = get.density(adata, key=key)["log_density"].to_numpy(), get.training(adata, key=key)
    plane = Plane.of(adata, basis, markers, layer)
    # The far tail would leave all other cells one colour.
    coloring = Coloring.of_numbers(np.maximum(log_density, np.nanquantile(log_density, 0.01)), "log density")

    axes = panels(2 if curve.empty else 3, ax, size=(2.9, 2.5))
    if len(curve):
        for column, name, color in zip(
            ("train", "held_out"), ("training batch", "held out"), PALETTE, strict=False
        ):
            axes[0].plot(curve["step"], curve[column], ".-", color=color, linewidth=1, label=name)
        axes[0].legend(frameon=False, fontsize=SMALL_TEXT_SIZE, loc="lower right")
        label(axes[0], x="training step", y="mean log likelihood")
    (counts,), edges = count_in_bins(log_density, None)
    axes[-2].stairs(counts, edges, fill=True, color=PALETTE[0], linewidth=0)
    label(axes[-2], x="log density", y="cells")
    draw_plane(axes[-1], plane, coloring)
    coloring.explain(axes[-1:], ax)
    return finish(axes, ax, show, save, "density")
