"""Type names shared by all layers, and the sample of rows by which values are judged."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]
Seed: TypeAlias = int | np.random.Generator

TINY = 1e-30  # Keeps a divisor from being 0, in single precision too.
EPSILON = float(np.finfo(np.float32).eps)  # The least share that single precision resolves.
_CELLS_INSPECTED = 5_000  # Enough for a 99.9% quantile.


def inspected_rows(n_cells: int) -> slice:
    """Choose a few thousand cells from all over a file."""
    return slice(None, None, max(1, n_cells // _CELLS_INSPECTED))
