"""The histogram of a pseudotime."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from timeflow import keys
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats
from timeflow.pl._colors import PALETTE, UNLABELLED
from timeflow.pl._figure import AxesLike, Drawn, finish, label, panels, time_label
from timeflow.pl._scatter import Coloring
from timeflow.pl._staging import StageChoice, Staging, count_in_bins, draw_stack, draw_strip
from timeflow.stats.scores import entropy, histogram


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
    time = read_pseudotime(adata, pseudotime_key)
    coloring = None if color is None else Staging.of(adata, color, stages, pseudotime_key, False).coloring
    axes = panels(1, ax, size=(4, 2.8))
    draw_histogram(axes[0], time, coloring)
    label(axes[0], x=time_label(pseudotime_key))
    if coloring is not None:
        coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "distribution")


def draw_histogram(panel: Axes, time: Floats, coloring: Coloring | None) -> None:
    """Draw the bins from which the entropy is computed, stacked by label."""
    totals, edges = histogram(time)
    timed = np.isfinite(time)
    if coloring is None:
        panel.stairs(totals, edges, fill=True, color=PALETTE[0], linewidth=0)
    else:
        counts = count_in_bins(time[timed], coloring.codes[timed], len(coloring.colors), edges)
        colors = [*coloring.colors, UNLABELLED]
        draw_stack(panel, counts, edges, colors)
        draw_strip(panel, counts, edges, colors, height=0.08)
        panel.update_datalim([(edges[0], 0), (edges[-1], 0)])
        panel.autoscale(axis="x")
        panel.set_ylim(0, 1.15 * totals.max())
    untimed = f" ({np.sum(~timed):,} cells have no time)" if not timed.all() else ""
    label(panel, y="cells", title=f"entropy {entropy(time):.2f}{untimed}")
