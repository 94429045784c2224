"""Name what a result is computed from, and sum up each cell's values there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.access.inputs import Features, Source, expression
from timeflow.core.checksums import Hashes, mixed, name_hashes, weighted_sums

Slot = tuple[str, str]
"""An attribute of an AnnData and a key in it, such as ``("obs", "sample")``."""
X: Slot = ("X", "")
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Inputs:
    """The markers `var` of a `layer`, which is ``""`` for ``X``, and entries of `obs` and `obsm`."""

    layer: str | None = None
    var: Sequence[str] = ()
    obs: Sequence[str] = ()
    obsm: Sequence[str] = ()

    @classmethod
    def of(cls, source: Source, features: Features, obs: Sequence[str | None] = ()) -> Self:
        """Name the coordinates that a tool read, and those of the `obs` columns that it was given."""
        columns = [key for key in obs if key]
        if source.use_rep is not None:
            return cls(obs=columns, obsm=[source.use_rep])
        return cls(source.layer or "", features.names, columns)

    @property
    def slots(self) -> set[Slot]:
        """Where they lie."""
        matrix = [] if self.layer is None else [("layers", self.layer) if self.layer else X]
        return {*matrix, *(("obs", key) for key in self.obs), *(("obsm", key) for key in self.obsm)}

    def checksums(self, adata: AnnData, rows: slice = ALL_ROWS) -> Hashes | None:
        """Give a checksum for each cell, or None if `adata` no longer has all these inputs."""
        slots = self.slots
        if not slots or not all(has_slot(adata, slot) for slot in slots):
            return None
        sums = np.zeros(len(range(adata.n_obs)[rows]), np.uint64)
        if self.layer is not None:
            columns = np.flatnonzero(adata.var_names.isin(self.var))
            if not self.var or len(columns) < len(set(self.var)):
                return None
            matrix = expression(adata, self.layer or None)
            matrix = matrix if rows == ALL_ROWS else matrix[rows]
            chosen = matrix if len(columns) == adata.n_vars else matrix[:, columns]
            sums += weighted_sums(chosen, name_hashes(adata.var_names[columns]))
        for key in self.obs:
            sums += _of_column(adata.obs[key].iloc[rows]) * name_hashes([key])
        for key in self.obsm:
            table = adata.obsm[key]
            names = name_hashes(f"{key} {name}" for name in getattr(table, "columns", range(table.shape[1])))
            values = table.to_numpy(np.float32, na_value=np.nan) if isinstance(table, pd.DataFrame) else table
            sums += weighted_sums(
                (np.asarray(values) if isinstance(values, np.ndarray) else values)[rows], names
            )
        return mixed(sums)


def has_slot(adata: AnnData, slot: Slot) -> bool:
    """Tell whether something is stored there."""
    return adata.X is not None if slot == X else slot[1] in getattr(adata, slot[0])


def _of_column(column: pd.Series) -> Hashes:
    """Labels count as text, so that it does not matter whether they are categories, as saving makes them."""
    if column.dtype.kind == "f":
        return weighted_sums(column.to_numpy(np.float64, na_value=np.nan)[:, None], np.ones(1, np.uint64))
    labels = pd.Categorical(column)
    if labels.categories.dtype.kind == "f":
        return _of_column(column.astype(float))
    return name_hashes([*labels.categories, None])[labels.codes]
