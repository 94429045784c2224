"""Remove differences in the levels of genes between batches."""

from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.access.batches import batch_rows
from timeflow.access.inputs import expression
from timeflow.core.arrays import Floats, Ints, Seed, inspected_rows
from timeflow.core.batches.offsets import batch_offsets, fitted_rows
from timeflow.core.counts import are_counts
from timeflow.pp._align import read_batches
from timeflow.pp._steps import COMPONENTS, Draft, Step, skip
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
    draft, batches = Draft(adata), read_batches(adata, batch_key)
    done = draft.steps.pop(AlignGenes.name, None)
    # Aligned values are dense. Sparse ones were put back since, as from raw or from the counts.
    if done is not None and not sparse.issparse(expression(adata)):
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


class AlignGenes(Step):
    """Subtract the ``offsets`` of each known batch. Cells of other batches stay as they were measured.

    The offsets are in the units that ``X`` had, which ``after_scale`` tells.
    """

    name, per_marker = "align_genes", ("offsets",)

    @classmethod
    def fit(cls, draft: Draft, batches: pd.Categorical, batch_key: str, rng: np.random.Generator) -> Self:
        """Find the offsets, from some cells of each batch."""
        values, batch = draft.values, batches.codes.astype(np.intp)
        if not np.isfinite(values).all():
            raise ValueError("X has NaN or infinite values. Drop those cells or genes.")
        rows = fitted_rows(batch, rng)
        _require_logs(sample := values[rows])
        return cls(
            {
                "batch_key": batch_key,
                "batches": list(batches.categories),
                "markers": list(draft.names),
                "offsets": batch_offsets(sample, batch[rows], rng).T.copy(),
                "after_scale": _is_scaled(draft, sample),
            }
        )

    @property
    def effect(self) -> dict[str, Any]:
        """Offsets belong to their batches, so new cells may have had their own."""
        return {}

    def adapted(self, draft: Draft) -> Self | None:
        if not self.parameters["markers"] or not any(map(len, self._rows(draft))):
            return None
        _require_logs(sample := draft.values[inspected_rows(draft.adata.n_obs)])
        if _is_scaled(draft, sample) != self.parameters["after_scale"]:
            when = "after" if self.parameters["after_scale"] else "before"
            raise ValueError(
                f"The source's genes were aligned {when} they were scaled, so the offsets do not fit the new "
                f"cells. Run tf.pp.replay on these {when} you scale them."
            )
        return self

    def apply(self, draft: Draft) -> None:
        values = draft.values
        offsets = np.zeros((values.shape[1], len(self.parameters["batches"])), values.dtype)
        offsets[draft.columns(self.parameters["markers"])] = self.parameters["offsets"]
        for rows, offset in zip(self._rows(draft), offsets.T, strict=True):
            values[rows] -= offset
        draft.obsolete |= COMPONENTS

    def _rows(self, draft: Draft) -> list[Ints]:
        return batch_rows(draft.adata, self.parameters["batch_key"], list(self.parameters["batches"]))


def _require_logs(sample: Floats) -> None:
    if are_counts(sample):
        raise ValueError("X holds raw counts. Run sc.pp.normalize_total and sc.pp.log1p first.")


def _is_scaled(draft: Draft, sample: Floats) -> bool:
    """``sc.pp.scale`` leaves no record but two columns of ``var``, and does so for a layer too."""
    return "scale" in draft.steps or bool({"mean", "std"} <= set(draft.adata.var) and sample.min() < 0)
