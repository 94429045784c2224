"""Identify cells by their values, so that results do not depend on row order or on repeats."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.threads import kernel


@kernel
def _hash_bits(bits: NDArray[np.uint32]) -> NDArray[np.uint64]:
    hashes = np.empty(len(bits), np.uint64)
    for row in range(len(bits)):
        state = np.uint64(0)
        for word in bits[row]:
            # Minus zero equals zero.
            state += np.uint64(0 if word == 0x80000000 else word) + np.uint64(0x9E3779B97F4A7C15)
            state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            state ^= state >> np.uint64(27)
        hashes[row] = state * np.uint64(0x94D049BB133111EB)
    return hashes


def row_hashes(values: Floats) -> NDArray[np.uint64]:
    """Hash each row to 64 bits. Sorting by them shuffles the rows in a way that depends on values alone."""
    return _hash_bits(np.ascontiguousarray(values, np.float32).view(np.uint32))


def shuffled_rows(values: Floats, most: int | None = None) -> Ints:
    """Choose all rows, or at `most` so many, in a random order that depends on their values alone."""
    hashes = row_hashes(values)
    rows = np.argpartition(hashes, most)[:most] if most and len(values) > most else np.arange(len(values))
    return rows[np.argsort(hashes[rows], kind="stable")]


def fingerprint(values: Floats) -> str:
    """Summarise a set of rows, whatever their order."""
    return f"{row_hashes(values).sum():016x}"


@dataclass(frozen=True)
class Distinct:
    """Equal cells merged into points: `cells` has a cell of each point, and `points` each cell's point."""

    cells: Ints
    points: Ints

    def reordered(self, order: Ints) -> "Distinct":
        """Renumber the points, so that point ``order[i]`` becomes point i."""
        return Distinct(self.cells[order], inverse_permutation(order)[self.points])


def distinct_rows(values: Floats) -> Distinct:
    """Merge equal rows, and number them in the order of their hashes."""
    _, cells, points = np.unique(row_hashes(values), return_index=True, return_inverse=True)
    return Distinct(cells.astype(np.int32), points.astype(np.int32))


def inverse_permutation(order: Ints) -> Ints:
    """Find where each item went."""
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse
