"""The cuts that part debris, dead cells and aggregates from cells. Each is learned once, for many files."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from typing_extensions import override

from timeflow.cytometry.cleaning.modes import Mode, evenly, find_modes, last_dip, robust_sd
from timeflow.numerics.arrays import Floats, Mask

Columns = tuple[Floats, ...]
"""What a cut reads of some events: linear values, with the markers' matrix last."""

# Debris
_SIZE_BANDWIDTH = 0.12
# Lymphocytes scatter a little over a third of the light that granulocytes do.
_SMALLER, _FAR_SMALLER = 3, 8
# The sizes of one type of cell vary less than this, on a log scale. Fragments come in all sizes.
_WIDEST_POPULATION = 0.3
_PLAIN_DIP = 0.25  # as a share of the density
# Shares of the cells' total signal.
_DIM, _UNSTAINED = 0.5, 0.1
_FEWEST_CELLS, _MOST_BY_SIZE = 0.1, 0.3  # as shares of the events

# Dead cells
# How much brighter than nine tenths of the live cells a mode of dead cells is, and a lone dead cell.
_BRIGHTER, _FAR_BRIGHTER = 4, 12
_SMALL_PEAK = 0.15  # as a share of the events
# Half of the cells in a valley are alive, so the cut lies this share of the way on to the dead cells' peak.
_PAST_VALLEY = 0.3
# Dying cells shrink, so a bright mode of larger cells is only more autofluorescent.
_LARGER, _SHRUNKEN = 1.25, 0.9
_BULKY = 1.5
_RARE = 0.0005
# Spillover is a fixed share of another dye. In its brightest events, that share varies less than this.
_BRIGHTEST_EVENTS, _FIXED_SHARE = 20, 0.15


class Cut(ABC):
    """A dataclass of numbers and arrays, so that a reference can keep it."""

    tolerance: ClassVar[float] = np.inf
    """The factor by which the cells of files with the same settings may lie apart."""
    most_events: ClassVar[int] = 50_000
    """How many events are enough to learn from."""

    @classmethod
    @abstractmethod
    def learn(cls, columns: Columns, noise: float) -> Self:
        """Learn from some events. Below `noise`, a detector tells nothing apart."""

    @abstractmethod
    def flag(self, columns: Columns) -> Mask:
        """Flag the junk."""

    @property
    def landmark(self) -> float:
        """Where the cells lie."""
        return 1

    def is_like(self, other: Self) -> bool:
        """Tell whether the cells lie where those of another cut do."""
        return not abs(np.log(self.landmark / other.landmark)) > np.log(self.tolerance)


@dataclass(frozen=True)
class Threshold(Cut):
    """A `level` in one channel. The `evidence` of a population beyond it is 1 if it just suffices."""

    level: float
    cells: float
    evidence: float

    @property
    @override
    def landmark(self) -> float:
        return self.cells


