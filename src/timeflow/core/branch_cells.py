"""Find the cells that lie on the way to a fate."""

import numpy as np

from timeflow.core.arrays import Floats, Mask

_MAX_STEPS, _CELLS_PER_STEP = 50, 20
_FEWEST_CELLS = 5
_SHARE_OF_USUAL = 0.8


def branch_cells(time: Floats, probability: Floats) -> Mask:
    """Keep cells whose `probability` of the fate is at least 80% of what is usual by their `time`.

    What is usual is the mean probability among cells that have this fate, Σp² / Σp, and it never
    falls. So early, undecided cells are on every branch, and a large lineage with a trace of
    probability for a small one is not on the small one's. Cells without a finite time are left out.
    """
    timed = np.isfinite(time)
    n_steps = np.clip(timed.sum() // _CELLS_PER_STEP, 1, _MAX_STEPS)
    edges = np.linspace(time[timed].min(), time[timed].max(), n_steps + 1)
    step = np.searchsorted(edges[1:-1], time)
    probability = probability * timed
    usual = np.bincount(step, probability**2) / np.maximum(np.bincount(step, probability), 1e-300)
    # A stray cell must not set the bar for all later ones.
    usual[np.bincount(step) < _FEWEST_CELLS] = 0
    return (probability > 0) & (probability >= _SHARE_OF_USUAL * np.maximum.accumulate(usual)[step])
