"""Give the files of a study one cut, except those that clearly need another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from timeflow.cytometry.cleaning.cuts import Columns, Cut, Threshold
from timeflow.cytometry.cleaning.modes import FEWEST_EVENTS, evenly
from timeflow.numerics.arrays import Ints

_PROBED = 5_000
# A file keeps the study's cut, wherever its own would lie, if that changes the fate of no more of its events.
_TRIFLING_SHARE, _TRIFLING_COUNT = 0.02, 20
_CLEAR = 2  # times the evidence that a cut needs
# How much of a file's own junk a cut may miss: of a clear population, and of one that others show clearly.
_MISSED, _ALL_BUT_MISSED = 0.5, 0.9


@dataclass(frozen=True)
class Measured:
    """What a cut reads of one file, the `rows` that it may learn from, and the detectors' `noise`."""

    columns: Columns
    rows: Ints
    noise: float

    def sample(self, size: int) -> Columns:
        """Take at most `size` of those rows."""
        rows = self.rows[evenly(len(self.rows), size)]
        return tuple(column[rows] for column in self.columns)


def shared_cuts(kind: type[Cut], files: Sequence[Measured], known: Cut | None = None) -> list[Cut | None]:
    """Give each file the `known` cut, or else one that is learned from all files that are like a typical one.

    A file refuses a cut only if many of its events would fare otherwise under one of their own, and for a
    clear reason: its cells lie elsewhere, or the cut misses much of a plain population of junk. The files
    that refuse, such as those of another day's settings, are a study in their turn.
    """
    probed = np.isfinite(kind.tolerance) and (known is not None or len(files) > 1)
    samples = {i: f.sample(_PROBED) for i, f in enumerate(files) if probed and len(f.rows) >= FEWEST_EVENTS}
    own = {i: kind.learn(sample, files[i].noise) for i, sample in samples.items()}

    def refuses(i: int, cut: Cut) -> bool:
        return i in own and _refuses(own[i], cut, samples[i])

    cuts = [known] * len(files)
    waiting = [i for i in range(len(files)) if known is None or refuses(i, known)]
    while waiting:
        ranked = sorted((i for i in waiting if i in own), key=lambda i: own[i].landmark)
        typical = ranked[len(ranked) // 2] if ranked else -1
        cut = _learned(kind, [files[i] for i in waiting if i not in own or own[i].is_like(own[typical])])
        for i in waiting:
            cuts[i] = cut
        waiting = [i for i in waiting if cut is not None and i != typical and refuses(i, cut)]
    return cuts


def _refuses(own: Cut, cut: Cut, sample: Columns) -> bool:
    junk, flagged = own.flag(sample), cut.flag(sample)
    trifle = max(_TRIFLING_COUNT, _TRIFLING_SHARE * len(junk))
    if not own.is_like(cut):
        return bool(np.sum(junk != flagged) > trifle)
    if not (isinstance(own, Threshold) and isinstance(cut, Threshold)):
        return False
    if own.evidence < (1 if cut.evidence > _CLEAR else _CLEAR):
        return False
    share = _MISSED if own.evidence > _CLEAR else _ALL_BUT_MISSED
    return bool(np.sum(junk & ~flagged) > max(trifle, share * junk.sum()))


def _learned(kind: type[Cut], files: list[Measured]) -> Cut | None:
    """Learn from about as many events of each file, so that no large one decides for all."""
    samples = [file.sample(max(kind.most_events // len(files), FEWEST_EVENTS)) for file in files]
    pool = tuple(map(np.concatenate, zip(*samples, strict=True)))
    noise = float(np.median([file.noise for file in files]))
    return kind.learn(pool, noise) if len(pool[0]) >= FEWEST_EVENTS else None
