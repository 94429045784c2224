"""Estimate and remove differences in cell size."""

import numpy as np
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.access.captures import read_captures
from timeflow.access.genes import read_genes
from timeflow.access.inputs import MAX_FEATURES
from timeflow.core.cell_sizes import median_offsets, widely_expressed
from timeflow.pp._steps import commit, own_values, skip, steps_done
from timeflow.progress import logged

_FEWEST_GENES = 3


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
    with logged("cell_sizes") as written:
        captures = read_captures(adata, capture_key).codes
        genes = read_genes(adata, captures, np.arange(adata.n_vars), adata.n_vars, None)
        if adjust and sparse.issparse(genes.matrix) and adata.n_vars > MAX_FEATURES:
            raise ValueError(
                f"Subtracting sizes would make {adata.n_vars:,} sparse genes dense. Keep at most "
                f"{MAX_FEATURES:,} first, such as the highly variable ones, or pass adjust=False."
            )
        common = np.intersect1d(widely_expressed(genes.matrix), genes.chosen)
        if len(common) < _FEWEST_GENES:
            raise ValueError(
                f"Only {len(common)} varying genes are above 0 in over half of the cells, too few to "
                "tell sizes from. For sparse counts, run sc.pp.normalize_total before sc.pp.log1p instead."
            )
        sizes = median_offsets(genes.matrix, common, captures, genes.moments.means)
        values = None
        if adjust:
            values = own_values(adata)
            values -= sizes[:, None]
        parameters = {"capture_key": capture_key, "adjust": adjust, "n_genes": len(common)}
        adata, slots = commit(adata, "cell_sizes", parameters, values, copy, {keys.CELL_SIZE: sizes})
        written += slots
    return adata if copy else None
