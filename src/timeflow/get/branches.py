"""The tree of lineages as it is drawn: along pseudotime, or through the cells of a plane."""

from functools import cached_property
from typing import Any

import numpy as np
from anndata import AnnData
from scipy.ndimage import gaussian_filter1d

from timeflow import keys
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.slots import entry
from timeflow.get.ordering import lineages, tree
from timeflow.get.records import doubts_along
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.trajectory.topology import SUPPORTED

_BINS, _SMOOTHING = 200, 2.0
_WIDEST = 0.85  # of the space between two lineages
_BEND = 0.08  # How long a branch takes to leave its parent, as a share of the time.


class Branches:
    """The `segments` of :func:`tree`, and their cells in each bin of a `grid` of times.

    Each cell is on the segment that it has reached on the way to its likeliest fate.
    """

    def __init__(self, adata: AnnData, key: str) -> None:
        slots = keys.Keys(key)
        self.segments, self.terminals = tree(adata, key=key), lineages(adata, key=key).set_index("lineage")
        self.leads_to = np.array([self.terminals.index.isin(names) for names in self.segments["lineages"]])
        self.doubts = doubts_along(adata, slots.pseudotime, self.terminals.index)
        # The rule of the rows on low support, which references and older results do not have.
        self.unsupported = np.asarray(self.segments.get("support", np.ones(len(self.segments))) < SUPPORTED)
        first, last = self.segments["start"].min(), self.segments["end"].max()
        self.span = (0, 1) if first >= 0 and last <= 1 else (first, last)
        self.grid = np.interp(np.arange(_BINS) + 0.5, [0, _BINS], self.span)

        self.time = time = read_pseudotime(adata, slots.pseudotime)
        probability, masks = (
            entry(adata.obsm, k, "obsm") for k in (slots.fate_probabilities, slots.branch_masks)
        )
        weights = probability.to_numpy() * masks.to_numpy()
        self._placed = weights.any(axis=1) & np.isfinite(time)
        time, likeliest = time[self._placed], weights.argmax(axis=1)[self._placed]
        self._bins = np.interp(time, self.span, [0, _BINS]).astype(np.intp).clip(max=_BINS - 1)
        self._segments = np.zeros(len(time), np.intp)
        for index, segment in enumerate(self.segments.itertuples()):  # Parents come before their children.
            self._segments[
                self.leads_to[index][likeliest] & ((time >= segment.start) | (segment.parent < 0))
            ] = index

    def counts(self, codes: Ints, weights: Any = None) -> Floats:
        """Count cells by segment, bin and label, those without one first, smoothed along time."""
        shape = len(self.segments), _BINS, codes.max() + 2
        flat = np.ravel_multi_index((self._segments, self._bins, codes[self._placed] + 1), shape)
        counts = np.bincount(flat, None if weights is None else weights[self._placed], np.prod(shape))
        return gaussian_filter1d(counts.reshape(shape).astype(float), _SMOOTHING, axis=1, truncate=2)

    def means(self, values: Floats) -> tuple[Floats, Floats]:
        """Average by segment and bin, and give the range of the means that holds 99% of the cells."""
        known, unlabelled = np.isfinite(values), np.full(len(values), -1)
        sizes, sums = (self.counts(unlabelled, own)[..., 0] for own in (known, np.where(known, values, 0)))
        if not sizes.any():
            raise ValueError("No cell of the tree has a finite value of color=. Name another column.")
        means = sums / np.where(sizes, sizes, np.nan)
        return means, np.quantile(
            means[sizes > 0], [0.005, 0.995], weights=sizes[sizes > 0], method="inverted_cdf"
        )

    @cached_property
    def widths(self) -> Floats:
        """Each segment's width in each bin. It grows as the root of the cells, so that rare stages show."""
        sizes = self.counts(np.full(len(self.time), -1))[..., 0]
        return _WIDEST * np.sqrt(sizes / sizes.max())

    @cached_property
    def tips(self) -> Ints:
        """Each lineage's last segment."""
        return (self.leads_to & (self.leads_to.sum(axis=1, keepdims=True) == 1)).argmax(axis=0)

    @cached_property
    def rows(self) -> Floats:
        """Each lineage's height: in the order in which the tree reaches them, the weakly attached last."""
        return -np.argsort(np.lexsort((self.tips, self.terminals["weakly_attached"]))).astype(float)

    @cached_property
    def levels(self) -> Floats:
        """Each segment's height, amid those of its lineages."""
        return self.leads_to @ self.rows / self.leads_to.sum(axis=1)

    @cached_property
    def middles(self) -> Floats:
        """Each segment's height in each bin, as it bends away from its parent."""
        middles: list[Floats] = []
        for level, segment in zip(self.levels, self.segments.itertuples(), strict=True):
            leaving = np.clip((self.grid - segment.start) / (_BEND * np.ptp(self.span)), 0, 1)
            before = (
                level if segment.parent < 0 else np.interp(segment.start, self.grid, middles[segment.parent])
            )
            middles.append(before + (level - before) * leaving**2 * (3 - 2 * leaving))
        return np.array(middles)

    @cached_property
    def spans(self) -> Mask:
        """The bins of each segment."""
        start, end = self.segments[["start", "end"]].to_numpy().T[..., None]
        return (self.grid >= start - np.ptp(self.span) / _BINS) & (self.grid <= end)

    def skeleton(self) -> list[Floats]:
        """Give each segment's line of times and heights."""
        ends = self.segments["end"]
        times = (np.r_[self.grid[span], end] for span, end in zip(self.spans, ends, strict=True))
        return [np.c_[t, np.interp(t, self.grid, own)] for t, own in zip(times, self.middles, strict=True)]

    def heights(self) -> Floats:
        """Scatter the cells over the width of their segments."""
        heights, place = np.full(len(self.time), np.nan), (self._segments, self._bins)
        across = np.random.default_rng(0).random(len(self._bins), np.float32) - 0.5
        heights[self._placed] = self.middles[place] + across * self.widths[place]
        return heights

    def lines(self, points: Floats) -> list[Floats]:
        """Give each segment's line through the mean place of its cells, from where its parent's ends."""
        known, unlabelled = np.isfinite(points).all(axis=1), np.full(len(points), -1)
        sums = np.stack(
            [self.counts(unlabelled, np.where(known, own, 0))[..., 0] for own in (1, *points.T)], 2
        )
        smooth = gaussian_filter1d(sums, _BEND * _BINS / 2, axis=1, mode="constant")
        lines: list[Floats] = []
        for own, sizes, parent in zip(smooth, sums[..., 0], self.segments["parent"], strict=True):
            line = own[sizes > 0, 1:] / own[sizes > 0, :1]
            line = np.r_[lines[parent][-1:], line] if parent >= 0 else line
            lines.append(line if len(line) else np.full((1, 2), np.nan))
        return lines
