"""Estimate the density of cells: with a flow, which serves any cells, or from their neighbours.

torch takes seconds to import, so `flows` is imported only where one runs.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from timeflow.numerics.arrays import Floats, Mask, Seed
from timeflow.numerics.pca import principal_axes
from timeflow.numerics.rows import shuffled_rows
from timeflow.numerics.threads import one_blas_thread, over_rows
from timeflow.numerics.ties import ties

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "str | torch.device"
Weights: TypeAlias = Mapping[str, Floats]

_MOST_FEATURES = 100  # Of more, the flow sees the principal components.
_AXES, _SPREADS = "subspace.axes", "subspace.spreads"
_MAX_HELD_OUT = 2_000
_CELLS_PER_STEP = 200  # Training visits each two or three times, which is too seldom to memorise them.
_MIN_SAMPLE, _MAX_VALUES = 5_000, 20_000_000
_CHUNK, _CHUNK_VALUES = 2_048, 400_000  # Keeps the layers' activations in the cache.
_FARTHEST = 1e12  # In standard deviations: its square still fits a float32.


def neighbor_log_density(spacing: Floats, n_neighbors: float, n_features: int) -> Floats:
    r"""Estimate each point's log density from its mean distance to its nearest neighbours.

    .. math:: p = k / (n V_d r^d)

    Here :math:`V_d` is the volume of the unit ball, and :math:`r` the radius that holds the :math:`k`
    neighbours (Loftsgaarden & Quesenberry 1965). Points in a ball lie at :math:`r d / (d + 1)` on average.
    """
    log_ball = n_features / 2 * math.log(math.pi) - math.lgamma(n_features / 2 + 1)
    radius = spacing.astype(float) * (n_features + 1) / n_features
    return math.log(n_neighbors / len(spacing)) - log_ball - n_features * np.log(radius)


@dataclass(frozen=True)
class TrainingCurve:
    """The mean log likelihood of training and held-out cells, at some steps."""

    step: Floats
    train: Floats
    held_out: Floats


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
        from timeflow.ordering.density.flows import Flow

        n_seen = self.weights[_AXES].shape[1] if _AXES in self.weights else len(self.centre)
        flow, exact = Flow(self.model, n_seen, np.random.default_rng(0), device), np.empty(len(values))
        flow.load(self.weights)

        @np.errstate(all="ignore")
        def evaluate(start: int, stop: int) -> None:
            cells = _standardise(values[start:stop].compress(self.varying, 1), self.centre, self.spread)
            cells, unseen = _reduced(self.weights, cells)
            exact[start:stop] = flow.log_density(cells) + unseen

        chunk = min(_CHUNK, _CHUNK_VALUES // len(self.centre))
        chunk *= 1 if str(device) == "cpu" else 32  # A GPU's time goes into starting its kernels.
        over_rows(evaluate, len(values), chunk=chunk, task="Evaluating the density")
        exact -= np.log(self.spread).sum()
        shortfall = np.nan_to_num(self.floor - exact, nan=np.finfo(float).max)
        return np.where(shortfall > 0, self.floor - np.log1p(np.maximum(shortfall, 0)), exact)


def default_steps(n_cells: int, model: str) -> int:
    """Choose a budget that stops growing with the cells. For few cells, more steps would only memorise.

    The paper's flow trains until it stops gaining, so it gets at least 1,000 epochs.
    """
    if model == "paper":
        return max(1_000, 2 * n_cells)
    return min(300 if model == "realnvp" else 600, max(10, round(0.12 * n_cells**0.8)))


@one_blas_thread()
@np.errstate(all="ignore")  # Wild cells overflow, and training passes over them.
def fit_density(
    values: Floats, model: str = "realnvp", steps: int | None = None, rng: Seed = 0, device: Device = "cpu"
) -> tuple[Density, TrainingCurve]:
    """Train a flow on a sample that grows with the steps, so time does not grow with the data."""
    from timeflow.ordering.density.flows import Flow, train

    steps, rng = steps or default_steps(len(values), model), np.random.default_rng(rng)
    n_sampled = min(len(values), max(steps * _CELLS_PER_STEP, _MIN_SAMPLE), _MAX_VALUES // values.shape[1])
    sample = values[shuffled_rows(values)[rng.choice(len(values), n_sampled, replace=False)]]
    varying = np.ptp(sample, axis=0) > 0
    if not varying.any():
        raise ValueError("Nearly all cells have the same values. Choose markers that vary.")
    sample = sample.compress(varying, 1)
    if sample.shape[1] <= _MOST_FEATURES:
        centre, spread, jitter = _describe(sample)
        subspace: dict[str, Floats] = {}
        cells, unseen = _reduced(subspace, _standardise(sample, centre, spread))
    else:
        # One scale for all features keeps the axes that carry the distances. Sums of many have no ties.
        centre, spread, _ = _describe(sample[:_MIN_SAMPLE])
        spread[:] = np.square(spread).mean() ** 0.5
        cells = _standardise(sample, centre, spread)
        subspace = _fit_subspace(cells[:_MIN_SAMPLE])
        cells, unseen = _reduced(subspace, cells)
        jitter = np.zeros_like(cells)

    flow = Flow(model, cells.shape[1], rng, device)
    n_held_out = round(0.3 * n_sampled) if model == "paper" else min(n_sampled // 10, _MAX_HELD_OUT)
    step, seen, held_out = train(flow, cells, jitter, max(2, n_held_out), steps, rng).T

    unseen = unseen[:_CHUNK] - np.log(spread).sum()
    low, middle = np.nanquantile(flow.log_density(cells[:_CHUNK]) + unseen, [0.05, 0.5]).tolist()
    density = Density(model, varying, centre, spread, middle - 5 * (middle - low), flow.weights() | subspace)
    return density, TrainingCurve(step, seen + np.median(unseen), held_out + np.median(unseen))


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


def _fit_subspace(cells: Floats) -> dict[str, Floats]:
    """Find the axes of standardised cells, the spread along each, and last that in all other directions.

    The flow models the leading principal components, and a round Gaussian the rest. A flow's cost grows with
    the cube of its features, and past the first few dozen it finds little but noise.
    """
    cells = cells.clip(*np.quantile(cells, [1e-4, 1 - 1e-4]).tolist())
    n_axes = min(50, max(2, len(cells) // 4))  # With more, they would hold these cells and no others.
    axes = principal_axes(cells, n_axes, power_steps=3)
    scores, rest = _split(axes, cells)
    variances = np.append(np.square(scores).mean(axis=0), rest.mean() / (len(axes) - n_axes))
    return {_AXES: np.ascontiguousarray(axes), _SPREADS: np.sqrt(variances).clip(min=1e-3)}


def _reduced(weights: Weights, cells: Floats) -> tuple[Floats, Floats]:
    """Give what the flow sees of standardised cells, and what to add to its log density of each."""
    if _AXES not in weights:
        return cells, np.zeros(len(cells))
    scores, rest = _split(weights[_AXES], cells)
    spreads, spread = weights[_SPREADS][:-1], float(weights[_SPREADS][-1])
    log_volume = np.log(spreads).sum() + (cells.shape[1] - len(spreads)) * math.log(spread * math.tau**0.5)
    return scores / spreads, -0.5 * rest / spread**2 - log_volume


def _split(axes: Floats, cells: Floats) -> tuple[Floats, Floats]:
    """Give the cells' places on the axes, and their squared distances from them."""
    scores = cells @ axes
    rest = cells - scores @ axes.T
    return scores, np.vecdot(rest, rest)
