"""DeLorean's results: the genes' profiles, the cells' times, the conditions, and whether to trust them."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.patheffects import withStroke

from timeflow import get, keys, metrics
from timeflow.get.columns import Readings, read_column
from timeflow.get.course import Course
from timeflow.get.descriptions import described
from timeflow.metrics.smoothness import GeneChoice, Roughness
from timeflow.pl._figure import (
    GUIDE,
    INK,
    PALETTE,
    UNLABELLED,
    AxesLike,
    Drawn,
    distinct_colors,
    draw_curve,
    finish,
    label,
    legend,
    literal,
    mark_doubts,
    palette,
    panels,
)
from timeflow.pl._scatter import Coloring, draw_cells, graduate

_DEFAULT_GENES = 8
_OUTLINE = [withStroke(linewidth=2.4, foreground="white")]  # Curves have the colours of their cells.
_MOST_CELLS = 2_000
_MOST_TICKS = 15
_ROW_HEIGHT = 0.8
_BINS = 80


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
    {course_input}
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
    course, shades = Course(adata, key), {}
    shown, coloring = course.expression(genes, _DEFAULT_GENES), _by_capture(adata, course)
    if course.branched:
        coloring = Coloring.of(adata, lineage := keys.Keys(key).lineage, read_column(adata, lineage))
        shades, coloring = coloring.by_name, coloring.with_grey(keys.SHARED)
    if color is not None:
        coloring = Coloring.of(adata, color, read_column(adata, color, course.params.get("layer")))
    curves = [course.curves(gene.name) for gene in shown]

    axes = panels(len(curves), ax, ncols=ncols)
    for panel, gene, own in zip(axes, shown, curves, strict=True):
        draw_cells(panel, course.time, gene.values, coloring)
        for name, curve in own.items():
            time, mean, sd = curve[["pseudotime", "mean", "sd"]].to_numpy().T
            draw_curve(
                panel,
                time,
                mean,
                mean - 2 * sd,
                mean + 2 * sd,
                color=shades.get(name, INK),
                path_effects=_OUTLINE * course.branched,
            )
        label(panel, x=course.axis, title=gene.name)
        graduate(panel.yaxis, gene)
        mark_doubts(panel, course.doubts, own)
        if course.params.get("period"):
            panel.set_xlim(course.grid[[0, -1]])
    for panel in axes[::ncols]:
        label(panel, y="expression")
    coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "profiles", course.doubts)


def _by_capture(adata: AnnData, course: Course) -> Coloring:
    """Colour the cells by capture: one colour each, or along a scale if there are many."""
    many = len(course.captures) > len(PALETTE) // 2
    values = course.captures["time"].to_numpy()[course.labels.codes] if many else course.labels
    return Coloring.of(adata, course.params["capture_key"], values)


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
    {course_input}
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
    course = Course(adata, key)
    table, cells = course.captures, course.ranked(_MOST_CELLS)
    coloring = (
        _by_capture(adata, course) if color is None else Coloring.of(adata, color, read_column(adata, color))
    )
    height = cells["capture"] + _ROW_HEIGHT * (cells["rank"] - 0.5)
    colors = to_rgba_array([*coloring.colors, UNLABELLED])[coloring.codes[cells.index]]

    axes = panels(1, ax, size=(4.6, 3.2))
    panel, rows, sigma = axes[0], np.arange(len(table)), table["sigma_tau"]
    panel.barh(rows, 2 * sigma, _ROW_HEIGHT, table["time"] - sigma, color=INK, alpha=0.07, linewidth=0)
    panel.vlines(table["time"], rows - _ROW_HEIGHT / 2, rows + _ROW_HEIGHT / 2, INK, "dashed", linewidth=0.6)
    size = float(np.clip(40 / np.sqrt(len(cells)), 1, 4))
    panel.hlines(
        height, cells["pseudotime_lower"], cells["pseudotime_upper"], colors, alpha=0.4, linewidth=size / 3
    )
    panel.scatter(cells["pseudotime"], height, size**2, colors, linewidths=0, zorder=3)
    ticks = rows[:: 1 + len(rows) // _MOST_TICKS]
    panel.set_yticks(ticks, [literal(name) for name in table.index[ticks]])
    panel.use_sticky_edges = False
    label(panel, x=course.axis, y="capture time")
    if color is not None:
        coloring.explain(axes, ax)
    mark_doubts(panel, course.doubts)
    return finish(axes, ax, show, save, "capture_times", course.doubts)


@described
def conditions(
    adata: AnnData,
    *,
    genes: bool | str | Iterable[str] = False,
    key: str = keys.DELOREAN,
    ncols: int = 4,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot each sample's stage against its capture time, with a line for each condition.

    A line's slope is the condition's speed. The control's is the diagonal. Samples that lie off the control's
    course are hollow, and do not count towards the line.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run with `condition_key`.
    genes
        Plot instead these genes, or with True the eight that differ most clearly: the control's profile,
        and the mean of each capture of each condition at its stage.
    {key}
    {ncols}
    {output}

    Examples
    --------
    >>> course = tf.datasets.simulated_count_course(n_genes=300, speeds={"WT": 1, "KO": 0.5})
    >>> tf.tl.delorean(course, "hour", condition_key="condition", control="WT")
    >>> tf.pl.conditions(course, show=False).get_xlabel()
    'capture time'
    """
    course, samples = Course(adata, key), get.conditions(adata, samples=True, key=key)
    paces = get.conditions(adata, key=key)
    colors = palette(adata, course.params["condition_key"], [paces["control"].iloc[0], *paces["condition"]])
    if genes is True:
        ranked = get.conditions(adata, genes=True, key=key).sort_values("p_value", kind="stable")["gene"]
        genes = ranked[ranked.isin(adata.var_names)].unique()[:_DEFAULT_GENES]
    if not isinstance(genes, bool):
        axes = _differences(adata, course, course.expression(genes, 0), colors, ax, ncols)
        return finish(axes, ax, show, save, "conditions", course.doubts)
    (panel,) = axes = panels(1, ax, size=(3.4, 2.8))
    for (name, color), speed, lag in zip(
        colors.items(), [1, *paces["speed"]], [0, *paces["lag"]], strict=True
    ):
        own = samples[samples["condition"] == name]
        counted, first = np.broadcast_to(own.get("overlaps", True), len(own)), own["capture"].min()
        ends = own["capture"][counted].agg(["min", "max"]).to_numpy()
        panel.plot(ends, first - lag + speed * (ends - first), color=color, linewidth=1)
        fill = np.where(counted, color, "white")
        panel.scatter(own["capture"], own["stage"], 16, fill, edgecolors=color, linewidths=0.8, zorder=3)
    label(panel, x="capture time", y=f"mean {course.axis}")
    legend(axes, ax, colors, course.params["condition_key"])
    return finish(axes, ax, show, save, "conditions", course.doubts)


