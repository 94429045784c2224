"""The panels, colours, lettering, legends and marks that all plots share. No ``rcParams`` are changed."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from textwrap import fill
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.offsetbox import AnnotationBbox, TextArea
from matplotlib.patches import Rectangle

from timeflow.get.columns import stored_palette
from timeflow.progress import logger

AxesLike: TypeAlias = Axes | Sequence[Axes] | np.ndarray
Drawn: TypeAlias = Axes | list[Axes] | None

MAX_PANELS = 100
PANEL_SIZE = (2.7, 2.1)  # inches
TEXT_SIZE = 9
SMALL_TEXT_SIZE = 8
INK = "#222222"
GUIDE = "#8c8c8c"
# Six of Okabe and Ito's colours. Each later one is as far as possible from those before it in CIELAB,
# under normal vision and under simulated protanopia and deuteranopia.
PALETTE = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#663311", "#bbdd88"),
    *("#771166", "#5588ff", "#ffbbbb", "#333399", "#663344", "#cc3344", "#55ddee", "#dd8855"),
    *("#227777", "#994400", "#ddbb55", "#aabb88", "#447744", "#6699ee", "#445588", "#cc6666"),
)
UNLABELLED = "#b8b8b8"
COLORMAP = "viridis"

_DPI = 150
_LEGEND_LINE = 0.17  # inches
_DOUBT_HEIGHT = 0.018  # of the panel
_CAPTION_WIDTH = 42  # letters


def panels(
    n: int, ax: AxesLike | None = None, *, ncols: int = 4, size: tuple[float, float] = PANEL_SIZE
) -> list[Axes]:
    """Make `n` styled panels of `size` inches, row by row, or style the user's own `ax`.

    Call it after all that can fail, so that an error leaves no empty figure behind.
    """
    if not 1 <= n <= MAX_PANELS:
        raise ValueError(f"A figure holds from 1 to {MAX_PANELS} panels, not {n:,}. Choose what to draw.")
    if ncols < 1:
        raise ValueError(f"ncols must be at least 1, not {ncols}.")
    if ax is None:
        ncols = min(n, ncols)
        nrows = -(-n // ncols)
        # pyplot may open a window, which only the main thread can.
        new_figure = plt.figure if threading.current_thread() is threading.main_thread() else Figure
        figure = new_figure(figsize=(size[0] * ncols, size[1] * nrows), dpi=_DPI, layout="constrained")
        grid = figure.add_gridspec(nrows, ncols)
        axes = [figure.add_subplot(grid[i]) for i in range(n)]
    else:
        axes = list(np.ravel(np.asarray(ax, dtype=object)))
        if len(axes) != n:
            raise ValueError(f"This plot has {n} panels, but ax= holds {len(axes)}. Pass {n} axes, or none.")
    for panel in axes:
        panel.grid(False)
        panel.spines[["top", "right"]].set_visible(False)
        panel.spines[:].set(color=INK, linewidth=0.6)
        panel.tick_params(labelsize=SMALL_TEXT_SIZE, color=INK, length=2.5, width=0.6, pad=2)
    return axes


def finish(
    axes: Sequence[Axes],
    ax: AxesLike | None,
    show: bool | None,
    save: bool | str | None,
    name: str,
    doubts: pd.DataFrame | None = None,
) -> Drawn:
    """Show the figure, or return its axes. By default, it is shown unless the user passed `ax`."""
    if doubts is not None and len(doubts):
        _caption(next(panel for panel in reversed(axes) if panel.axison), ax, doubts)
    if save:
        _save(axes[0].figure.figure, name + ("" if save is True else save))
    if ax is None if show is None else show:
        plt.show()
        return None
    return axes[0] if len(axes) == 1 else list(axes)


def _save(figure: Figure, name: str) -> None:
    """Write a figure where scanpy would, and in its format unless the name ends in one."""
    from scanpy import settings

    stem, _, extension = name.rpartition(".")
    if not stem or extension not in figure.canvas.get_supported_filetypes():
        stem, extension = name, settings.file_format_figs
    path = settings.figdir / f"{stem}{settings.plot_suffix}.{extension}"
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, bbox_inches="tight")
    logger.warning("Saved the figure to %s.", path)


def distinct_colors(n: int) -> list[str]:
    """Choose `n` colours."""
    if n <= len(PALETTE):
        return list(PALETTE[:n])
    return [to_hex(color) for color in colormaps[COLORMAP](np.linspace(0, 1, n))]


def palette(adata: AnnData, key: str | None, names: Iterable[object]) -> dict[str, str]:
    """Colour some labels of ``obs[key]`` as scanpy has, or else alike in every plot."""
    wanted, (labels, stored) = list(map(str, names)), stored_palette(adata, key or "")
    for colors in (stored, PALETTE):
        known = dict(zip(labels, colors, strict=False))
        if all(name in known for name in wanted):
            return {name: to_hex(known[name]) for name in wanted}
    return dict(zip(wanted, distinct_colors(len(wanted)), strict=True))


def same_limits(axes: Sequence[Axes]) -> None:
    """Widen the limits of some panels to those that hold them all."""
    across, up = np.array([(panel.get_xlim(), panel.get_ylim()) for panel in axes]).transpose(1, 0, 2)
    for panel in axes:
        panel.set(xlim=(across.min(), across.max()), ylim=(up.min(), up.max()))


def literal(text: object) -> str:
    """Keep matplotlib from reading a user's text as a formula."""
    return str(text).replace("$", r"\$")


