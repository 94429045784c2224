"""Read batches, and the record of their alignment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.columns import read_stages
from timeflow.access.inputs import dense, expression
from timeflow.access.steps import steps_done
from timeflow.core.arrays import Floats, Ints
from timeflow.core.batches.alignment import Alignment

_CELLS_SHOWN = 20_000


@dataclass(frozen=True)
class AlignedBatches:
    """What ``pp.align`` fitted: an `alignment` of the `markers`, for the `batches` in ``obs[batch_key]``.

    `protected` names the columns whose conditions were kept apart, and `linked` says whether all batches
    could still be matched with each other.
    """

    batch_key: str
    batches: list[str]
    markers: list[str]
    alignment: Alignment
    protected: list[str]
    linked: bool
    goal: str  # The batch that stayed as it was, or "" if all went to their average.

    @property
    def anchored(self) -> bool:
        """Whether the corrections come from anchor samples."""
        return self.alignment.by_population is not None

    def to_uns(self) -> dict[str, Any]:
        """Write the step's parameters."""
        return {
            "batch_key": self.batch_key,
            "batches": self.batches,
            "markers": self.markers,
            "protected": self.protected,
            "linked": self.linked,
            "goal": self.goal,
            **self.alignment.to_arrays(),
        }

    @classmethod
    def from_uns(cls, stored: Mapping[str, Any]) -> Self:
        """Read what :meth:`to_uns` wrote."""
        batches, markers, protected = (
            list(map(str, stored[key])) for key in ("batches", "markers", "protected")
        )
        alignment = Alignment.from_arrays(stored)
        batch_key, linked, goal = str(stored["batch_key"]), bool(stored["linked"]), str(stored["goal"])
        return cls(batch_key, batches, markers, alignment, protected, linked, goal)

    def rows(self, adata: AnnData) -> list[Ints]:
        """Find the cells of each of these batches. Cells of other batches, or of none, are left out."""
        return batch_rows(adata, self.batch_key, self.batches)


@dataclass(frozen=True)
class BeforeAndAfter:
    """Some cells of each batch, cells × markers, as they were measured and as they were aligned."""

    markers: list[str]
    before: dict[str, Floats]
    after: dict[str, Floats]

    def shifts(self) -> pd.DataFrame:
        """Give the root mean square of each batch's move in each marker, as a share of the marker's range.

        It is positive where the batch was brighter than its goal.
        """
        span = np.ptp(np.quantile(np.concatenate(list(self.after.values())), [0.001, 0.999], axis=0), axis=0)
        excess = [self.before[batch] - self.after[batch] for batch in self.before]
        sizes = [np.copysign(np.sqrt((own**2).mean(axis=0)), own.mean(axis=0)) for own in excess]
        return pd.DataFrame(sizes / np.where(span > 0, span, np.inf), list(self.before), self.markers)


def rows_of(labels: pd.Categorical) -> list[Ints]:
    """List the cells of each category."""
    sizes = np.bincount(labels.codes + 1, minlength=len(labels.categories) + 1)
    return [*np.split(np.argsort(labels.codes, kind="stable"), np.cumsum(sizes)[:-1])[1:]]


def batch_rows(adata: AnnData, batch_key: str, batches: list[str]) -> list[Ints]:
    """List the cells of each of these batches. Without the column, there are none."""
    if batch_key not in adata.obs:
        return [np.empty(0, np.intp) for _ in batches]
    return rows_of(read_stages(adata, batch_key).set_categories(batches))


def read_alignment(adata: AnnData) -> AlignedBatches | None:
    """Read what ``pp.align`` did to these cells, if anything."""
    steps = steps_done(adata)
    return AlignedBatches.from_uns(steps["align"]) if "align" in steps else None


def before_and_after(adata: AnnData) -> BeforeAndAfter | None:
    """Read the cells that ``pp.align`` moved, in the units that they had then."""
    aligned = read_alignment(adata)
    if aligned is None or keys.UNALIGNED not in adata.layers:
        return None
    markers = [name for name in aligned.markers if name in adata.var_names]
    measured, columns = expression(adata, keys.UNALIGNED), adata.var_names.get_indexer(markers)
    present = pd.Index(aligned.markers).get_indexer(markers)
    alignment = Alignment.from_arrays(aligned.alignment.to_arrays(), present)
    before, after = {}, {}
    for batch, (name, rows) in enumerate(zip(aligned.batches, aligned.rows(adata), strict=True)):
        if len(rows) and markers:
            before[name] = dense(measured[rows[:: -(-len(rows) // _CELLS_SHOWN)]][:, columns])
            after[name] = alignment.apply(before[name], batch)
    return BeforeAndAfter(markers, before, after) if before else None
