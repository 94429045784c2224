"""Transforms of intensities, their default parameters, and the axes on which intensities are viewed."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from flowutils import transforms

from timeflow.numerics.arrays import Floats

# The range of an 18-bit cytometer, which logicle's customary 4.5 decades go with.
_USUAL_TOP = 262_144.0
_USUAL_DECADES = 4.5
_USUAL_WIDTH = 0.5
_FEWEST_NEGATIVES = 10
# The table has this many points on each side of zero, and ends at this multiple of the top of scale.
_TABLE_POINTS = 4096
_TABLE_TOPS = 10
MASS_COFACTOR, FLOW_COFACTOR = 5.0, 150.0
_DECADES = 10.0 ** np.arange(9, -1, -1)
_LEAST_GAP = 0.09  # between labels, as a share of the axis


class Logicle:
    """The logicle transform of Gating-ML 2.0, with one `t`, `w`, `m` and `a` for each channel.

    FlowUtils solves an equation for each value. Against arcsinh(x) the result is all but straight, so it is
    solved at a few thousand points and interpolated, several times faster and to within 1e-6.
    """

    def __init__(self, t: Floats, w: Floats, m: Floats, a: Floats) -> None:
        self._parameters = [dict(zip("twma", row, strict=True)) for row in zip(t, w, m, a, strict=True)]
        self._bend = t * 10.0 ** (w - m)
        self._step = np.arcsinh(_TABLE_TOPS * t / self._bend) / _TABLE_POINTS
        channels = zip(self._bend, self._step, self._parameters, strict=True)
        self._table = np.concatenate([_table(bend, step, **own) for bend, step, own in channels])
        self._slope = np.diff(self._table)
        self._zero = _TABLE_POINTS + (2 * _TABLE_POINTS + 1) * np.arange(len(t))

    def __call__(self, values: Floats) -> Floats:
        """Transform cells × channels. NaN and infinity stay as they are."""
        position = np.arcsinh(values / self._bend) / self._step
        outside = ~(np.abs(position) < _TABLE_POINTS - 1)
        position[outside] = 0
        below = np.floor(position)
        index = below.astype(np.intp) + self._zero
        scaled = self._table[index] + (position - below) * self._slope[index]
        if outside.any():
            scaled[outside] = values[outside]
            for channel, extreme in enumerate((outside & np.isfinite(values)).T):
                scaled[extreme, channel] = self._solve(values[extreme, channel], channel)
        return scaled

    def _solve(self, values: Floats, channel: int) -> Floats:
        return transforms.logicle(values, None, **self._parameters[channel])


@lru_cache(128)  # A cohort's files share their transform, and a table takes longer than a small file.
def _table(bend: float, step: float, **parameters: float) -> Floats:
    linear = bend * np.sinh(step * np.arange(-_TABLE_POINTS, _TABLE_POINTS + 1))
    return transforms.logicle(linear, None, **parameters)


def logicle_top(stated_range: float, reach: float) -> float:
    """Take the instrument's range, or if that is unknown or belied, a usual one that holds the values."""
    return (
        stated_range if stated_range >= max(reach, 1) else max(_USUAL_TOP, 2.0 ** np.ceil(np.log2(reach + 1)))
    )


def logicle_decades(top: float) -> float:
    """Give a cytometer with a wider range more decades, so that dim signals keep their resolution."""
    return _USUAL_DECADES + max(0.0, float(np.log10(top / _USUAL_TOP)))


def logicle_width(values: Floats, top: float, decades: float) -> float:
    """Make the linear region hold the negative values down to their 5th percentile (Parks et al. 2006)."""
    negative = values[values < 0]
    if len(negative) < _FEWEST_NEGATIVES:
        return min(_USUAL_WIDTH, decades / 2)
    width = (decades - np.log10(top / -np.quantile(negative, 0.05))) / 2
    return float(np.clip(width, _USUAL_WIDTH, decades / 2))


def viewing_cofactor(values: Floats, mass_cytometry: bool) -> float:
    """Choose the linear region of an arcsinh axis. In flow cytometry it holds the negative cells' spread."""
    if mass_cytometry:
        return MASS_COFACTOR
    negative = values[values < 0]
    return max(FLOW_COFACTOR, -float(np.quantile(negative, 0.25))) if len(negative) else FLOW_COFACTOR


def decade_ticks(place: Callable[[Floats], Floats], low: float, high: float) -> tuple[Floats, Floats]:
    """Choose the intensities to label, and those to mark, on an axis that runs from `low` to `high`.

    `place` puts an intensity on the axis. Decades that crowd around zero get marks alone. An axis that has
    fewer than two gets labels at 2 and 5 times each as well.
    """
    labelled: dict[float, float] = {}
    for numbers in (np.r_[0, _DECADES, -_DECADES], np.outer([5, 2, -5, -2], _DECADES).ravel()):
        for number, here in zip(numbers, place(numbers), strict=True) if len(labelled) < 2 else ():
            gaps = np.abs(here - np.array(list(labelled.values())))
            if low <= here <= high and (gaps >= _LEAST_GAP * (high - low)).all():
                labelled[number] = here
    marked = np.multiply.outer(np.r_[-9:0, 1:10], _DECADES).ravel()
    places = place(marked)
    shown = (low <= places) & (places <= high) & (np.abs(places - place(np.zeros(1))) > (high - low) / 100)
    return np.sort(list(labelled)), np.sort(marked[shown])
