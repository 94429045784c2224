"""Reduce samples to sums in bins of time. Their size does not depend on the number of cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from timeflow.core.arrays import Floats, Ints

N_BINS = 100
ALL_CELLS = "all cells"
SUMS = ("cells", "counts", "totals", "scatter")
_CHUNK_VALUES = 2_000_000


@dataclass(frozen=True)
class Summary:
    """Sums for each sample. The first lineage is all cells that have a time."""

    lineages: list[str]
    markers: list[str]
    span: list[float]
    cells: Floats  # samples, with the cells that have no time
    counts: Floats  # samples × lineages × bins
    totals: Floats  # samples × lineages × bins × markers; NaN for a marker that a sample lacks
    scatter: Floats  # samples × lineages × markers: squared distances from the bins' means

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Join the samples of summaries that are laid out alike."""
        return parts[0]._with(lambda name: np.concatenate([getattr(part, name) for part in parts]))

    def of_samples(self, rows: Ints) -> Self:
        """Keep some samples."""
        return self._with(lambda name: getattr(self, name)[rows])

    def pooled(self, groups: Ints) -> Self:
        """Add up the samples that have the same number in `groups`, such as one patient's files."""
        members = [np.flatnonzero(groups == group) for group in range(int(groups.max()) + 1)]
        return self._with(lambda name: np.stack([getattr(self, name)[rows].sum(axis=0) for rows in members]))

    def narrowed(self, lineages: list[str], markers: list[str]) -> Self:
        """Keep some lineages and markers, in this order."""
        rows = [self.lineages.index(name) for name in lineages]
        columns = [self.markers.index(name) for name in markers]
        return replace(
            self,
            lineages=lineages,
            markers=markers,
            counts=self.counts[:, rows],
            totals=self.totals[:, rows][..., columns],
            scatter=self.scatter[:, rows][..., columns],
        )

    def _with(self, sums: Callable[[str], Floats]) -> Self:
        return type(self)(self.lineages, self.markers, self.span, *map(sums, SUMS))


def summarise(
    time: Floats,
    samples: Ints,
    weights: dict[str, Floats],
    values: Floats,
    markers: list[str],
    span: list[float],
) -> Summary:
    """Sum the cells of `samples`, numbered from 0, with each lineage's `weights`. Sample −1 is left out."""
    n_samples, width = int(samples.max()) + 1, len(markers)
    lineages = {ALL_CELLS: np.ones(len(time))} | weights
    sums = np.zeros((len(lineages), n_samples * N_BINS, 1 + 2 * width))
    timed = np.flatnonzero(np.isfinite(time) & (samples >= 0))
    for rows in np.array_split(timed, 1 + len(timed) * (1 + width) // _CHUNK_VALUES):
        bins = np.clip((time[rows] - span[0]) / (span[1] - span[0]) * N_BINS, 0, N_BINS - 1).astype(np.intp)
        places = samples[rows].astype(np.intp) * N_BINS + bins, np.arange(len(rows) + 1)
        chunk = values[rows].astype(np.float64)
        terms = np.column_stack([np.ones(len(rows)), chunk, chunk**2])
        for total, weight in zip(sums, lineages.values(), strict=True):
            total += sparse.csc_array((weight[rows], *places), (len(total), len(rows))) @ terms
    by_sample = sums.reshape(len(lineages), n_samples, N_BINS, -1).swapaxes(0, 1)
    counts, totals, squares = np.split(by_sample, [1, 1 + width], axis=-1)
    scatter = np.maximum(squares - totals**2 / np.maximum(counts, 1e-300), 0).sum(axis=2)
    cells = np.bincount(samples[samples >= 0]).astype(np.float64)
    return Summary(list(lineages), markers, span, cells, counts[..., 0].copy(), totals.copy(), scatter)
