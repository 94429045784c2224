"""The panels, lettering and legends that all plots share. No ``rcParams`` are changed."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from timeflow.progress import logger

AxesLike: TypeAlias = Axes | Sequence[Axes] | np.ndarray
Drawn: TypeAlias = Axes | list[Axes] | None

MAX_PANELS = 100
PANEL_SIZE = (2.7, 2.1)  # inches
TEXT_SIZE = 9
SMALL_TEXT_SIZE = 8
INK = "#222222"
GUIDE = "#8c8c8c"

_DPI = 150
_LEGEND_LINE = 0.17  # inches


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
        figure = plt.figure(figsize=(size[0] * ncols, size[1] * nrows), dpi=_DPI, layout="constrained")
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
    save: bool | str | None = None,
    name: str = "",
) -> Drawn:
    """Show the figure, or return its axes. By default, it is shown unless the user passed `ax`."""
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
