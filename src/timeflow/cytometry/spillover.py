"""Spillover matrices: row i holds the share of dye i's signal that each detector sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from timeflow.core.arrays import Floats

_WORST_CONDITION = 1e8


@dataclass(frozen=True)
class Spillover:
    """A square matrix with ones on its diagonal, and the detector of each row and column."""

    detectors: tuple[str, ...]
    matrix: Floats

    @classmethod
    def of(cls, detectors: Sequence[str], matrix: Floats) -> Self:
        """Check a matrix of fractions or percentages."""
        matrix = np.asarray(matrix, dtype=np.float64)
        if matrix.shape != (len(detectors),) * 2 or not detectors:
            raise ValueError(f"its shape is {matrix.shape}, but it names {len(detectors)} channels")
        if not np.isfinite(matrix).all():
            raise ValueError("it has missing values")
        if np.allclose(np.diag(matrix), 100):
            matrix = matrix / 100
        if not np.allclose(np.diag(matrix), 1, atol=1e-3):
            raise ValueError("its diagonal is neither all 1 nor all 100, so it may be an inverted matrix")
        if np.linalg.cond(matrix) > _WORST_CONDITION:
            raise ValueError("it cannot be inverted, as happens when two dyes have the same row")
        return cls(tuple(detectors), matrix)

    @classmethod
    def from_keyword(cls, text: str) -> Self | None:
        """Read ``$SPILLOVER``: a count, the detectors, then the rows. None if there is no spillover."""
        count, *fields = (field.strip() for field in text.strip(", ").split(","))
        size = int(count or 0)
        # Some cytometers name the detectors and leave out the numbers when no matrix was set.
        if len(fields) == size:
            return None
        if len(fields) != size * (size + 1):
            raise ValueError(f"it has {len(fields)} entries, where {size} channels need {size * (size + 1)}")
        spillover = cls.of(fields[:size], np.array(fields[size:], dtype=np.float64).reshape(size, size))
        return None if np.array_equal(spillover.matrix, np.eye(size)) else spillover

    def remove_from(self, measured: Floats) -> Floats:
        """Solve ``measured = true @ matrix`` for cells × detectors."""
        return measured @ np.linalg.inv(self.matrix)
