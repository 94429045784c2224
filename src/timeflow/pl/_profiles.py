"""Plot DeLorean's gene profiles."""

from collections.abc import Iterable

import numpy as np
from anndata import AnnData

from timeflow import get, keys
from timeflow.access.columns import read_numbers
from timeflow.access.delorean import axis_name, read_fit
from timeflow.access.inputs import entry, marker_values
from timeflow.core.gp.support import supported
from timeflow.pl._capture_times import capture_coloring
from timeflow.pl._figure import INK, AxesLike, Drawn, finish, label, panels
from timeflow.pl._scatter import Coloring, draw_cells

_DEFAULT_GENES = 8


def profiles(
    adata: AnnData,
    genes: str | Iterable[str] | None = None,
    *,
    color: str | None = None,
    key: str = keys.DELOREAN,
    ncols: int = 4,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot genes over pseudotime: the cells, the posterior mean, and a ribbon of two standard deviations.

    With a period, one cycle is shown, and the cells are wrapped into it.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run.
    genes
        The genes, fitted or not. By default, the eight whose profiles vary most against their noise,
        the few cells at each end of the axis aside.
    color
        An ``obs`` column or a gene that colours the cells. By default, the capture time.
    key
        DeLorean's `key_added`.
    ncols
        The number of panels in a row.
    save
        Write the figure to ``sc.settings.figdir``, as scanpy does: ``True``, or a text such as
        ``"_day2.png"`` that follows ``profiles`` in the file's name.
    ax
        The axes to draw on, one for each gene.
    show
        Whether to show the figure, or else return the axes.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course()
    >>> tf.tl.delorean(course, "hour", inference="variational")
    >>> tf.pl.profiles(course, "gene_3", show=False).get_title()
    'gene_3'
    """
    fit, slots = read_fit(adata, key), keys.DeLoreanKeys(key)
    grid, layer, period = fit["grid"], fit["params"].get("layer"), fit["params"].get("period")
    time = read_numbers(adata, slots.pseudotime)
    if genes is None:
        means = entry(adata.varm, slots.profile, "varm")
        signal = means[:, supported(grid, time, period)].var(axis=1) / adata.var[slots.omega].replace(
            0, np.nan
        )
        genes = signal.dropna().nlargest(_DEFAULT_GENES).index
    shown = marker_values(adata, genes, layer)
    means, sds = (
        get.profiles(adata, shown.names, key=key)[["mean", "sd"]].to_numpy().T.reshape(2, -1, len(grid))
    )
    if period is not None:
        time = grid[0] + (time - grid[0]) % period
    coloring = capture_coloring(adata, key) if color is None else Coloring.of(adata, color, layer)

    axes = panels(len(means), ax, ncols=ncols)
    for panel, name, values, mean, sd in zip(axes, shown.names, shown.values.T, means, sds, strict=True):
        draw_cells(panel, time, values, coloring)
        panel.fill_between(grid, mean - 2 * sd, mean + 2 * sd, color=INK, alpha=0.2, linewidth=0, zorder=2)
        panel.plot(grid, mean, color=INK, linewidth=1.3, zorder=3)
        label(panel, x=axis_name(fit), title=name)
        if period is not None:
            panel.set_xlim(grid[0], grid[-1])
    for panel in axes[::ncols]:
        label(panel, y="expression")
    coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "profiles")