def label(panel: Axes, *, x: str | None = None, y: str | None = None, title: str | None = None) -> None:
    """Name the axes and the panel. The text is drawn as it is written."""
    if x is not None:
        panel.set_xlabel(literal(x), fontsize=TEXT_SIZE, labelpad=3)
    if y is not None:
        panel.set_ylabel(literal(y), fontsize=TEXT_SIZE, labelpad=3)
    if title is not None:
        # A fixed height spares matplotlib a slow search for one at every draw.
        panel.set_title(literal(title), fontsize=TEXT_SIZE, y=1, pad=4)


def time_label(pseudotime_key: str) -> str:
    """Word a pseudotime column for an axis."""
    return pseudotime_key.replace("_", " ")


def legend(
    axes: Sequence[Axes], ax: AxesLike | None, entries: Mapping[str, str | Artist], title: str | None = None
) -> None:
    """Put one legend to the right of `axes`. An entry is a colour, shown as a dot, or a drawn artist.

    `ax` is the user's argument: a figure of our own is widened to make room.
    """
    handles = [
        Line2D([], [], color=entry, marker="o", markersize=5, linestyle="")
        if isinstance(entry, str)
        else entry
        for entry in entries.values()
    ]
    figure = axes[-1].figure.figure
    rows = max(1, int(figure.get_figheight() / _LEGEND_LINE) - 2)
    owner: Any = figure if ax is None else axes[-1]
    box = owner.legend(
        handles,
        # matplotlib 3.9 drops labels that begin with an underscore, so the text is set afterwards.
        [" "] * len(handles),
        loc="outside right center" if ax is None else "center left",
        bbox_to_anchor=None if ax is None else (1.02, 0.5),
        ncols=max(1, -(-len(handles) // rows)),
        title=None if title is None else literal(title),
        title_fontsize=TEXT_SIZE,
        fontsize=SMALL_TEXT_SIZE,
        alignment="left",
        frameon=False,
        handlelength=1.2,
        handletextpad=0.5,
        labelspacing=0.35,
        columnspacing=1,
    )
    for text, name in zip(box.get_texts(), entries, strict=True):
        text.set_text(literal(name))
    if ax is None:
        figure.set_figwidth(figure.get_figwidth() + box.get_window_extent().width / figure.dpi)


def colorbar(axes: Sequence[Axes], ax: AxesLike | None, scale: ScalarMappable, title: str) -> None:
    """Put one colour bar to the right of `axes`. A figure of our own is widened to make room."""
    figure = axes[-1].figure.figure
    if ax is None:
        figure.set_figwidth(figure.get_figwidth() + 0.7)
    bar = figure.colorbar(
        scale, ax=list(axes), shrink=min(1, 1.5 / figure.get_figheight()), aspect=14, pad=0.02
    )
    bar.set_label(literal(title), fontsize=SMALL_TEXT_SIZE)
    bar.ax.tick_params(labelsize=SMALL_TEXT_SIZE, length=2, width=0.6, pad=2)
    bar.ax.spines[:].set_visible(False)


def draw_curve(panel: Axes, x: Any, middle: Any, lower: Any, upper: Any, *, color: str, **line: Any) -> None:
    """Draw a curve in its band, above any cells."""
    panel.fill_between(x, lower, upper, color=color, alpha=0.2, linewidth=0, zorder=3)
    panel.plot(x, middle, color=color, linewidth=1.4, zorder=4, **line)


def draw_matrix(
    panel: Axes, table: pd.DataFrame, span: Any = None, named: bool = True, **style: Any
) -> AxesImage:
    """Draw a table as a heat map with named rows. Its columns are named too, or else cover a `span` of x."""
    extent = None if span is None else (span[0], span[1], len(table) - 0.5, -0.5)
    usual: dict[str, Any] = {"cmap": COLORMAP, "vmin": 0, "vmax": 1}
    image = panel.imshow(table, extent=extent, aspect="auto", interpolation="none", **usual | style)
    rows = table.index if named else []
    panel.set_yticks(range(len(rows)), map(literal, rows))
    if span is None:
        crowded = sum(map(len, table.columns)) > 30
        panel.set_xticks(range(table.shape[1]), map(literal, table.columns), rotation=90 * crowded)
    panel.tick_params("both" if span is None else "y", length=0)
    panel.spines[["left", "bottom"] if span is None else "left"].set_visible(False)
    return image


def mark_doubts(panel: Axes, doubts: pd.DataFrame, lineages: Iterable[str] = ()) -> None:
    """Underline the doubted stretches of the x axis: those of all cells, and those of some `lineages`."""
    for start, end in (
        doubts.loc[doubts["lineage"].isin(["", *lineages]), ["start", "end"]].dropna().to_numpy()
    ):
        bar = Rectangle(
            (start, 0), end - start, _DOUBT_HEIGHT, color=GUIDE, linewidth=0, zorder=5, gid="doubt"
        )
        bar.set_transform(panel.get_xaxis_transform())
        panel.add_artist(bar)  # The limits stay as they are.


def _caption(panel: Axes, ax: AxesLike | None, doubts: pd.DataFrame) -> None:
    """Name the kinds of doubt under a panel's x axis. A figure of our own grows to make room."""
    words = fill(f"In doubt: {', '.join(doubts['kind'].unique())}. See tf.get.doubts.", _CAPTION_WIDTH)
    text = TextArea(literal(words), textprops={"fontsize": SMALL_TEXT_SIZE - 1, "color": "dimgrey"})
    under: Any = ("axes fraction", panel.xaxis.label)
    box = AnnotationBbox(
        text,
        (0, 0),
        (0, -3),
        under,
        "offset points",
        box_alignment=(0, 1),
        frameon=False,
        annotation_clip=False,
    )
    panel.add_artist(box)
    if ax is None:
        figure = panel.figure.figure
        figure.set_figheight(figure.get_figheight() + _LEGEND_LINE * len(words.splitlines()))
