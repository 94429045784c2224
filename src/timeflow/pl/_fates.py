"""Fate probabilities on an embedding."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from anndata import AnnData
from scipy.special import entr

from timeflow import get, keys
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats
from timeflow.panel.matching import suggest
from timeflow.pl._figure import AxesLike, Drawn, finish, label, panels
from timeflow.pl._plane import Plane
from timeflow.pl._scatter import Coloring, draw_cells


@described
def fates(
    adata: AnnData,
    lineages: str | Sequence[str] | None = None,
    *,
    basis: str | None = None,
    markers: Sequence[str] | None = None,
    entropy: bool = True,
    layer: str | None = None,
    key: str = keys.TIMEFLOW,
    ncols: int = 4,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Colour the cells by their probability of each fate, with a panel for each lineage.

    Parameters
    ----------
    {lineages_input}
    lineages
        The lineages to draw. By default all.
    {plane}
    entropy
        Add a panel of how undecided each cell is: the entropy of its fates, as a share of the most possible.
    {layer}
    key
        The ``key_added`` of :func:`timeflow.tl.lineages`.
    {ncols}
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=2)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> len(tf.pl.fates(adata, show=False))
    3
    """
    known = get.lineages(adata, key=key)["lineage"].tolist()
    names = known if lineages is None else [lineages] if isinstance(lineages, str) else list(lineages)
    for name in names:
        if name not in known:
            raise KeyError(f"There is no lineage {name!r}. {suggest(name, known)}")
    table = adata.obsm[keys.Keys(key).fate_probabilities]
    shown = [(name, table[name].to_numpy()) for name in names]
    if entropy and len(known) > 1:
        shown.append(("undecided (entropy)", entr(table.to_numpy()).sum(axis=1) / np.log(len(known))))
    plane = Plane.of(adata, basis, markers, layer)

    axes = panels(len(shown), ax, ncols=ncols, size=(2.3, 2.3))
    for panel, (title, values) in zip(axes, shown, strict=True):
        coloring = _on_unit_scale(values)
        draw_cells(panel, plane.points[:, 0], plane.points[:, 1], coloring)
        plane.label(panel)
        label(panel, title=title)
    coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "fates")


def _on_unit_scale(values: Floats) -> Coloring:
    """Colour from 0 to 1 whatever the values span, so that all panels share one scale."""
    coloring = Coloring.of_numbers(np.r_[0, 1, values.clip(0, 1)], "probability")
    return replace(coloring, codes=coloring.codes[2:])
