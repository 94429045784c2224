"""Name what a result is computed from, and sum up each cell's values there, whatever their layout."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scipy import sparse

from timeflow.data.slots import stored_matrix

Hashes = NDArray[np.uint64]
_CHUNK_VALUES = 200_000  # Stays in the processor's cache.
Slot = tuple[str, str]
"""An attribute of an AnnData and a key in it, such as ``("obs", "sample")``."""
X: Slot = ("X", "")
ALL_ROWS = slice(None)


def mixed(hashes: Hashes) -> Hashes:
    """Scramble each number with the finaliser of SplitMix64 (Steele et al. 2014)."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return hashes ^ (hashes >> np.uint64(31))


def name_hashes(names: Iterable[object]) -> Hashes:
    """Give each name an odd number that is the same in every process."""
    return mixed(np.array([zlib.crc32(str(name).encode()) + 1 for name in names], np.uint64)) | np.uint64(1)


@np.errstate(over="ignore")
def weighted_sums(matrix: Any, weights: Hashes) -> Hashes:
    """Sum each row's values, as the bits of single precision, times the `weights`. Zeros add nothing."""

    def bits(values: np.ndarray) -> np.ndarray:
        return np.add(values, np.float32(0), dtype=np.float32).view(np.uint32)  # Minus zero becomes zero.

    if sparse.issparse(matrix):
        matrix = matrix.tocsr()
    step = max(1, _CHUNK_VALUES * matrix.shape[0] // max(1, matrix.size))
    sums = np.empty(matrix.shape[0], np.uint64)
    for start in range(0, len(sums), step):
        rows = matrix[start : start + step]
        if sparse.issparse(rows):
            sums[start : start + step] = (
                sparse.csr_array((bits(rows.data), rows.indices, rows.indptr), rows.shape) @ weights
            )
        else:
            sums[start : start + step] = np.einsum("ij,j->i", bits(rows), weights)
    return sums


@dataclass(frozen=True)
class Inputs:
    """The markers `var` of a `layer`, which is ``""`` for ``X``, entries of `obs` and `obsm`, and results."""

    layer: str | None = None
    var: Sequence[str] = ()
    obs: Sequence[str] = ()
    obsm: Sequence[str] = ()
    uns: Sequence[str] = ()

    @property
    def slots(self) -> set[Slot]:
        """Where they lie."""
        matrix = [] if self.layer is None else [("layers", self.layer) if self.layer else X]
        return {*matrix, *((place, key) for place in ("obs", "obsm", "uns") for key in getattr(self, place))}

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
            matrix = stored_matrix(adata, self.layer or None)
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
