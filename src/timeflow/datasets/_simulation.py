"""Simulate cells that move along a branching tree, and a cytometer or a sequencer that measures them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit

from timeflow.numerics.arrays import Floats, Ints

_GRID = np.linspace(0, 1, 2_001)
_BIOLOGY = 20_250_216  # Seeds the tree's shape, which all samples share.
_DECADES = 3  # The dynamic range that [0, 1] stands for.
_CHUNK, _CHUNK_VALUES = 200_000, 2_000_000


@dataclass(frozen=True)
class Branch:
    """A lineage that follows lineage `parent` until time `start`, and has a relative size `share`."""

    parent: int | None
    start: float
    share: float


def parting_time(branches: list[Branch], one: int, other: int) -> float:
    """Tell when two lineages part. Parents come before their children in `branches`."""
    time = np.inf
    while one != other:
        child = branches[max(one, other)]
        time, one, other = child.start, min(one, other), child.parent or 0
    return time


def marker_profiles(branches: list[Branch], n_markers: int, patient: int) -> Floats:
    """Draw the noise-free markers, lineages × grid times × markers.

    Marker 0 fades from the stem cells, and marker 1 rises as they commit. Next come one early and then
    one late marker for each lineage. The rest switch at random times in random lineages.
    """
    profiles: list[Floats] = []
    for index, branch in enumerate(branches):
        biology = np.random.default_rng([_BIOLOGY, index])
        since = np.clip((_GRID - branch.start) / (1 - branch.start), 0, 1)
        # Drawn marker by marker, so that a wider panel keeps the markers of a narrower one.
        level, change, middle, width, active = biology.random((n_markers, 5)).T
        if branch.parent is None:
            profile = np.tile(0.15 + 0.6 * level, (len(_GRID), 1))
            profile[:, 0] = 0.85 - 0.7 * _switch(_GRID, 0.2, 0.08)
            profile[:, 1] = 0.15 + 0.6 * _switch(_GRID, 0.08, 0.05) - 0.4 * _switch(_GRID, 0.8, 0.1)
            profile[:, 2 : 2 + 2 * len(branches)] = 0.12
        else:
            parent = profiles[branch.parent]
            profile = parent[np.minimum(np.arange(len(_GRID)), np.searchsorted(_GRID, branch.start))]
            profile[:, 0] = parent[:, 0]
        for marker in range(2, n_markers):
            now = profile[-1, marker]
            if marker == 2 + index:
                step, when = 0.85 - now, (0.6 if branch.parent is None else 0.15, 0.1)
            elif marker == 2 + len(branches) + index:
                step, when = 0.85 - now, (0.85, 0.1)
            elif marker >= 2 + 2 * len(branches) and active[marker] < 0.6:
                step = (0.25 + 0.25 * change[marker]) * (1 if now < 0.5 else -1)
                when = (middle[marker], 0.05 + 0.1 * width[marker])
            else:
                continue
            profile[:, marker] += step * _switch(since, *when)
        profiles.append(profile)
    staining = np.random.default_rng([_BIOLOGY, 100, patient]).normal(0, 0.01, n_markers) if patient else 0
    return (np.stack(profiles) + staining).astype(np.float32)


def _switch(time: Floats, middle: float, width: float) -> Floats:
    """Rise along a sigmoid from 0 at time 0 to 1 at time 1."""
    first, last = expit((np.array([0, 1]) - middle) / width)
    return (expit((time - middle) / width) - first) / (last - first)


def place_cells(
    branches: list[Branch], n_cells: int, patient: int, rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Draw each cell's lineage and time. Cells multiply as they mature, and linger at two stages."""
    shares = np.array([branch.share for branch in branches])
    fate = rng.choice(len(branches), n_cells, p=shares / shares.sum())
    time = rng.random(n_cells)
    for index in range(len(branches)):
        pauses = np.random.default_rng([_BIOLOGY, 200, index]).uniform([0.3, 0.75], [0.6, 1.0])
        crowding = 0.25 + _GRID + 2 * np.exp(-0.5 * ((_GRID[:, None] - pauses) / 0.06) ** 2).sum(axis=1)
        if patient:
            waves = np.random.default_rng([_BIOLOGY, 300, index, patient]).normal(0, 0.1, 4)
            crowding *= np.exp(np.cos(np.pi * np.outer(_GRID, np.arange(1, 5))) @ waves)
        reached = np.cumsum(crowding) - crowding[0]
        time[fate == index] = np.interp(time[fate == index], reached / reached[-1], _GRID)
    return fate, time


def measure(
    profiles: Floats,
    fate: Ints,
    time: Floats,
    noise: float,
    doublets: float,
    debris: float,
    rng: np.random.Generator,
) -> tuple[Floats, Ints]:
    """Measure the cells. Also tell for each event whether it is a cell (0), a doublet (1) or debris (2)."""
    n_cells, n_markers = len(time), profiles.shape[2]
    values = profiles[fate, np.rint(time * (len(_GRID) - 1)).astype(np.intp)]
    for start in range(0, n_cells, _CHUNK):
        chunk = values[start : start + _CHUNK]
        brightness = rng.standard_normal((len(chunk), 1), dtype=np.float32)
        counting = rng.standard_normal(chunk.shape, dtype=np.float32)
        chunk += noise * ((1.3 - 0.7 * chunk) * counting + 0.5 * chunk * brightness)

    event = np.zeros(n_cells, dtype=np.intp)
    n_doublets, n_debris = int(doublets * n_cells), int(debris * n_cells)
    spoiled = rng.choice(n_cells, n_doublets + n_debris, replace=False)
    pairs, scattered = spoiled[:n_doublets], spoiled[n_doublets:]
    event[pairs], event[scattered] = 1, 2
    # The light of two cells adds up before the logarithm is taken.
    gain = _DECADES * np.log(10)
    values[pairs] = np.logaddexp(gain * values[pairs], gain * values[rng.choice(n_cells, n_doublets)]) / gain
    values[scattered] = rng.random((n_debris, n_markers))
    return values, event


def sequence(
    levels: Callable[[Ints], Floats], depths: Floats, dispersions: Floats, rng: np.random.Generator
) -> sparse.csr_matrix:
    """Share out each cell's depth by the genes' `levels` in some rows, and draw negative binomial counts."""
    chunks = []
    for rows in np.array_split(np.arange(len(depths)), -(-len(depths) * len(dispersions) // _CHUNK_VALUES)):
        mean = levels(rows)
        mean *= (depths[rows] / mean.sum(axis=1))[:, None]
        counts = rng.poisson(rng.gamma(1 / dispersions, mean * dispersions))
        chunks.append(sparse.csr_matrix(counts, dtype=np.float32))
    return sparse.vstack(chunks, format="csr")


def numbered(prefix: str, count: int, first: int = 0) -> list[str]:
    """Name cells, genes or labels."""
    return [f"{prefix}_{number}" for number in range(first, first + count)]
