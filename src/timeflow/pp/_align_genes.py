"""Remove differences in the levels of genes between batches."""

import numpy as np
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.batches.genes import AlignGenes
from timeflow.data.design import Design
from timeflow.data.slots import stored_matrix
from timeflow.data.steps import Draft, require_one_alignment, skip
from timeflow.numerics.arrays import Seed
from timeflow.progress import logged


def align_genes(
    adata: AnnData, batch_key: str = keys.BATCH, *, rng: Seed = 0, copy: bool = False
) -> AnnData | None:
    """Remove each batch's offset in each gene, by comparing like cells.

    Use it in the place of ``sc.pp.combat``, after ``sc.pp.log1p`` and before ``sc.pp.scale``. ComBat gives
    all batches one mean, which also removes development if some batches hold later cells than others.
    A second call changes nothing.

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
    Replaces ``X`` with a dense matrix, and removes the principal components of the old values. Writes the
    ``offsets`` that were subtracted, ``markers`` × ``batches``, to ``uns["timeflow_pp"]["align_genes"]``.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(600)
    >>> adata.obs["batch"] = ["Monday", "Friday"] * 300
    >>> adata.X[::2] += 0.5
    >>> tf.pp.align_genes(adata, batch_key="batch")
    >>> bool(abs(adata.X[::2].mean() - adata.X[1::2].mean()) < 0.02)
    True
    """
    draft, batches = Draft(adata), Design(adata).batches(batch_key)
    require_one_alignment(adata, "align")
    done = draft.steps.pop(AlignGenes.name, None)
    # Aligned values are dense. Sparse ones were put back since, as from raw or from the counts.
    if done is not None and not sparse.issparse(stored_matrix(adata)):
        if done["batch_key"] != batch_key:
            raise ValueError(
                f"The genes are aligned already, by obs[{done['batch_key']!r}]. Read the cells again, and "
                "align them once, by a column that combines both labels."
            )
        return skip(adata, "The genes are aligned already.", copy)
    if len(batches.categories) == 1:
        return skip(adata, f"obs[{batch_key!r}] names only one batch.", copy)
    with logged("align_genes"):
        return draft.apply(AlignGenes.fit(draft, batches, batch_key, np.random.default_rng(rng))).commit(copy)
