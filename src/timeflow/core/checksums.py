"""Checksums of rows that go by the columns' names, so their order and the matrix's layout do not count."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Hashes = NDArray[np.uint64]
_CHUNK_VALUES = 200_000  # Stays in the processor's cache.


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
