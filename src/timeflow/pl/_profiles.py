"""Plot DeLorean's gene profiles."""

from collections.abc import Iterable

import numpy as np
from anndata import AnnData
from matplotlib.patheffects import withStroke

from timeflow import get, keys
from timeflow.course.moments import supported
from timeflow.course.stored import axis_name, read_fit
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.slots import dense, entry
from timeflow.data.values import Values, finite
from timeflow.get.descriptions import described
from timeflow.panel.matching import find_markers
from timeflow.pl._capture_times import capture_coloring
from timeflow.pl._figure import INK, AxesLike, Drawn, finish, label, panels
from timeflow.pl._scatter import Coloring, draw_cells

_DEFAULT_GENES = 8
_OUTLINE = [withStroke(linewidth=2.4, foreground="white")]  # Curves have the colours of their cells.


@described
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

    With a period, one cycle is shown, and the cells are wrapped into it. A course that branches has a
    curve for each lineage, as far as it has cells.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run.
    genes
        The genes, fitted or not. By default, the eight whose profiles vary most against their noise,
        the few cells at each end of the axis aside.
    color
        An ``obs`` column or a gene that colours the cells. By default, the lineage or else the capture time.
    {key}
    {ncols}
    {output}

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
    tree = keys.Keys(key)
    branched = slots.lineage_profiles in adata.varm
    if genes is None:
        means = entry(adata.varm, slots.lineage_profiles if branched else slots.profile, "varm")
        signal = means[:, supported(grid, time, period)].reshape(adata.n_vars, -1).var(axis=1)
        genes = (signal / adata.var[slots.omega].replace(0, np.nan)).dropna().nlargest(_DEFAULT_GENES).index
    columns = find_markers(genes, adata.var_names)
    shown = finite(dense(Values.stored(adata, layer).logs(columns)), list(adata.var_names[columns]))
    table = get.profiles(adata, shown.names, key=key)
    means, sds = table[["mean", "sd"]].to_numpy().T.reshape(2, len(columns), -1, len(grid))
    if period is not None:
        time = grid[0] + (time - grid[0]) % period
    coloring = Coloring.of(adata, tree.lineage) if branched else capture_coloring(adata, key)
    curves = [(np.ones(len(grid), bool), INK)]
    if branched:
        shades, masks = dict(zip(coloring.names, coloring.colors, strict=True)), adata.obsm[tree.branch_masks]
        curves = [(grid <= time[masks[name]].max(initial=-np.inf), shades.get(name, INK)) for name in masks]
        coloring = coloring.with_grey(keys.SHARED)
    if color is not None:
        coloring = Coloring.of(adata, color, layer)

    axes = panels(len(means), ax, ncols=ncols)
    for panel, name, values, *fits in zip(axes, shown.names, shown.values.T, means, sds, strict=True):
        draw_cells(panel, time, values, coloring)
        for (span, shade), mean, sd in zip(curves, *fits, strict=True):
            panel.fill_between(
                grid, mean - 2 * sd, mean + 2 * sd, span, color=shade, alpha=0.2, linewidth=0, zorder=2
            )
            panel.plot(
                grid[span], mean[span], color=shade, linewidth=1.3, zorder=3, path_effects=_OUTLINE * branched
            )
        label(panel, x=axis_name(fit), title=name)
        if period is not None:
            panel.set_xlim(grid[0], grid[-1])
    for panel in axes[::ncols]:
        label(panel, y="expression")
    coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "profiles")
