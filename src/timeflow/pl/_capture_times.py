"""Plot pseudotimes against the times at which the cells were captured."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.colors import to_rgba_array

from timeflow import get, keys
from timeflow.course.stored import axis_name, fitted_captures, read_fit
from timeflow.get.descriptions import described
from timeflow.pl._colors import PALETTE, UNLABELLED
from timeflow.pl._figure import INK, AxesLike, Drawn, finish, label, literal, panels
from timeflow.pl._scatter import Coloring

_MOST_CELLS = 2_000
_MOST_TICKS = 15
_ROW_HEIGHT = 0.8


@described
def capture_times(
    adata: AnnData,
    *,
    color: str | None = None,
    key: str = keys.DELOREAN,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot each cell's pseudotime and 90% interval, in a row for each capture time.

    The cells of a row are sorted. A dashed line marks the capture time, and a grey band one σ_τ around it.
    Of more than 2,000 cells, evenly spaced ranks are drawn, always with the first and last of each capture.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run.
    color
        An ``obs`` column or a gene that colours the cells. By default, the capture time.
    {key}
    {output}

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course()
    >>> tf.tl.delorean(course, "hour", inference="variational")
    >>> tf.pl.capture_times(course, show=False).get_xlabel()
    'pseudotime (hour)'
    """
    fit, (table, captures) = read_fit(adata, key), fitted_captures(adata, key)
    time, lower, upper = (
        get.delorean(adata, key=key)[["pseudotime", "pseudotime_lower", "pseudotime_upper"]].to_numpy().T
    )
    coloring = capture_coloring(adata, key) if color is None else Coloring.of(adata, color)
    drawn, heights = [], []
    for row, cells in pd.Series(captures.codes).groupby(captures.codes).indices.items():
        n_drawn = min(len(cells), _MOST_CELLS // len(table))
        ranks = np.linspace(0, len(cells) - 1, n_drawn).round().astype(int)
        drawn.append(cells[np.argsort(time[cells])[ranks]])
        heights.append(row + _ROW_HEIGHT * ((np.arange(n_drawn) + 0.5) / n_drawn - 0.5))
    cells, height = np.concatenate(drawn), np.concatenate(heights)
    colors = to_rgba_array([*coloring.colors, UNLABELLED])[coloring.codes[cells]]

    axes = panels(1, ax, size=(4.6, 3.2))
    panel, rows, sigma = axes[0], np.arange(len(table)), table["sigma_tau"]
    panel.barh(rows, 2 * sigma, _ROW_HEIGHT, table["time"] - sigma, color=INK, alpha=0.07, linewidth=0)
    panel.vlines(table["time"], rows - _ROW_HEIGHT / 2, rows + _ROW_HEIGHT / 2, INK, "dashed", linewidth=0.6)
    size = float(np.clip(40 / np.sqrt(len(cells)), 1, 4))
    panel.hlines(height, lower[cells], upper[cells], colors, alpha=0.4, linewidth=size / 3)
    panel.scatter(time[cells], height, size**2, colors, linewidths=0, zorder=3)
    ticks = rows[:: 1 + len(rows) // _MOST_TICKS]
    panel.set_yticks(ticks, [literal(name) for name in table.index[ticks]])
    panel.use_sticky_edges = False
    label(panel, x=axis_name(fit), y="capture time")
    if color is not None:
        coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "capture_times")


def capture_coloring(adata: AnnData, key: str) -> Coloring:
    """Colour the cells by capture: one colour each, or along a scale if there are many."""
    table, captures = fitted_captures(adata, key)
    capture_key = read_fit(adata, key)["params"]["capture_key"]
    if len(table) > len(PALETTE) // 2:
        return Coloring.of_numbers(table["time"].to_numpy()[captures.codes], capture_key)
    return Coloring.of_labels(adata, capture_key, captures)
