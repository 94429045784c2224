"""The cells on two channels or on an embedding."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.patheffects import withStroke
from matplotlib.ticker import EngFormatter, MaxNLocator
from scipy.ndimage import gaussian_filter

from timeflow import keys
from timeflow.cytometry.gating.stored import find_gate, gate_names, in_gates
from timeflow.cytometry.transforms import decade_ticks
from timeflow.cytometry.units import Readings, as_compensated, is_mass_cytometry, read_channel
from timeflow.data.records import find_record
from timeflow.data.slots import dense, entry, require_cells
from timeflow.data.values import MAX_FEATURES, Values
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats
from timeflow.numerics.outliers import robust_range
from timeflow.panel.matching import MAX_PANEL
from timeflow.pl._colors import PALETTE
from timeflow.pl._figure import INK, SMALL_TEXT_SIZE, AxesLike, Drawn, finish, literal, panels
from timeflow.pl._plane import Plane
from timeflow.pl._scatter import Coloring, draw_cells, holds_labels

_DENSITY_BINS = 100
_MOST_STARS = 10
_NAME_SIZE = (0.4, 0.045)  # as shares of the panel
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


@described
def cells(
    adata: AnnData,
    x: str | None = None,
    y: str | None = None,
    *,
    basis: str | None = None,
    color: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    key: str | None = keys.TIMEFLOW,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot the cells on two channels or on an embedding, with the root and the terminal states.

    Channels are labelled in the instrument's units, before and after preprocessing, so a threshold can be
    read off an axis. Raw files are shown compensated by their own matrix. Stray events lie on the edges.
    A star marks the root, and a ring each terminal state.

    Parameters
    ----------
    adata
        Any cells.
    x, y
        Two markers, channels that were set aside such as ``"FSC-A"``, or numeric ``obs`` columns.
    basis
        An ``obsm`` entry to draw on instead, with or without its ``X_``. By default a stored embedding,
        or else the first two principal components of the markers.
    color
        An ``obs`` column, a channel, a gate, or a lineage, which shows the probability of that fate.
        By default, how crowded the cells are in the plot.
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
    require_cells(adata)
    if (x is None) != (y is None) or (x is not None and basis is not None):
        raise ValueError("Name two channels, as in tf.pl.cells(adata, 'CD34', 'CD38'), or else a basis=.")
    shown = adata if layer or adata.n_vars > MAX_FEATURES else as_compensated(adata)
    read = partial(_on_axis, shown, layer, use_raw, gene_symbols)
    channels = [read(name) for name in (x, y) if name is not None]
    if channels:
        points = np.column_stack([_within_range(channel) for channel in channels])
        plane = Plane(points, [channel.name for channel in channels], has_units=True)
    else:
        plane = Plane.of(adata, basis, None, layer)
    coloring, shading = (
        (_crowding(plane.points), None) if color is None else _coloring(adata, read, color, key)
    )
    roots, terminals = _landmarks(adata, key)

    (panel,) = panels(1, ax, size=(3.6, 3.4))
    draw_cells(panel, plane.points[:, 0], plane.points[:, 1], coloring)
    _mark(panel, plane.points, roots, terminals)
    plane.label(panel)
    for axis, channel in zip((panel.xaxis, panel.yaxis), channels, strict=False):
        _graduate(axis, channel)
    if color is not None:
        coloring.explain([panel], ax)
    if shading and coloring.scale and coloring.scale.colorbar:
        _graduate(coloring.scale.colorbar.ax.yaxis, shading)
    return finish([panel], ax, show, save, "cells")


def _on_axis(
    adata: AnnData, layer: str | None, use_raw: bool | None, gene_symbols: str | None, name: str
) -> Readings:
    if name not in adata.obs and (
        use_raw or gene_symbols or (adata.n_vars > MAX_PANEL and keys.FILES not in adata.uns)
    ):
        genes = Values.read(adata, layer, use_raw)
        channel = Readings(name, dense(genes.logs(genes.find(name, gene_symbols)))[:, 0])
    else:
        channel = read_channel(adata, name, layer)
    if not np.isfinite(channel.values).any():
        raise ValueError(f"{channel.name!r} has no finite values. Name another channel.")
    transformed_here = channel.is_intensity and channel.is_transformed
    return channel if transformed_here else channel.viewed(channel.is_intensity and is_mass_cytometry(adata))


def _within_range(channel: Readings) -> Floats:
    return np.clip(channel.values, *robust_range(channel.values[np.isfinite(channel.values)]))


def _coloring(
    adata: AnnData, read: Callable[[str], Readings], color: str, key: str | None
) -> tuple[Coloring, Readings | None]:
    """Also give the channel that the colours stand for, if they do."""
    if holds_labels(adata, color):
        return Coloring.of(adata, color), None
    if color not in adata.obs and color not in adata.var_names:
        column = keys.storable(color)
        if find_gate(color, gate_names(adata)):
            return Coloring(in_gates(adata, [color]) - 1, PALETTE[:1], [color], title="gate"), None
        if column in (fates := adata.obsm.get(keys.Keys(key or keys.TIMEFLOW).fate_probabilities, ())):
            return Coloring.of_numbers(fates[column].to_numpy(), f"probability of {color}"), None
    try:
        channel = read(color)
    except KeyError:
        entry(adata.obs, color, "obs")  # Its error lists the columns of obs.
        raise
    return Coloring.of_numbers(_within_range(channel), channel.name), channel


def _crowding(points: Floats) -> Coloring:
    """Colour by the logarithm of the density in the plane, as cytometry programs do."""
    shown = np.isfinite(points).all(axis=1)
    density = np.full(len(points), np.nan)
    if shown.any():
        places = (points[shown] - points[shown].min(axis=0)) / np.maximum(
            np.ptp(points[shown], axis=0), 1e-30
        )
        bins = (places * (_DENSITY_BINS - 1)).astype(np.intp) @ [_DENSITY_BINS, 1]
        counts = np.bincount(bins, minlength=_DENSITY_BINS**2).reshape(_DENSITY_BINS, -1)
        density[shown] = np.log(gaussian_filter(counts.astype(float), 1.5).ravel()[bins])
    return Coloring.of_numbers(density, "log density")


def _landmarks(adata: AnnData, key: str | None) -> tuple[Sequence[int], dict[str, int]]:
    """Find the roots and the terminal states' cells, as far as they are among these cells."""
    if key is None:
        return [], {}
    ordering, lineages = find_record(adata, key), find_record(adata, keys.Keys(key).lineages)
    if ordering is None and key != keys.TIMEFLOW:
        raise KeyError(f"adata.uns has no {key!r}. Name the key_added of tf.tl.pseudotime, or pass key=None.")
    roots = np.flatnonzero(adata.obs_names.isin(ordering.entry.get("roots", []))).tolist() if ordering else []
    ends = lineages["terminals"]["cell"] if lineages else pd.Series(dtype=object)
    present = np.flatnonzero(adata.obs_names.isin(ends))
    position = dict(zip(adata.obs_names[present], present.tolist(), strict=True))
    return roots, {str(name): position[cell] for name, cell in ends.items() if cell in position}


