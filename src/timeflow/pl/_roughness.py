"""Plot the roughness test."""

import numpy as np
from anndata import AnnData

from timeflow import keys, metrics
from timeflow.course.genes import GeneChoice
from timeflow.metrics.smoothness import Roughness
from timeflow.pl._colors import PALETTE, UNLABELLED
from timeflow.pl._figure import INK, AxesLike, Drawn, finish, label, legend, panels

_BINS = 80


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
    save
        Write the figure to ``sc.settings.figdir``, as scanpy does: ``True``, or a text such as
        ``"_day2.png"`` that follows ``roughness`` in the file's name.
    ax
        The axes to draw on.
    show
        Whether to show the figure, or else return the axes.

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
