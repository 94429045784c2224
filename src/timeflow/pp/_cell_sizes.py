"""Estimate and remove differences in cell size."""

from typing import Any, Self

import numpy as np
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.access.captures import read_captures
from timeflow.access.genes import choose_genes, require_log_scale
from timeflow.access.inputs import MAX_FEATURES, expression
from timeflow.access.steps import steps_done
from timeflow.core.cell_sizes import median_offsets, widely_expressed
from timeflow.pp._steps import COMPONENTS, Draft, Step, skip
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
    with logged("cell_sizes"):
        return Draft(adata).apply(CellSizes({"capture_key": capture_key, "adjust": adjust})).commit(copy)


class CellSizes(Step):
    """Estimate sizes within the captures in ``capture_key``, and subtract them if ``adjust``.

    Nothing carries over from other cells: sizes are always relative to the capture at hand.
    """

    name = "cell_sizes"

    @property
    def effect(self) -> dict[str, Any]:
        return {"capture_key": self.parameters["capture_key"]} if self.parameters["adjust"] else {}

    def adapted(self, draft: Draft) -> Self | None:
        return self if self.effect else None

    def apply(self, draft: Draft) -> None:
        adata, adjust = draft.adata, self.parameters["adjust"]
        captures, everything = (
            read_captures(adata, self.parameters["capture_key"]).codes,
            np.arange(adata.n_vars),
        )
        if adjust and sparse.issparse(adata.X) and adata.n_vars > MAX_FEATURES:
            raise ValueError(
                f"Subtracting sizes would make {adata.n_vars:,} sparse genes dense. Keep at most "
                f"{MAX_FEATURES:,} first, such as the highly variable ones, or pass adjust=False."
            )
        values = draft.values if draft.is_changed else expression(adata)
        genes = choose_genes(values, adata.var_names, captures, everything, adata.n_vars)
        if not draft.is_changed:
            require_log_scale(adata, genes, None)
        common = np.intersect1d(widely_expressed(genes.matrix), genes.chosen)
        if len(common) < _FEWEST_GENES:
            raise ValueError(
                f"Only {len(common)} varying genes are above 0 in over half of the cells, too few to "
                "tell sizes from. For sparse counts, run sc.pp.normalize_total before sc.pp.log1p instead."
            )
        sizes = draft.obs[keys.CELL_SIZE] = median_offsets(
            genes.matrix, common, captures, genes.moments.means
        )
        if adjust:
            draft.values -= sizes[:, None]
            draft.obsolete |= COMPONENTS
