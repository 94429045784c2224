"""Known stages along an ordering, its histogram, and several orderings side by side."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.patches import StepPatch
from matplotlib.transforms import Affine2D

from timeflow import keys, metrics
from timeflow.get.descriptions import described
from timeflow.get.records import doubts_along
from timeflow.get.staging import (
    Lineage,
    LineageChoice,
    StageChoice,
    Staging,
    count_in_bins,
    marker_columns,
    pseudotimes,
    score_tables,
)
from timeflow.numerics.arrays import Floats, Ints
from timeflow.pl._figure import (
    GUIDE,
    INK,
    PALETTE,
    SMALL_TEXT_SIZE,
    UNLABELLED,
    AxesLike,
    Drawn,
    draw_matrix,
    finish,
    label,
    literal,
    mark_doubts,
    panels,
    time_label,
)
from timeflow.pl._scatter import Coloring, draw_cells, graduate


@described
def stages(
    adata: AnnData,
    stage_key: str,
    *,
    stages: StageChoice = None,
    pseudotime_key: str = keys.PSEUDOTIME,
    lineages: LineageChoice = None,
    fate_key: str | None = None,
    ncols: int = 2,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot how well a pseudotime sorts the cells into their known stages.

    The sorted cells are cut into bins as large as the stages, and each bar shows the stages found
    in one bin. Its cut-off in pseudotime stands beside it. A perfect ordering gives each bar one
    colour. Each lineage gets a panel.

    Parameters
    ----------
    adata
        Cells with a pseudotime and stage labels.
    stage_key
        The ``obs`` column with the labels.
    stages
        The stages from earliest to latest; other cells are left out. A mapping from each lineage to
        its stages defines the lineages too. By default, labels keep their own order if they have
        one. Otherwise they go by median pseudotime, which cannot reveal a wrong order of stages,
        so no accuracy is given.
    pseudotime_key
        The ``obs`` column with the pseudotime. Cells without a finite value are left out.
    lineages, fate_key
        As in :func:`timeflow.tl.trends`.
    {ncols}
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000, n_lineages=1)
    >>> (order,) = adata.uns["lineages"].values()
    >>> tf.pl.stages(adata, "stage", stages=order, pseudotime_key="true_time", show=False).get_title()
    'cell accuracy 1.00'
    """
    staging = Staging(adata, stage_key, stages, pseudotime_key, lineages, fate_key)
    coloring = Coloring.of(adata, stage_key, staging.labels)
    for name, order in staging.orders.items():
        if not len(order):
            raise ValueError(
                f"No cell of {name or 'adata'} has both a pseudotime and a label in obs[{stage_key!r}]. "
                "Name another column, or choose other lineages with lineages=."
            )
    longest = max(5, *map(len, staging.orders.values()))  # The y label needs the height of five bars.
    axes = panels(len(staging.lineages), ax, ncols=ncols, size=(4.2, 0.9 + 0.22 * longest))
    for panel, lineage in zip(axes, staging.lineages, strict=True):
        _draw_bars(panel, staging, lineage, coloring)
    coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "stages")


def _draw_bars(panel: Axes, staging: Staging, lineage: Lineage, coloring: Coloring) -> None:
    """Draw one bar for each stage of the lineage that has cells."""
    ends, (percent, accuracy) = (
        staging.cutoffs(lineage.name, lineage.cells)["end"],
        staging.composition(lineage),
    )
    starts = np.cumsum(percent, axis=1) - percent
    for row, (stage, end) in enumerate(ends.items()):
        bins = np.flatnonzero(percent[:, row] > 1e-9)
        panel.barh(
            bins, percent[bins, row], 0.8, starts[bins, row], color=coloring.by_name[stage], linewidth=0
        )
        panel.text(102, row, f"≤ {end:.3g}", va="center", fontsize=SMALL_TEXT_SIZE - 1)
    panel.set_yticks(range(len(ends)), map(literal, ends.index))
    panel.set(xlim=(0, 100), ylim=(len(ends) - 0.4, -0.6))
    panel.spines["left"].set_visible(False)
    panel.tick_params(axis="y", length=0)
    if staging.labels.ordered:
        label(panel, title=f"{lineage.name}, cell accuracy {accuracy:.2f}".removeprefix(", "))
    else:
        label(panel, y="by median pseudotime", title=lineage.name)
    label(panel, x="cells in the stage's bin (%)")