@dataclass(frozen=True)
class Debris(Threshold):
    """The far tail of the sizes, and the fragments that lie beyond a dip below the smallest cells.

    A fragment holds less of each marker than a cell. So a small event that is above the cells' `brightest` in
    some marker is another type of cell.
    """

    tolerance = 1.25
    brightest: Floats

    @classmethod
    @override
    def learn(cls, columns: Columns, noise: float) -> Self:
        # The events that pile up at the top of the scale are no mode.
        on_scale = (columns[0] < columns[0].max()) | (np.ptp(columns[0]) == 0)
        size, signals = (column[on_scale] for column in columns)
        unit, unbounded = np.quantile(size, 1 - _FEWEST_CELLS / 2), np.full(signals.shape[1], np.inf)
        if unit <= 0:
            return cls(-np.inf, np.nan, 0, unbounded)
        logs, totals = np.log(size.clip(unit / 1_000, unit * 1_000)), total(signals)
        chief, mode = _cell_modes(logs, totals)
        cells = float(np.exp(mode.peak))
        # Objects near the detector's noise, such as bacteria, have no size to speak of.
        if robust_sd(logs[mode.holds(logs)]) > 2 * _WIDEST_POPULATION:
            return cls(-np.inf, cells, 0, unbounded)
        # Fragments thin out towards the cells on a linear axis. A logarithmic one piles them up there.
        stop = max(mode.peak - np.log(2), min(mode.start, chief.peak - np.log(2)))
        start, below = mode.peak - np.log(_FAR_SMALLER), stop + np.log(2 / _SMALLER)
        dip, depth = last_dip(logs, start=start, below=below, stop=stop, bandwidth=_SIZE_BANDWIDTH)
        level = float(np.exp(max(dip, start)))
        small, whole = size < level, np.flatnonzero(size > cells / 2)
        # So many events are not called fragments on their size alone.
        if small.mean() > _MOST_BY_SIZE and np.median(totals[small]) >= _DIM * np.median(totals[whole]):
            return cls(-np.inf, cells, 0, unbounded)
        brightest = np.quantile(signals[whole[evenly(len(whole), len(size) // 8 + 1)]], 0.99, axis=0)
        return cls(level, cells, depth / _PLAIN_DIP, np.fmax(brightest, 3 * noise))

    @override
    def flag(self, columns: Columns) -> Mask:
        size, signals = columns
        flagged = size < self.level
        doubtful = np.flatnonzero(flagged & (size >= self.cells / _FAR_SMALLER))
        flagged[doubtful] = ~(signals[doubtful] > self.brightest).any(axis=1)
        return flagged


def _cell_modes(logs: Floats, totals: Floats) -> tuple[Mode, Mode]:
    """Find the largest common cells, and go down through the modes that are cells too, to the smallest."""
    modes = find_modes(logs, bandwidth=_SIZE_BANDWIDTH)
    common = [mode for mode in modes if mode.share >= min(_FEWEST_CELLS, max(m.share for m in modes))]
    near = [mode for mode in common if np.exp(common[-1].peak - mode.peak) < _SMALLER]
    cells = chief = max(near, key=lambda mode: mode.share)
    for mode in reversed(modes[: modes.index(chief)]):
        gap = np.exp(chief.peak - mode.peak)
        if gap > _FAR_SMALLER or robust_sd(logs[mode.holds(logs)]) > _WIDEST_POPULATION:
            continue
        # A shoulder of the fragments is a peak on a logarithmic axis only.
        valley, top = (np.sum(np.abs(logs - at) < _SIZE_BANDWIDTH) for at in (mode.start, mode.peak))
        if valley + 2 * np.sqrt(valley) > top * np.exp(mode.start - mode.peak):
            continue
        own, theirs = (np.median(totals[one.holds(logs)]) for one in (mode, chief))
        if gap < _SMALLER or own > _DIM * theirs or (mode.share > chief.share and own >= _UNSTAINED * theirs):
            cells = mode
    return chief, cells


def total(signals: Floats) -> Floats:
    """Add up each event's positive signals."""
    return np.fmax(signals, 0) @ np.ones(signals.shape[1], signals.dtype)


@dataclass(frozen=True)
class Dead(Threshold):
    """The modes of a viability dye that lie far above the live cells, and the far tail.

    It reads the dye, forward and side scatter, which may be NaN, and the markers that may still spill into
    the dye, as they do by these `shares`. Live cells bind dye and fluoresce in proportion to their bulk, so
    those beyond `bulky` are allowed that much more.
    """

    tolerance = 2
    bandwidth: ClassVar[float] = 0.2
    contrast: ClassVar[float] = _BRIGHTER
    """How much brighter a small peak must be. A large one may be a type of cell that binds more dye."""
    bulky: float
    shares: Floats

    @classmethod
    @override
    def learn(cls, columns: Columns, noise: float) -> Self:
        # Fragments take up no dye, and would pass for the live cells.
        whole = ~(columns[1] < min(np.quantile(columns[1], 0.95) / 4, columns[1].max()))
        dye, size, side, signals = columns = tuple(column[whole] for column in columns)
        typical = float(np.median(np.nan_to_num(size * side)))
        bulky, shares = _BULKY * typical if typical > 0 else np.inf, _fixed_shares(dye, signals, noise)
        dye = np.nan_to_num(_own_dye(columns, bulky, shares))
        scaled = np.arcsinh(dye.clip(0) / noise)
        modes = find_modes(scaled, bandwidth=cls.bandwidth)
        level, evidence = cls._level(dye, scaled, modes, np.nan_to_num(size), noise)
        # Compensation spreads the cells that are bright in another dye as far above zero as below it.
        rare, low = -np.quantile(dye[dye <= level], [_RARE, 0.02])
        dimmest = next((mode for mode in modes if mode.share >= _FEWEST_CELLS), modes[0])
        cells = max(noise, low, np.median(dye[dimmest.holds(scaled)]))
        return cls(float(max(level, rare)), float(cells), evidence, bulky, shares)

    @classmethod
    def _level(
        cls, dye: Floats, scaled: Floats, modes: list[Mode], size: Floats, noise: float
    ) -> tuple[float, float]:
        for mode in modes[1:]:
            live = scaled < mode.start
            if live.mean() < _FEWEST_CELLS:
                continue
            # That most of a sample is dead takes more evidence, since some dyes mark the live cells.
            few, usual = live.mean() > 0.5, np.median(size[live])
            if usual > 0 and np.median(size[mode.holds(scaled)]) >= (_LARGER if few else _SHRUNKEN) * usual:
                continue
            contrast = _BRIGHTER if few or usual > 0 else _FAR_BRIGHTER
            dimmer = max(noise, float(np.quantile(dye[live], 0.9)))
            needed = dimmer * (cls.contrast if live.mean() > 1 - _SMALL_PEAK else contrast)
            if (peak := noise * np.sinh(mode.peak)) > needed:
                return noise * np.sinh(mode.start + _PAST_VALLEY * (mode.peak - mode.start)), peak / needed
        return _FAR_BRIGHTER * max(noise, float(np.quantile(dye, 0.9))), 0

    @override
    def flag(self, columns: Columns) -> Mask:
        return _own_dye(columns, self.bulky, self.shares) > self.level


class DeadByMetal(Dead):
    """A mass cytometer sees no autofluorescence, so a small peak need only clear the live cells."""

    bandwidth, contrast = 0.12, 2


def _own_dye(columns: Columns, bulky: float, shares: Floats) -> Floats:
    dye, size, side, signals = columns
    if shares.any():
        dye = dye - signals[:, shares > 0] @ shares[shares > 0]
    return dye / np.fmax(size * side / bulky, 1)


def _fixed_shares(dye: Floats, signals: Floats, noise: float) -> Floats:
    """Find the spillover that a matrix has missed. It is 0 for most signals."""
    if not signals.any():
        return np.zeros(signals.shape[1], np.float32)
    rows = evenly(len(dye), 10_000)
    brightest = np.argpartition(-signals[rows], _BRIGHTEST_EVENTS, axis=0)[:_BRIGHTEST_EVENTS]
    seen, source = dye[rows][brightest], np.take_along_axis(signals[rows], brightest, axis=0)
    ratios = np.fmax(seen, noise) / np.fmax(source, noise)
    shares = np.median(ratios, axis=0)
    fixed = (robust_sd(np.log(ratios)) < _FIXED_SHARE) & (np.median(seen, axis=0) > 2 * noise) & (shares < 1)
    return np.where(fixed, shares, 0)


@dataclass(frozen=True)
class Aggregates(Cut):
    """Events that unmixing could not explain: beyond `reach` in two markers, and as negative in a third.

    A cell's negative values are errors of its positive ones, so they are far smaller than bright cells are.
    """

    reach: float

    @classmethod
    @override
    def learn(cls, columns: Columns, noise: float) -> Self:
        # In a file of mostly unstained events, the stained ones are still cells.
        return cls(3 * max(float(np.quantile(np.fmax.reduce(columns[0], axis=1), 0.95)), 20 * noise))

    @override
    def flag(self, columns: Columns) -> Mask:
        (signals,) = columns
        flagged, rows = (
            np.zeros(len(signals), bool),
            np.flatnonzero(signals < -self.reach) // signals.shape[1],
        )
        flagged[rows] = np.sum(signals[rows] > self.reach, axis=1) >= 2
        return flagged
