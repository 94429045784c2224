"""Tell from its values that a column holds no measured amounts, whatever its name."""

import numpy as np

from timeflow.core.arrays import Floats, Ints
from timeflow.cytometry import channels
from timeflow.cytometry.value_scale import LARGEST_TRANSFORMED

_RUNS, _RUN_LENGTH = 100, 50
# Fewer events than this fit any pattern by chance.
_FEWEST_EVENTS = 10
# Two markers that are much alike still part ways at one of this many steps up and down.
_FEWEST_STEPS = 50
# Enough for clusters, ages and the wells of a plate.
_MOST_CODES = 100
# Whole numbers that were measured repeat. If this many repeats are due, there are none once in 1,000 files.
_REPEATS_DUE = 7


def runs_of_rows(n_events: int) -> Ints:
    """Choose some runs of successive events from all over a file, so that a fast clock still counts up."""
    if n_events <= _RUNS * _RUN_LENGTH:
        return np.arange(n_events)
    starts = np.linspace(0, n_events - _RUN_LENGTH, _RUNS).astype(np.intp)
    return np.add.outer(starts, np.arange(_RUN_LENGTH)).ravel()


def kinds_by_values(sample: Floats) -> list[tuple[str, str] | None]:
    """Give the kind and the evidence for each column that is no measurement, and None for the others.

    `sample` is events × columns, in the order of acquisition.
    """
    columns = [column[np.isfinite(column)] for column in np.ascontiguousarray(sample.T)]
    levels = [np.unique(column, return_counts=True) for column in columns]
    whole = np.array([(values == np.round(values)).all() for values, _ in levels])
    # An instrument that stores whole numbers gives a dim detector few values. Among fractions, few are codes.
    digitised = 2 * whole.sum() > len(whole)
    intensities = sum(len(values) > 0 and values[-1] > LARGEST_TRANSFORMED for values, _ in levels)
    found: list[tuple[str, str] | None] = []
    for column, (values, counts), is_whole in zip(columns, levels, whole, strict=True):
        if len(column) < _FEWEST_EVENTS:
            found.append(None)
        elif len(values) == 1:
            found.append((channels.LABEL, "it is constant"))
        elif _are_codes(values, counts, is_whole) and (
            _comes_in_blocks(column, len(values)) or not _is_noise(values, counts, is_whole, digitised)
        ):
            found.append((channels.LABEL, f"it holds only {len(values)} codes"))
        elif _counts_up(column):
            found.append((channels.COUNTER, "it counts up"))
        elif is_whole and len(values) == len(column) and len(column) ** 2 > 2 * _REPEATS_DUE * np.ptp(values):
            found.append((channels.COUNTER, "it gives each event a number of its own"))
        elif 2 * intensities > len(columns) and _spans_zero_to_one(column):
            found.append((channels.LABEL, "it runs from 0 to 1, among raw intensities"))
        else:
            found.append(None)
    return found


def first_copies(sample: Floats) -> list[int]:
    """Find for each column the first that rises and falls exactly as it does, as its logarithm would."""
    seen: dict[bytes, int] = {}
    firsts = []
    for position, column in enumerate(sample.T):
        steps = np.sign(np.diff(column))
        varied = min(np.sum(steps > 0), np.sum(steps < 0)) >= _FEWEST_STEPS
        firsts.append(seen.setdefault(steps.tobytes(), position) if varied else position)
    return firsts


def _counts_up(column: Floats) -> bool:
    """Allow the few steps back of a clock that overflows, or of files that were joined."""
    steps = np.diff(column)
    up, down = np.sum(steps > 0), np.sum(steps < 0)
    return bool(up >= _FEWEST_EVENTS - 1 and up >= _FEWEST_EVENTS * down)


def _are_codes(values: Floats, counts: Ints, whole: bool) -> bool:
    """Codes are few, and each is used again. A measurement's rarer values turn up once each."""
    once = np.mean(counts == 1)
    return len(values) <= min(_MOST_CODES, counts.sum() / 3) and once <= (0.5 if whole else 0)


def _comes_in_blocks(column: Floats, n_values: int) -> bool:
    return bool(np.count_nonzero(np.diff(column)) < n_values)


def _is_noise(values: Floats, counts: Ints, whole: bool, digitised: bool) -> bool:
    """Tell a dim detector by its histogram: one peak, whose next steps are taken, and a thin upper tail."""
    peak, steps = int(np.argmax(counts)), np.diff(values)
    if (whole and not digitised) or peak >= len(values) - 2:
        return False
    step = 1 if whole else steps.min()
    thins_out = 4 * counts[-1] < counts[peak] and counts[-1] <= counts[peak + 1]
    return bool(thins_out and np.allclose(steps[peak : peak + 2], step, rtol=0.01))


def _spans_zero_to_one(column: Floats) -> bool:
    """Tell a score or a probability from a dim channel, which hugs zero."""
    return bool(column.min() >= 0 and 0.9 < column.max() <= 1 and np.median(column) > 0.1)
