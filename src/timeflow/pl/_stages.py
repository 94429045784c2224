"""The mix of stages along an ordering."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from timeflow import keys
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats
from timeflow.pl._figure import SMALL_TEXT_SIZE, AxesLike, Drawn, finish, label, literal, panels
from timeflow.pl._staging import StageChoice, Staging
from timeflow.stats.scores import cell_accuracy, stage_composition, stage_cutoffs
from timeflow.trajectory.lineages import Lineage, LineageChoice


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
    time = read_pseudotime(adata, pseudotime_key)
    staging = Staging.of(adata, stage_key, stages, pseudotime_key, lineages, fate_key)
    for name, order in staging.orders.items():
        if not len(order):
            raise ValueError(
                f"No cell of {name or 'adata'} has both a pseudotime and a label in obs[{stage_key!r}]. "
                "Name another column, or choose other lineages with lineages=."
            )
    longest = max(map(len, staging.orders.values()))
    axes = panels(len(staging.lineages), ax, ncols=ncols, size=(4.2, 0.9 + 0.22 * longest))
    for panel, lineage in zip(axes, staging.lineages, strict=True):
        draw_stage_bars(panel, staging, lineage, time)
    staging.explain(axes, ax)
    return finish(axes, ax, show, save, "stages")


def draw_stage_bars(panel: Axes, staging: Staging, lineage: Lineage, time: Floats) -> None:
    """Draw one bar for each stage of the lineage that has cells."""
    rows, ranks = staging.ranks(lineage.name, np.flatnonzero(lineage.cells & np.isfinite(time)))
    present = np.bincount(ranks) > 0
    codes, ranks = staging.orders[lineage.name][np.flatnonzero(present)], (np.cumsum(present) - 1)[ranks]
    composition = stage_composition(time[rows], ranks, len(codes))
    percent = 100 * composition / composition.sum(axis=1, keepdims=True)
    for widths, ends, code in zip(percent.T, np.cumsum(percent, axis=1).T, codes, strict=True):
        bins = np.flatnonzero(widths > 1e-9)
        panel.barh(
            bins, widths[bins], 0.8, (ends - widths)[bins], color=staging.coloring.colors[code], linewidth=0
        )
    for row, cutoff in enumerate(stage_cutoffs(time[rows], ranks, len(codes))):
        panel.text(102, row, f"≤ {cutoff:.3g}", va="center", fontsize=SMALL_TEXT_SIZE - 1)
    panel.set_yticks(range(len(codes)), [literal(staging.coloring.names[code]) for code in codes])
    panel.set(xlim=(0, 100), ylim=(len(codes) - 0.4, -0.6))
    panel.spines["left"].set_visible(False)
    panel.tick_params(axis="y", length=0)
    score = f"cell accuracy {cell_accuracy(composition):.2f}" if staging.order_known else ""
    label(
        panel,
        x="cells in the stage's bin (%)",
        y=None if staging.order_known else "by median pseudotime",
        title=", ".join(filter(None, (lineage.name, score))),
    )
