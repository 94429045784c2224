"""Reduce samples to sums in bins of time. Their size does not depend on the number of cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from timeflow.keys import ALL_CELLS
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_sums

N_BINS = 100
SUMS = ("cells", "counts", "squared_weights", "totals", "scatter")
_CHUNK_VALUES = 2_000_000


@dataclass(frozen=True)
class Summary:
    """Sums for each sample. The first lineage is all cells that have a time."""

    lineages: list[str]
    markers: list[str]
    span: list[float]
    cells: Floats  # samples, with the cells that have no time
    counts: Floats  # samples × lineages × bins: the cells' weights in the lineage
    squared_weights: Floats  # likewise
    totals: Floats  # samples × lineages × bins × markers; NaN for a marker that a sample lacks
    scatter: Floats  # likewise: squared distances from the bin's mean

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Join the samples of summaries that are laid out alike."""
        return parts[0]._with(lambda name: np.concatenate([getattr(part, name) for part in parts]))

    @property
    def measured(self) -> Mask:
        """Which samples have which markers."""
        return np.isfinite(self.totals[:, 0, 0])

    def of_samples(self, rows: Ints) -> Self:
        """Keep some samples."""
        return self._with(lambda name: getattr(self, name)[rows])

    def pooled(self, groups: Ints) -> Self:
        """Add up the samples that have the same number in `groups`, such as one patient's files."""
        if len(groups) == groups.max() + 1:
            return self.of_samples(np.argsort(groups))
        members = [np.flatnonzero(groups == group) for group in range(int(groups.max()) + 1)]
        return self._with(lambda name: np.stack([getattr(self, name)[rows].sum(axis=0) for rows in members]))

    def narrowed(self, lineages: list[str], markers: list[str]) -> Self:
        """Keep some lineages and markers, in this order. A marker that is not there becomes NaN."""
        if (lineages, markers) == (self.lineages, self.markers):
            return self
        rows = [self.lineages.index(name) for name in lineages]
        column_of = {name: column for column, name in enumerate(self.markers)}
        columns = [column_of.get(name, -1) for name in markers]
        absent = np.full((len(self.cells), len(rows), N_BINS, 1), np.nan)
        totals, scatter = (
            np.concatenate([sums[:, rows], absent], axis=-1)[..., columns]
            for sums in (self.totals, self.scatter)
        )
        counts = self.counts[:, rows], self.squared_weights[:, rows]
        return type(self)(lineages, markers, self.span, self.cells, *counts, totals, scatter)

    def _with(self, sums: Callable[[str], Floats]) -> Self:
        return type(self)(self.lineages, self.markers, self.span, *map(sums, SUMS))


def summarise(
    time: Floats,
    samples: Ints,
    weights: dict[str, Floats],
    values: Floats,
    markers: list[str],
    span: list[float],
    n_samples: int,
) -> Summary:
    """Sum the cells of `samples`, numbered from 0, with each lineage's `weights`. Sample −1 is left out.

    A sample lacks a marker if any of its timed cells has NaN for it.
    """
    width, lineages = len(markers), {ALL_CELLS: np.ones(len(time))} | weights
    sums = np.zeros((len(lineages), n_samples * N_BINS, 1 + 2 * width))
    squared_weights = np.zeros(sums.shape[:2])
    timed = np.flatnonzero(np.isfinite(time) & (samples >= 0))
    for rows in np.array_split(timed, 1 + len(timed) * (1 + width) // _CHUNK_VALUES):
        bins = np.clip((time[rows] - span[0]) / (span[1] - span[0]) * N_BINS, 0, N_BINS - 1).astype(np.intp)
        places = samples[rows].astype(np.intp) * N_BINS + bins
        chunk = values[rows].astype(np.float64)
        terms = np.column_stack([np.ones(len(rows)), chunk, chunk**2])
        for total, squared, weight in zip(sums, squared_weights, lineages.values(), strict=True):
            own = weight[rows].astype(np.float64)
            total += group_sums(terms, places, len(total), own)
            squared += np.bincount(places, own**2, len(total))
    by_sample = sums.reshape(len(lineages), n_samples, N_BINS, 1 + 2 * width).swapaxes(0, 1)
    counts, totals, squares = np.split(by_sample, [1, 1 + width], axis=-1)
    totals = np.where(np.isfinite(totals).all(axis=(1, 2), keepdims=True), totals, np.nan)
    return Summary(
        list(lineages),
        markers,
        span,
        cells=np.bincount(samples[samples >= 0], minlength=n_samples).astype(np.float64),
        counts=counts[..., 0].copy(),
        squared_weights=squared_weights.reshape(len(lineages), n_samples, N_BINS).swapaxes(0, 1).copy(),
        totals=totals,
        scatter=np.maximum(squares - totals**2 / np.maximum(counts, 1e-300), 0),
    )
