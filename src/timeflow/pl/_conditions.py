"""Plot how far the conditions of a time course have come at each capture."""

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import get, keys
from timeflow.course.stored import axis_name, read_fit
from timeflow.get.descriptions import described
from timeflow.pl._figure import AxesLike, Drawn, finish, label, panels
from timeflow.pl._scatter import Coloring


@described
def conditions(
    adata: AnnData,
    *,
    key: str = keys.DELOREAN,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot each sample's stage against its capture time, with a line for each condition.

    A line's slope is the condition's speed. The control's is the diagonal.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run with `condition_key`.
    {key}
    {output}

    Examples
    --------
    >>> course = tf.datasets.simulated_count_course(n_genes=300, speeds={"WT": 1, "KO": 0.5})
    >>> tf.tl.delorean(course, "hour", condition_key="condition", control="WT")
    >>> tf.pl.conditions(course, show=False).get_xlabel()
    'capture time'
    """
    fit, samples = read_fit(adata, key), get.conditions(adata, samples=True, key=key)
    paces = get.conditions(adata, key=key).set_index("condition")
    names = [paces["control"].iloc[0], *paces.index]
    coloring = Coloring.of_labels(
        adata, fit["params"]["condition_key"], pd.Categorical(samples["condition"], names)
    )
    (panel,) = axes = panels(1, ax, size=(3.4, 2.8))
    for name, color, speed, lag in zip(
        names, coloring.colors, [1, *paces["speed"]], [0, *paces["lag"]], strict=True
    ):
        own = samples[samples["condition"] == name]
        ends = np.array([own["capture"].min(), own["capture"].max()])
        panel.plot(ends, ends[0] - lag + speed * (ends - ends[0]), color=color, linewidth=1)
        panel.scatter(own["capture"], own["stage"], 16, [color], linewidths=0, zorder=3)
    label(panel, x="capture time", y=f"mean {axis_name(fit)}")
    coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "conditions")
