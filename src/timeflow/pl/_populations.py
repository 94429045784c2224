"""The markers of each population."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.design import read_labels
from timeflow.data.records import require_fresh
from timeflow.data.signals import read_signals
from timeflow.data.slots import dense
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Ints
from timeflow.panel.markers import short_names
from timeflow.pl._colors import COLORMAP
from timeflow.pl._figure import AxesLike, Drawn, colorbar, finish, literal, panels
from timeflow.pl._scatter import MAX_LABELS

_MARKERS = 40
_CELLS = 1_000  # of each population, enough for its mean
_MOST_VALUES = 20_000_000


@described
def populations(
    adata: AnnData,
    groupby: str = keys.Keys().lineage,
    markers: str | Iterable[str] | None = None,
    *,
    layer: str | None = None,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot each population's mean of each marker, to tell what the populations are.

    A marker's colours span the cells of all populations, from the dimmest 1% to the brightest 1%. So a marker
    that tells no populations apart has the same colour in all.

    Parameters
    ----------
    adata
        Any cells.
    groupby
        The ``obs`` column of populations. By default the lineages.
    markers
        Markers or genes. By default, the 40 that differ most, grouped by where they are brightest.
    layer
        The layer with their values. By default ``X``, or the values that :func:`timeflow.tl.project` placed.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(500)
    >>> tf.pl.populations(adata, "stage", ["CD34", "CD16"], show=False).images[0].get_array().shape[1]
    2
    """
    require_fresh(adata, ("obs", groupby))
    labels = read_labels(adata, groupby)
    if not 0 < len(labels.categories) <= MAX_LABELS:
        raise ValueError(
            f"obs[{groupby!r}] needs from 1 to {MAX_LABELS} labels. Name a column of populations."
        )
    signals = read_signals(adata, markers, layer, keys.PSEUDOTIME)
    if signals.scores:
        raise ValueError(f"{signals.names[len(signals.columns) :]} are columns of obs. Name markers.")
    rows = _some_of_each(
        labels.codes, min(_CELLS, _MOST_VALUES // (len(labels.categories) * len(signals.names)))
    )
    values = pd.DataFrame(dense(signals.matrix[rows]))
    low, high = values.quantile([0.01, 0.99]).to_numpy()
    means = values.groupby(labels.codes[rows]).mean().to_numpy()
    low, high = np.minimum(low, means.min(axis=0)), np.maximum(high, means.max(axis=0))
    levels = np.nan_to_num((means - low) / np.where(high > low, high - low, np.inf)).clip(0, 1)
    shown = np.array(signals.asked)
    if markers is None:
        shown = np.argsort(-np.ptp(levels, axis=0), kind="stable")[:_MARKERS]
        shown = shown[np.argsort(levels[:, shown].argmax(axis=0), kind="stable")]

    (panel,) = axes = panels(1, ax, size=(2.2 + 0.2 * len(shown), 1.1 + 0.22 * len(levels)))
    image = panel.imshow(levels[:, shown], COLORMAP, vmin=0, vmax=1, aspect="auto", interpolation="none")
    panel.set_xticks(
        range(len(shown)), map(literal, short_names([signals.names[i] for i in shown])), rotation=90
    )
    sizes = labels.value_counts()
    panel.set_yticks(range(len(levels)), [literal(f"{name} ({size:,})") for name, size in sizes.items()])
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    colorbar(axes, ax, image, "scaled mean")
    return finish(axes, ax, show, save, "populations")


def _some_of_each(codes: Ints, count: int) -> Ints:
    """Take evenly spaced cells of each label, so that a rare one weighs as much as a common one."""
    groups = pd.Series(codes).groupby(codes).indices
    return np.concatenate(
        [rows[:: -(-len(rows) // max(count, 1))] for code, rows in groups.items() if code >= 0]
    )