def _mark(panel: Axes, points: Floats, roots: Sequence[int], terminals: dict[str, int]) -> None:
    if len(roots):
        # A population of roots gets one star, in its middle.
        stars = points[roots] if len(roots) <= _MOST_STARS else np.nanmedian(points[roots], axis=0)[None]
        panel.scatter(
            stars[:, 0],
            stars[:, 1],
            s=130,
            marker="*",
            color="white",
            edgecolors=INK,
            linewidths=0.8,
            zorder=5,
        )
    taken: list[Floats] = []
    panel.autoscale_view()
    for name, cell in sorted(terminals.items(), key=lambda terminal: points[terminal[1], 1]):
        panel.scatter(
            points[cell, 0], points[cell, 1], s=24, color="white", edgecolors=INK, linewidths=0.9, zorder=4
        )
        place = panel.transLimits.transform(points[cell])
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


def _graduate(axis: Axis, channel: Readings) -> None:
    """Label an axis as a cytometer would: in decades for intensities, and in thousands for scatter."""
    low, high = axis.get_view_interval()
    if not channel.is_intensity:
        if high >= 10_000:
            axis.set_major_locator(MaxNLocator(5))
            axis.set_major_formatter(EngFormatter(sep=""))
        return
    labelled, marked = decade_ticks(channel.stored, low, high)
    axis.set_ticks(channel.stored(labelled), [_power_of_ten(number) for number in labelled])
    axis.set_ticks(channel.stored(marked), minor=True)
    axis.set_tick_params(which="minor", color=INK, length=1.5, width=0.4)


def _power_of_ten(number: float) -> str:
    size = f"{abs(number):.0f}"
    return "−" * bool(number < 0) + (
        size if len(size) < 3 else "10" + str(len(size) - 1).translate(_SUPERSCRIPTS)
    )
