"""The fitted density."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData

from timeflow import get, keys
from timeflow.get.descriptions import described
from timeflow.pl._colors import PALETTE
from timeflow.pl._figure import SMALL_TEXT_SIZE, AxesLike, Drawn, finish, label, panels
from timeflow.pl._plane import Plane
from timeflow.pl._scatter import Coloring, draw_cells
from timeflow.stats.scores import histogram


@described
def density(
    adata: AnnData,
    *,
    basis: str | None = None,
    markers: Sequence[str] | None = None,
    layer: str | None = None,
    key: str = keys.TIMEFLOW,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot a flow's training curve, the histogram of log densities, and the cells coloured by them.

    A held-out curve that still climbs at its end asks for more steps. A density that did not come
    from a flow, such as the neighbours' that an ordering stores, has no training curve, and so two panels.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.density` or :func:`timeflow.tl.pseudotime` has run.
    basis, markers, layer
        Where to draw the cells, as in :func:`paths`.
    key
        The ``key_added`` of that call.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(500)
    >>> tf.tl.density(adata)
    >>> len(tf.pl.density(adata, markers=["CD34", "CD38"], show=False))
    3
    """
    log_density, curve = get.density(adata, key=key)["log_density"].to_numpy(), get.training(adata, key=key)
    plane = Plane.of(adata, basis, markers, layer)
    # The far tail would leave all other cells one colour.
    coloring = Coloring.of_numbers(np.maximum(log_density, np.nanquantile(log_density, 0.01)), "log density")

    axes = panels(2 if curve.empty else 3, ax, size=(2.9, 2.5))
    if len(curve):
        axes[0].plot(
            curve["step"], curve["train"], ".-", color=PALETTE[0], linewidth=1, label="training batch"
        )
        axes[0].plot(curve["step"], curve["held_out"], ".-", color=PALETTE[1], linewidth=1, label="held out")
        axes[0].legend(frameon=False, fontsize=SMALL_TEXT_SIZE, loc="lower right")
        label(axes[0], x="training step", y="mean log likelihood")
    axes[-2].stairs(*histogram(log_density), fill=True, color=PALETTE[0], linewidth=0)
    label(axes[-2], x="log density", y="cells")
    draw_cells(axes[-1], plane.points[:, 0], plane.points[:, 1], coloring)
    plane.label(axes[-1])
    coloring.explain(axes[-1:], ax)
    return finish(axes, ax, show, save, "density")
