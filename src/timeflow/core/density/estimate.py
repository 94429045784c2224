"""Fit a flow to cells, and evaluate it on any cells."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from timeflow.core.arrays import Floats, Mask
from timeflow.core.density.flows import Flow
from timeflow.core.density.training import BATCH, Curve, train
from timeflow.core.rows import row_hashes
from timeflow.core.threads import over_rows
from timeflow.core.ties import ties
from timeflow.core.torch_threads import one_thread

Device = str | torch.device
_MAX_HELD_OUT = 2_000
_CHUNK_VALUES = 100_000  # Keeps the layers' activations in the cache.
_FARTHEST = 1e12  # In standard deviations: its square still fits a float32.


@dataclass(frozen=True)
class Density:
    """A fitted density over the `varying` features. Below `floor`, its log falls only logarithmically."""

    model: str
    varying: Mask
    centre: Floats
    spread: Floats
    floor: float
    weights: Mapping[str, Floats]

    @one_thread()
    def log_density(self, values: Floats, device: Device = "cpu") -> Floats:
        """Give the finite log density of each row."""
        flow = Flow(self.model, len(self.centre), seed=0)
        for name, tensor in flow.weights().items():
            tensor.copy_(torch.tensor(self.weights[name]))
        flow.to(device)
        chunk = max(1_024, _CHUNK_VALUES // len(self.centre))
        exact = np.empty(len(values))

        # New threads start with the one thread that is set here.
        @torch.no_grad()
        def evaluate(start: int, stop: int) -> None:
            cells = _standardise(values[start:stop, self.varying], self.centre, self.spread)
            exact[start:stop] = flow(torch.from_numpy(cells).to(device)).cpu().numpy()

        over_rows(evaluate, len(values), chunk=chunk)
        exact -= np.log(self.spread).sum()
        shortfall = np.nan_to_num(self.floor - exact, nan=np.finfo(float).max)
        return np.where(shortfall > 0, self.floor - np.log1p(np.maximum(shortfall, 0)), exact)


def default_steps(n_cells: int) -> int:
    """Choose a budget: 600 steps from 40,000 cells on, and fewer where that many would only memorise."""
    return min(600, max(30, round(3 * n_cells**0.5)))


@one_thread()
def fit_density(
    values: Floats, model: str, steps: int, rng: np.random.Generator, device: Device = "cpu"
) -> tuple[Density, Curve]:
    """Train a flow on at most as many cells as the steps can visit, so time does not grow with the data."""
    n_sampled = min(len(values), steps * BATCH + _MAX_HELD_OUT)
    sample = values[np.argsort(row_hashes(values))[rng.choice(len(values), n_sampled, replace=False)]]
    varying = np.ptp(sample, axis=0) > 0
    if not varying.any():
        raise ValueError("Nearly all cells have the same values. Choose markers that vary.")
    columns = np.ascontiguousarray(sample[:, varying].T)
    centre, spread, jitter = map(np.array, zip(*map(_describe, columns), strict=True))
    cells = torch.from_numpy(_standardise(columns.T, centre, spread)).to(device)
    noise = torch.from_numpy(np.ascontiguousarray(jitter.T, np.float32)).to(device)

    start_seed, batch_seed = map(int, rng.integers(2**63, size=2))
    flow = Flow(model, len(centre), start_seed).to(device)
    curve = train(flow, cells, noise, max(2, min(n_sampled // 10, _MAX_HELD_OUT)), steps, batch_seed)

    log_volume = np.log(spread).sum()
    with torch.no_grad():
        low, middle = flow(cells[:5_000]).nanquantile(torch.tensor([0.05, 0.5]).to(cells)).tolist()
    floor = middle - 5 * (middle - low) - log_volume
    weights = {name: tensor.cpu().numpy().copy() for name, tensor in flow.weights().items()}
    density = Density(model, varying, centre, spread, floor, weights)
    return density, Curve(curve.step, curve.train - log_volume, curve.held_out - log_volume)


def _standardise(values: Floats, centre: Floats, spread: Floats) -> Floats:
    return np.ascontiguousarray(np.clip((values - centre) / spread, -_FARTHEST, _FARTHEST), np.float32)


def _describe(column: Floats) -> tuple[float, float, Floats]:
    """Give a marker's centre and spread, which outliers do not move, and the jitter that breaks its ties.

    A flow would spend itself on a spike at each repeated value. Jitter fills the gaps in a grid, such as
    channel numbers, and widens a pile, such as mass cytometry's zeros, in proportion to its size.
    """
    ordered = np.sort(column).astype(float)
    trim = -(-len(ordered) // 200)
    clipped = ordered.clip(ordered[trim], ordered[-1 - trim])
    spread = clipped.std() if clipped[0] < clipped[-1] else ordered.std()
    counts, gap = ties(ordered)
    gap = np.minimum(gap / spread, 2)
    jitter = np.where(counts > 1, np.maximum(gap / 2, 0.3 * counts / len(column)), 0)
    spread_out = np.empty(len(column), np.float32)
    spread_out[np.argsort(column)] = np.repeat(jitter, counts)
    return clipped.mean(), spread, spread_out
