"""Turn the summaries of samples into one smooth curve for each sample, lineage and measure."""

from dataclasses import dataclass

import numpy as np

from timeflow.core.arrays import Floats, Mask
from timeflow.core.cohort.summary import N_BINS, Summary

GRID = np.arange(1, 100, 2) / 100
_WIDTH = 0.025
_WINDOWS = np.exp(-0.5 * ((GRID[:, None] - (np.arange(N_BINS) + 0.5) / N_BINS) / _WIDTH) ** 2)
_SIZES = _WINDOWS.sum(axis=1)
_NOISE = (_WINDOWS**2).sum(axis=1) / _SIZES  # The variance of a smoothed count, relative to its mean.
_FEW_CELLS = 5
_COVERED_SAMPLES = 0.75
# Samples that made a reference fit it better than others do, so differences among small shares of
# unplaced cells mean little. This much is added to each before the logarithm.
_UNPLACED_FLOOR = 0.02


@dataclass(frozen=True)
class Profiles:
    """`values` and the variance that sampling cells gives them: samples × curves × times."""

    values: Floats
    noise: Floats
    supported: Mask  # curves × times: whether there are enough cells to test


def abundance(summary: Summary, is_case: Mask) -> Profiles:
    """Give the log₂ density of each lineage's cells along time. It is 0 for cells that are spread evenly."""
    counts, sizes = summary.counts @ _WINDOWS.T, summary.counts.sum(axis=2, keepdims=True)
    # A sample with hardly any cells in a lineage says nothing about their spread, so it gets the usual one.
    usual = counts.sum(axis=0) / np.maximum(sizes.sum(axis=0), 1e-300)
    counted = np.maximum(sizes, _FEW_CELLS)
    shares = (counts + (counted - sizes) * usual) / counted
    # The same floor for all, or else samples of different sizes would differ where there are no cells.
    shares += _FEW_CELLS / 2 / np.median(counted, axis=0)
    crowded = np.maximum(counts[is_case].mean(axis=0), counts[~is_case].mean(axis=0)) >= _FEW_CELLS
    return Profiles(
        np.log2(shares * N_BINS / _SIZES),
        _NOISE / (shares * counted) / np.log(2) ** 2,
        crowded & _covered(sizes >= 4 * _FEW_CELLS, is_case),
    )


def shares(summary: Summary) -> Profiles:
    """Give the log₂ share of the cells without a time, and then of each lineage, as curves of one time."""
    sizes = summary.counts.sum(axis=2)
    counts = np.column_stack([summary.cells - sizes[:, 0], sizes[:, 1:]])
    wholes = np.maximum(np.column_stack([summary.cells, sizes[:, [0] * (sizes.shape[1] - 1)]]), 1)
    floor = _FEW_CELLS / 2 / np.median(wholes, axis=0)
    floor[0] += _UNPLACED_FLOOR
    parts = counts / wholes + floor
    noise = 1 / (parts * wholes) / np.log(2) ** 2
    return Profiles(np.log2(parts)[..., None], noise[..., None], (counts.max(axis=0) >= _FEW_CELLS)[:, None])


def expression(summary: Summary, is_case: Mask) -> Profiles:
    """Give each marker's mean along time, lineage by lineage.

    A sample is measured against all samples' mean in each narrow bin before it is smoothed. So cells that
    pile up on one side of a window, where a marker is higher, do not pass for a change in the marker.
    """
    counts, totals = summary.counts[:, :, None], summary.totals.swapaxes(2, 3)
    pooled = totals.sum(axis=0) / np.maximum(counts.sum(axis=0), 1e-300)
    near = counts @ _WINDOWS.T
    usual = totals.sum(axis=0) @ _WINDOWS.T / np.maximum(near.sum(axis=0), 1e-300)
    counted = np.maximum(near, _FEW_CELLS)
    values = usual + (totals - counts * pooled) @ _WINDOWS.T / counted
    variance = summary.scatter.sum(axis=0) / np.maximum(summary.counts.sum(axis=(0, 2)), 1)[:, None]
    supported = (
        _covered(near >= _FEW_CELLS, is_case) & (variance > 1e-12 * (pooled**2).max(axis=2))[..., None]
    )
    shape = len(values), len(summary.lineages) * len(summary.markers), len(GRID)
    noise = variance[..., None] * _NOISE / counted
    return Profiles(values.reshape(shape), noise.reshape(shape), supported.reshape(shape[1:]))


def _covered(enough: Mask, is_case: Mask) -> Mask:
    return np.minimum(enough[is_case].mean(axis=0), enough[~is_case].mean(axis=0)) >= _COVERED_SAMPLES
