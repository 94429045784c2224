"""Scale path lengths to [0, 1] so that a few far cells cannot own the range."""

import numpy as np

from timeflow.core.arrays import Floats

_BULK = 0.95  # This share of the cells is never squeezed.
_GAP = 0.2  # A jump of this share of the length so far parts a far group from the rest.
_HEADROOM = 0.05  # What the far cells get, relative to the rest.


def unit_scale(length: Floats) -> tuple[Floats, float]:
    """Give times that are proportional to `length` up to the far cells, and the length that 1 stands for.

    Far cells keep their order. They are those past a wide gap in the top 5%, or well past the top 0.1%.
    """
    top = np.sort(length[length > 0])
    top = top[int(_BULK * (len(top) - 1)) :]
    gaps = np.flatnonzero(np.diff(top) > _GAP * top[:-1])
    knee = min(top[gaps[0] if len(gaps) else -1], 1.1 * np.quantile(top, 0.98, method="lower"))
    excess = np.maximum(length - knee, 0)
    squeezed = np.minimum(length, knee) + excess / (1 + excess / (_HEADROOM * knee))
    return squeezed / squeezed.max(), float(squeezed.max())
