"""The axes on which intensities are viewed: linear around zero, and logarithmic beyond."""

from collections.abc import Callable

import numpy as np

from timeflow.core.arrays import Floats

MASS_COFACTOR, FLOW_COFACTOR = 5.0, 150.0

_DECADES = 10.0 ** np.arange(9, -1, -1)
_LEAST_GAP = 0.09  # between labels, as a share of the axis


def viewing_cofactor(values: Floats, mass_cytometry: bool) -> float:
    """Choose the linear region of an arcsinh axis. In flow cytometry it holds the negative cells' spread."""
    if mass_cytometry:
        return MASS_COFACTOR
    negative = values[values < 0]
    return max(FLOW_COFACTOR, -float(np.quantile(negative, 0.25))) if len(negative) else FLOW_COFACTOR


def decade_ticks(place: Callable[[Floats], Floats], low: float, high: float) -> tuple[Floats, Floats]:
    """Choose the intensities to label, and those to mark, on an axis that runs from `low` to `high`.

    `place` puts an intensity on the axis. Decades that crowd around zero get marks alone.
    """
    labelled: list[float] = []
    for number in [0, *_DECADES, *-_DECADES]:
        here, *others = place(np.array([number, *labelled]))
        if low <= here <= high and all(abs(here - other) >= _LEAST_GAP * (high - low) for other in others):
            labelled.append(number)
    marked = np.multiply.outer(np.r_[-9:0, 1:10], _DECADES).ravel()
    places = place(marked)
    shown = (low <= places) & (places <= high) & (np.abs(places - place(np.zeros(1))) > (high - low) / 100)
    return np.sort(labelled), np.sort(marked[shown])