def _differences(
    adata: AnnData,
    course: Course,
    shown: list[Readings],
    colors: dict[str, str],
    ax: AxesLike | None,
    ncols: int,
) -> list[Axes]:
    """Draw each gene's profile in the control, and the means of the captures with two standard errors."""
    axes, column = panels(len(shown), ax, ncols=ncols), course.params["condition_key"]
    cells = pd.DataFrame({"time": course.time, "condition": adata.obs[column].astype(str).to_numpy()})
    for panel, gene in zip(axes, shown, strict=True):
        for curve in course.curves(gene.name).values():
            time, mean, sd = curve[["pseudotime", "mean", "sd"]].to_numpy().T
            draw_curve(panel, time, mean, mean - 2 * sd, mean + 2 * sd, color=next(iter(colors.values())))
        for index, (name, color) in enumerate(colors.items()):
            own = cells.assign(value=gene.values, capture=course.labels.codes)[cells["condition"] == name]
            time, value = (own.groupby("capture")[part] for part in ("time", "value"))
            style = "o-" if index else "o"
            panel.errorbar(
                time.mean(), value.mean(), 2 * value.sem(), fmt=style, color=color, ms=3, lw=1, zorder=5
            )
        label(panel, x=course.axis, title=gene.name)
        graduate(panel.yaxis, gene)
    for panel in axes[::ncols]:
        label(panel, y="expression")
    legend(axes, ax, colors, column)
    return axes


