"""The step that removes each batch's offset in each gene."""

from typing import Self

import numpy as np
import pandas as pd
from typing_extensions import override

from timeflow.batches.offsets import batch_offsets, fitted_rows
from timeflow.batches.step import batch_rows
from timeflow.data.steps import COMPONENTS, Draft, Step
from timeflow.numerics.arrays import Floats, Ints, inspected_rows
from timeflow.numerics.counts import are_counts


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

    @override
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

    @override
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
