"""Remove differences in the levels of genes between batches."""

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.access.inputs import dense, expression
from timeflow.core.arrays import Seed
from timeflow.core.batches.offsets import batch_offsets, fitted_rows
from timeflow.core.counts import are_counts
from timeflow.pp._align import read_batches
from timeflow.pp._steps import skip
from timeflow.progress import logged


def align_genes(
    adata: AnnData, batch_key: str = keys.BATCH, *, rng: Seed = 0, copy: bool = False
) -> AnnData | None:
    """Remove each batch's offset in each gene, by comparing like cells.

    Use it in the place of ``sc.pp.combat``, after ``sc.pp.log1p`` and before ``sc.pp.scale``. ComBat gives
    all batches one mean, which also removes development if some batches hold later cells than others.

    Parameters
    ----------
    adata
        Log-normalised values. Keep the counts in ``layers["counts"]`` for the tests, and keep only the
        variable genes if memory is short.
    batch_key
        The ``obs`` column that says which cells were prepared and sequenced together.
    rng
        A seed or generator.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    Replaces ``X`` with a dense matrix.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(600)
    >>> adata.obs["batch"] = ["Monday", "Friday"] * 300
    >>> adata.X[::2] += 0.5
    >>> tf.pp.align_genes(adata, batch_key="batch")
    >>> bool(abs(adata.X[::2].mean() - adata.X[1::2].mean()) < 0.02)
    True
    """
    batch = read_batches(adata, batch_key).remove_unused_categories().codes.astype(np.intp)
    if not batch.any():
        return skip(adata, f"obs[{batch_key!r}] names only one batch.", copy)
    with logged("align_genes"):
        values = np.array(dense(expression(adata, None)), np.float32)
        if not np.isfinite(values).all():
            raise ValueError("X has NaN or infinite values. Drop those cells or genes.")
        rng = np.random.default_rng(rng)
        rows = fitted_rows(batch, rng)
        if are_counts(values[rows]):
            raise ValueError("X holds raw counts. Run sc.pp.normalize_total and sc.pp.log1p first.")
        for index, offset in enumerate(batch_offsets(values[rows], batch[rows], rng)):
            values[batch == index] -= offset
        adata = adata.copy() if copy else adata
        adata.X = values
    return adata if copy else None