@described
def convergence(
    adata: AnnData,
    *,
    key: str = keys.DELOREAN,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot the diagnostics of the inference.

    After MCMC there are three panels: each chain's log posterior, each chain's draws of the cell with the
    largest R-hat, and R-hat against the effective sample size of every pseudotime, ψ and ω. Chains should
    overlap, and R-hat should be under the dashed line. After a variational fit there is one panel: the
    evidence bound, which should level off.

    Parameters
    ----------
    {course_input}
    {key}
    {output}

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course(n_cells=40)
    >>> tf.tl.delorean(course, "hour", n_sweeps=100)
    >>> len(tf.pl.convergence(course, show=False))
    3
    """
    course = Course(adata, key)
    if (gains := course.gains()) is not None:
        (panel,) = axes = panels(1, ax, size=(3.4, 2.4))
        panel.plot(np.arange(1, len(gains) + 1), gains, color=PALETTE[0], marker=".", markersize=3)
        panel.locator_params("x", integer=True)
        label(panel, x="step", y="gain in the bound, per cell", title="variational fit")
    else:
        (log_posterior, worst, draws), table = course.traces(), course.diagnostics()
        coloring = Coloring(table["parameter"].to_numpy(), [INK, *PALETTE[4:6]], ["pseudotime", "ψ", "ω"])
        axes = panels(3, ax, size=(3.0, 2.3))
        for panel, traces in zip(axes, (log_posterior, draws), strict=False):
            panel.set_prop_cycle(color=distinct_colors(len(traces)))
            panel.plot(traces.T, linewidth=0.5, alpha=0.8)
        label(axes[0], x="draw", y="log posterior", title=f"{len(draws)} chains")
        label(axes[1], x="draw", y=course.axis, title=f"worst cell: {worst}")
        draw_cells(axes[2], table["ess"].to_numpy(), table["rhat"].to_numpy(), coloring)
        axes[2].axhline(course.good_rhat, color=GUIDE, linestyle="dashed", linewidth=0.8)
        label(
            axes[2], x="effective sample size", y="R-hat", title=f"largest R-hat: {table['rhat'].max():.3f}"
        )
        coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "convergence", course.doubts)


@described
def roughness(
    data: AnnData | Roughness,
    pseudotime_key: str = keys.DeLoreanKeys().pseudotime,
    *,
    capture_key: str | None = None,
    genes: GeneChoice = None,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot the roughness of a pseudotime, and of its posterior draws, against that of the null orderings.

    Parameters
    ----------
    data
        The result of :func:`timeflow.metrics.roughness`, or cells to run it on.
    pseudotime_key, capture_key, genes
        Passed to that function, if `data` holds cells.
    {output}

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course()
    >>> tf.tl.delorean(course, "hour", n_genes=30, inference="variational")
    >>> tf.pl.roughness(course, show=False).get_xlabel()
    'mean roughness of 10 genes'
    """
    test = data
    if not isinstance(test, Roughness):
        test = metrics.roughness(data, pseudotime_key, capture_key=capture_key, genes=genes)
    summary = test.summary
    edges = np.histogram_bin_edges(np.r_[test.null, test.draws, summary["roughness"]], _BINS)

    axes = panels(1, ax, size=(3.8, 2.5))
    panel, entries = axes[0], {}
    for name, sample, color in (("null", test.null, UNLABELLED), ("posterior draws", test.draws, PALETTE[0])):
        if len(sample):
            shares = np.histogram(sample, edges)[0] / len(sample)
            entries[name] = panel.stairs(shares, edges, fill=True, color=color, alpha=0.8)
    line = panel.axvline(summary["roughness"], color=INK, linewidth=1.2)
    genes_used = f"{summary['n_genes']:,} genes"
    if summary["n_fitted_genes"]:
        genes_used += f" ({summary['n_fitted_genes']:,} were fitted)"
    title = f"permutation p = {summary['p_value']:.2g}"
    label(panel, x=f"mean roughness of {genes_used}", y="share of orderings", title=title)
    legend(axes, ax, {**entries, "pseudotime": line})
    return finish(axes, ax, show, save, "roughness")
