"""Find the cells that lie on the way to a fate."""

import numpy as np

from timeflow.core.arrays import Floats, Mask

_STEPS = 50


def branch_cells(time: Floats, probability: Floats) -> Mask:
    """Keep cells whose `probability` of the fate is at least half of what is usual by their `time`.

    What is usual is the mean probability among cells that have this fate, Σp² / Σp, and it never
    falls. So early, undecided cells are on every branch, and a large lineage with a trace of
    probability for a small one is not on the small one's. Cells without a finite time are left out.
    """
    timed = np.isfinite(time)
    edges = np.linspace(time[timed].min(), time[timed].max(), _STEPS + 1)
    step = np.searchsorted(edges[1:-1], time)
    probability = probability * timed
    usual = np.bincount(step, probability**2) / np.maximum(np.bincount(step, probability), 1e-300)
    return (probability > 0) & (probability >= np.maximum.accumulate(usual)[step] / 2)
