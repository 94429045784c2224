"""Several pseudotimes side by side."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from timeflow import keys, metrics
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.signals import read_signals
from timeflow.get.descriptions import described
from timeflow.pl._distribution import draw_histogram
from timeflow.pl._figure import (
    INK,
    SMALL_TEXT_SIZE,
    AxesLike,
    Drawn,
    finish,
    label,
    literal,
    panels,
    time_label,
)
from timeflow.pl._scatter import draw_cells
from timeflow.pl._stages import draw_stage_bars
from timeflow.pl._staging import StageChoice, Staging

MAX_SCORED_CELLS = 120_000
_SCORES = {
    "concordance": "concordance",
    "kendall": "Kendall",
    "spearman": "Spearman",
    "cell_accuracy": "cell accuracy",
    "cell_stage_consistency": "stage consistency",
}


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
    if pseudotime_keys is None:
        pseudotime_keys = [key for key in adata.obs if str(key).endswith("pseudotime")]
    times = {key: read_pseudotime(adata, key) for key in np.atleast_1d(pseudotime_keys).tolist()}
    if len(times) < 2:
        raise ValueError(
            f"A comparison needs two pseudotimes, not {list(times)}. Name them in pseudotime_keys=."
        )
    values = {}
    if markers is not None:
        signals = read_signals(adata, markers, layer, next(iter(times)))
        values = {signals.names[position]: signals.values(position) for position in signals.asked}
    scored = np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:MAX_SCORED_CELLS])
    sampled = f", {len(scored):,} cells" if len(scored) < adata.n_obs else ""
    sample = pd.DataFrame({key: time[scored] for key, time in times.items()})
    # Ranking first puts infinite times last.
    tables = {f"agreement (Spearman){sampled}": sample.rank().corr(method="spearman").rename(index=_short)}
    stagings = {}
    if stage_key is not None:
        stagings = {key: Staging.of(adata, stage_key, stages, key, False) for key in times}
        labelled = AnnData(
            obs=sample.assign(**{stage_key: adata.obs[stage_key].array[scored]}).rename(index=str)
        )
        scores = {
            key: metrics.ordering(labelled, stage_key, stages=stages, pseudotime_key=key) for key in times
        }
        tables = {f"scores{sampled}": pd.DataFrame(scores).loc[list(_SCORES)].rename(index=_SCORES), **tables}
    linear = any(len(staging.lineages) == 1 for staging in stagings.values())

    n_rows = len(values) + 1 + linear
    axes = panels(n_rows * len(times) + len(tables), ax, ncols=len(times), size=(3.2, 2.1))
    for column, (key, time) in enumerate(times.items()):
        own = axes[column : n_rows * len(times) : len(times)]
        staging = stagings.get(key)
        coloring = staging.coloring if staging else None
        for panel, (name, marker) in zip(own, values.items(), strict=False):
            draw_cells(panel, time, marker, coloring)
            label(panel, x=time_label(key), y=name)
        draw_histogram(own[len(values)], time, coloring)
        label(own[len(values)], x=time_label(key))
        if staging and linear:
            (lineage,) = staging.lineages
            edges = staging.edges(lineage.name, np.flatnonzero(lineage.cells), time)
            for panel in own[: len(values)]:
                staging.shade(panel, lineage.name, edges)
            draw_stage_bars(own[-1], staging, lineage, time)
            own[-1].tick_params(labelleft=column == 0)
    for panel, (title, table) in zip(axes[-len(tables) :], tables.items(), strict=True):
        _draw_table(panel, table.rename(columns=_short), title)
    if coloring:
        coloring.explain(axes[: n_rows * len(times)], ax)
    return finish(axes, ax, show, save, "methods")


def _short(key: str) -> str:
    return time_label(keys.Keys.of_pseudotime(key).prefix)


def _draw_table(panel: Axes, table: pd.DataFrame, title: str) -> None:
    values = table.to_numpy()
    panel.imshow(values, "Blues", vmin=0, vmax=1.15, aspect="auto", interpolation="none")
    for (row, column), value in np.ndenumerate(values):
        ink = "white" if value > 0.7 else INK
        panel.text(column, row, f"{value:.2f}", ha="center", va="center", color=ink, fontsize=SMALL_TEXT_SIZE)
    crowded = sum(map(len, table.columns)) > 30
    panel.set_xticks(range(table.shape[1]), map(literal, table.columns), rotation=90 * crowded)
    panel.set_yticks(range(table.shape[0]), map(literal, table.index))
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    label(panel, title=title)