@described
def distribution(
    adata: AnnData,
    *,
    color: str | None = None,
    stages: StageChoice = None,
    pseudotime_key: str = keys.PSEUDOTIME,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot the histogram of a pseudotime, with its :func:`~timeflow.metrics.entropy`.

    Parameters
    ----------
    adata
        Cells with a pseudotime.
    color
        An ``obs`` column of labels by which the bars are stacked. A strip above them shows each
        bin's mix of labels, so that rare stages can be seen.
    stages
        The labels of `color` to show, in order. Other cells are grey.
    pseudotime_key
        The ``obs`` column with the pseudotime. The title says how many cells have no finite value.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000)
    >>> tf.pl.distribution(adata, color="stage", pseudotime_key="true_time", show=False).get_ylabel()
    'cells'
    """
    (time,) = pseudotimes(adata, pseudotime_key).to_numpy().T
    labels = None if color is None else Staging(adata, color, stages, pseudotime_key).labels
    coloring = None if color is None else Coloring.of(adata, color, labels)
    (panel,) = axes = panels(1, ax, size=(4, 2.8))
    _draw_histogram(panel, adata, pseudotime_key, count_in_bins(time, labels), coloring)
    if coloring:
        coloring.explain(axes, ax)
    doubts = doubts_along(adata, pseudotime_key, ())
    mark_doubts(panel, doubts)
    return finish(axes, ax, show, save, "distribution", doubts)


def _draw_histogram(
    panel: Axes, adata: AnnData, key: str, histogram: tuple[Ints, Floats], coloring: Coloring | None
) -> None:
    """Draw the bins from which the entropy is computed, stacked by label."""
    counts, edges = histogram
    _draw_stack(panel, counts, edges, [*coloring.colors, UNLABELLED] if coloring else PALETTE[:1])
    if coloring:
        draw_strip(panel, counts, edges, coloring, height=0.08)
    panel.update_datalim([(edges[0], 0), (edges[-1], 0)])
    panel.autoscale(axis="x")
    panel.set_ylim(0, 1.15 * counts.sum(axis=0).max())
    untimed = len(adata) - counts.sum()
    title = f"entropy {metrics.entropy(adata, pseudotime_key=key):.2f}"
    label(
        panel,
        x=time_label(key),
        y="cells",
        title=f"{title} ({untimed:,} cells have no time)" if untimed else title,
    )


@described
def methods(
    adata: AnnData,
    pseudotime_keys: Sequence[str] | None = None,
    *,
    markers: str | Iterable[str] | None = None,
    stage_key: str | None = None,
    stages: StageChoice = None,
    layer: str | None = None,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Compare pseudotimes side by side, as in Figures 4 and 5 of the TimeFlow paper.

    Each pseudotime gets a column with the markers, the histogram and, for a single lineage, the
    stage bars. Below are the scores of :func:`timeflow.metrics.ordering`, and Spearman's
    correlation between the pseudotimes. Beyond 120,000 cells, these two tables come from a random
    sample of that size, and say so.

    Parameters
    ----------
    adata
        Cells with several pseudotimes.
    pseudotime_keys
        The ``obs`` columns to compare. By default, all whose names end in ``pseudotime``.
    markers
        Markers, genes or numeric ``obs`` columns to draw along each pseudotime.
    stage_key
        The ``obs`` column with known stages. Without it, there are no stage bars or scores.
    stages
        As in :func:`timeflow.metrics.ordering`. Cells of other stages are grey.
    {layer}
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000, n_lineages=1)
    >>> adata.obs["squared"] = adata.obs["true_time"] ** 2
    >>> axes = tf.pl.methods(adata, ["true_time", "squared"], markers="CD34", show=False)
    >>> axes[-1].images[0].get_array().round(2).tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """
    times = pseudotimes(adata, pseudotime_keys)
    if (n := times.shape[1]) < 2:
        raise ValueError(
            f"A comparison needs two pseudotimes, not {list(times)}. Name them in pseudotime_keys=."
        )
    values = marker_columns(adata, markers, layer, times.columns[0])
    stagings = {key: Staging(adata, stage_key, stages, key) for key in times} if stage_key else {}
    colorings = {key: Coloring.of(adata, str(stage_key), own.labels) for key, own in stagings.items()}
    tables = score_tables(adata, times, stage_key, stages)
    linear = any(len(staging.lineages) == 1 for staging in stagings.values())

    n_panels = (len(values) + 1 + linear) * n
    axes = panels(n_panels + len(tables), ax, ncols=n, size=(3.2, 2.1))
    for column, key in enumerate(times):
        own, time = axes[column:n_panels:n], times[key].to_numpy()
        staging, coloring = stagings.get(key), colorings.get(key)
        for panel, marker in zip(own, values, strict=False):
            draw_cells(panel, time, marker.values, coloring)
            graduate(panel.yaxis, marker)
            label(panel, x=time_label(key), y=marker.name)
        _draw_histogram(
            own[len(values)], adata, key, count_in_bins(time, staging and staging.labels), coloring
        )
        if staging and coloring and linear:
            (lineage,) = staging.lineages
            for panel in own[: len(values)]:
                shade_stages(panel, staging.cutoffs(lineage.name, lineage.cells), coloring)
            _draw_bars(own[-1], staging, lineage, coloring)
            own[-1].tick_params(labelleft=column == 0)
    short = {key: time_label(keys.Keys.of_pseudotime(key).prefix) for key in times}
    for panel, (title, table) in zip(axes[n_panels:], tables.items(), strict=True):
        draw_matrix(panel, table.rename(index=short, columns=short), cmap="Blues", vmax=1.15)
        for (row, column), value in np.ndenumerate(table):
            ink = "white" if value > 0.7 else INK
            panel.text(
                column, row, f"{value:.2f}", ha="center", va="center", color=ink, fontsize=SMALL_TEXT_SIZE
            )
        label(panel, title=title)
    if coloring:
        coloring.explain(axes[:n_panels], ax)
    return finish(axes, ax, show, save, "methods")


