"""Estimate and remove differences in cell size."""

from anndata import AnnData

from timeflow.course.cell_sizes import CellSizes
from timeflow.data.provenance import steps_done
from timeflow.data.steps import Draft, skip
from timeflow.progress import logged


def cell_sizes(
    adata: AnnData, capture_key: str, *, adjust: bool = True, copy: bool = False
) -> AnnData | None:
    """Estimate each cell's size from log expression, and subtract it from all of its genes.

    Large cells have more of every transcript, which a pseudotime can mistake for progress. As in the
    DeLorean paper, the size is the cell's median difference from the mean of its capture, over the genes
    that are above 0 in more than half of the cells. Differences between captures are kept. A second call
    changes nothing.

    Parameters
    ----------
    adata
        Expression on a log scale.
    capture_key
        The ``obs`` column of capture times.
    adjust
        Whether to subtract the sizes. That leaves no zeros, so ``X`` becomes dense, and a sparse
        matrix of more than 2,000 genes is refused.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    Writes ``obs["cell_size"]`` and ``uns["timeflow_pp"]["cell_sizes"]``, and replaces ``X`` if `adjust`.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course(cell_size=1.0)
    >>> tf.pp.cell_sizes(course, "hour")
    >>> bool(course.obs["cell_size"].corr(course.obs["true_size"]) > 0.95)
    True
    """
    if steps_done(adata).get("cell_sizes", {}).get("adjust"):
        return skip(adata, "Cell sizes were removed already.", copy)
    with logged("cell_sizes"):
        return Draft(adata).apply(CellSizes({"capture_key": capture_key, "adjust": adjust})).commit(copy)
