"""Fit a flow to cells, and evaluate it on any cells."""

from dataclasses import dataclass

import numpy as np

from timeflow.numerics.arrays import Floats, Mask
from timeflow.numerics.rows import row_hashes
from timeflow.numerics.threads import one_blas_thread, over_rows
from timeflow.numerics.ties import ties
from timeflow.ordering.density.flows import Device, Weights, flow_of
from timeflow.ordering.density.subspace import AXES, MOST_FEATURES, fit_subspace, reduced
from timeflow.ordering.density.training import TrainingCurve, train

_MAX_HELD_OUT = 2_000
_CELLS_PER_STEP = 100  # Training visits each about four times, which is too seldom to memorise them.
_MIN_SAMPLE, _MAX_VALUES = 5_000, 20_000_000
_CHUNK, _CHUNK_VALUES = 2_048, 400_000  # Keeps the layers' activations in the cache.
_FARTHEST = 1e12  # In standard deviations: its square still fits a float32.


@dataclass(frozen=True)
class Density:
    """A fitted density over the `varying` features. Below `floor`, its log falls only logarithmically."""

    model: str
    varying: Mask
    centre: Floats
    spread: Floats
    floor: float
    weights: Weights

    @one_blas_thread()
    def log_density(self, values: Floats, device: Device = "cpu") -> Floats:
        """Give the finite log density of each row."""
        n_seen = self.weights[AXES].shape[1] if AXES in self.weights else len(self.centre)
        flow, exact = flow_of(self.model, n_seen, device), np.empty(len(values))

        @np.errstate(all="ignore")
        def evaluate(start: int, stop: int) -> None:
            cells = _standardise(values[start:stop].compress(self.varying, 1), self.centre, self.spread)
            cells, unseen = reduced(self.weights, cells)
            exact[start:stop] = flow.log_density(self.weights, np.ascontiguousarray(cells.T)) + unseen

        chunk = min(_CHUNK, _CHUNK_VALUES // len(self.centre))
        over_rows(evaluate, len(values), chunk=chunk, task="Evaluating the density")
        exact -= np.log(self.spread).sum()
        shortfall = np.nan_to_num(self.floor - exact, nan=np.finfo(float).max)
        return np.where(shortfall > 0, self.floor - np.log1p(np.maximum(shortfall, 0)), exact)


def default_steps(n_cells: int) -> int:
    """Choose a budget: 600 steps from 42,000 cells on, and fewer where that many would only memorise."""
    return min(600, max(10, round(0.12 * n_cells**0.8)))


@one_blas_thread()
@np.errstate(all="ignore")  # Wild cells overflow, and training passes over them.
def fit_density(
    values: Floats, model: str, steps: int, rng: np.random.Generator, device: Device = "cpu"
) -> tuple[Density, TrainingCurve]:
    """Train a flow on a sample that grows with the steps, so time does not grow with the data."""
    n_sampled = min(len(values), max(steps * _CELLS_PER_STEP, _MIN_SAMPLE), _MAX_VALUES // values.shape[1])
    sample = values[np.argsort(row_hashes(values))[rng.choice(len(values), n_sampled, replace=False)]]
    varying = np.ptp(sample, axis=0) > 0
    if not varying.any():
        raise ValueError("Nearly all cells have the same values. Choose markers that vary.")
    sample = sample.compress(varying, 1)
    if sample.shape[1] <= MOST_FEATURES:
        centre, spread, jitter = _describe(sample)
        subspace: Weights = {}
        cells, unseen = reduced(subspace, _standardise(sample, centre, spread))
    else:
        # One scale for all features keeps the axes that carry the distances. Sums of many have no ties.
        centre, spread, _ = _describe(sample[:_MIN_SAMPLE])
        spread[:] = np.square(spread).mean() ** 0.5
        cells = _standardise(sample, centre, spread)
        subspace = fit_subspace(cells[:_MIN_SAMPLE])
        cells, unseen = reduced(subspace, cells)
        jitter = np.zeros_like(cells)

    flow = flow_of(model, cells.shape[1], device)
    weights, curve = train(flow, cells, jitter, max(2, min(n_sampled // 10, _MAX_HELD_OUT)), steps, rng)

    unseen = unseen[:_CHUNK] - np.log(spread).sum()
    scores = flow.log_density(weights, cells[:_CHUNK].T.copy()) + unseen
    low, middle = np.nanquantile(scores, [0.05, 0.5]).tolist()
    density = Density(model, varying, centre, spread, middle - 5 * (middle - low), {**weights, **subspace})
    return density, TrainingCurve(
        curve.step, curve.train + np.median(unseen), curve.held_out + np.median(unseen)
    )


def _standardise(values: Floats, centre: Floats, spread: Floats) -> Floats:
    cells = values - centre
    cells /= spread
    return np.ascontiguousarray(cells.clip(-_FARTHEST, _FARTHEST, out=cells), np.float32)


def _describe(cells: Floats) -> tuple[Floats, Floats, Floats]:
    centre, spread, jitter = map(np.array, zip(*map(_describe_marker, cells.T.copy()), strict=True))
    return centre, spread, jitter.T.copy()


def _describe_marker(column: Floats) -> tuple[float, float, Floats]:
    """Give a marker's centre and spread, which outliers do not move, and the jitter that breaks its ties.

    A flow would spend itself on a spike at each repeated value. Jitter fills the gaps in a grid, such as
    channel numbers, and widens a pile, such as mass cytometry's zeros, in proportion to its size.
    """
    order = np.argsort(column)
    ordered = column[order].astype(float)
    trim = -(-len(ordered) // 200)
    clipped = ordered.clip(ordered[trim], ordered[-1 - trim])
    spread = clipped.std() if clipped[0] < clipped[-1] else ordered.std()
    counts, gap = ties(ordered)
    gap = np.minimum(gap / spread, 2)
    jitter = np.where(counts > 1, np.maximum(gap / 2, 0.3 * counts / len(column)), 0)
    spread_out = np.empty(len(column), np.float32)
    spread_out[order] = np.repeat(jitter, counts)
    return clipped.mean(), spread, spread_out