def shade_stages(panel: Axes, cutoffs: pd.DataFrame, coloring: Coloring) -> None:
    """Tint each stage's stretch of the x axis, and draw the boundaries between them."""
    across, colors = panel.get_xaxis_transform(), list(map(coloring.by_name.__getitem__, cutoffs.index))
    regions = [[(start, 0), (start, 1), (end, 1), (end, 0)] for start, end in cutoffs.to_numpy()]
    tints = PolyCollection(regions, facecolors=colors, alpha=0.1, linewidths=0, transform=across, zorder=0)
    lines = [region[:2] for region in regions[1:]]
    boundaries = LineCollection(lines, colors=GUIDE, linewidths=0.6, linestyles="--", transform=across)
    panel.add_collection(tints, autolim=False)
    panel.add_collection(boundaries, autolim=False)


def draw_strip(panel: Axes, counts: Ints, edges: Floats, coloring: Coloring, height: float) -> None:
    """Show each bin's mix of labels in the top `height` of the panel, where rare stages stand out."""
    at_top = Affine2D().scale(1, height).translate(0, 1 - height) + panel.get_xaxis_transform()
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    _draw_stack(panel, shares, edges, [*coloring.colors, UNLABELLED], transform=at_top)


def _draw_stack(
    panel: Axes, heights: Floats | Ints, edges: Floats, colors: Sequence[str], **placement: Any
) -> None:
    """Stack the rows of `heights` as filled steps. The panel's limits stay as they are."""
    for height, top, color in zip(heights, np.cumsum(heights, axis=0), colors, strict=True):
        panel.add_artist(StepPatch(top, edges, baseline=top - height, color=color, linewidth=0, **placement))
