"""Train a flow by maximum likelihood, within a budget of steps."""

from dataclasses import dataclass

import numpy as np

from timeflow.numerics.arrays import Floats
from timeflow.ordering.density.flows import Flow, Weights
from timeflow.progress import progress_bar

_BATCH = 384
_LEARNING_RATE = 0.02
_WARP_SPEEDUP, _MIXING_SPEEDUP = 4.0, 0.5
_MAX_GRADIENT = 5.0
_CHECK_EVERY, _PATIENCE = 20, 5


@dataclass(frozen=True)
class TrainingCurve:
    """The mean log likelihood of training and held-out cells, at some steps."""

    step: Floats
    train: Floats
    held_out: Floats


def train(
    flow: Flow, cells: Floats, jitter: Floats, n_held_out: int, steps: int, rng: np.random.Generator
) -> tuple[Weights, TrainingCurve]:
    """Fit `flow`, and give the weights that did best on the first `n_held_out` of the cells.

    `jitter` is the standard deviation of the noise that is added to each value to break ties.
    """
    size = min(_BATCH, len(cells))
    # Drawing noise for each batch would take a tenth of the time. Random cells meet it in new ways anyhow.
    noise = rng.standard_normal((max(n_held_out, size), cells.shape[1]), np.float32)

    def jittered(rows: np.ndarray) -> Floats:
        return np.ascontiguousarray((cells.take(rows, 0) + jitter.take(rows, 0) * noise[: len(rows)]).T)

    held_out = jittered(np.arange(n_held_out))
    adam = _Adam(flow.start(cells.shape[1], rng), _LEARNING_RATE * min(1, (40 / cells.shape[1]) ** 0.5))
    checks: list[tuple[int, float, float]] = []
    best, best_step, best_weights = -np.inf, 0, adam.snapshot()
    with progress_bar("Fitting the density", steps) as bar:
        for step in range(1, steps + 1):
            batch = jittered(rng.integers(n_held_out, len(cells), size))
            likelihood = flow.gradient(adam.weights, batch, adam.gradients)
            adam.ascend(size, pace=min(step / (0.08 * steps), 1, (steps + 1 - step) / (0.7 * steps)))
            bar.update()
            if step % _CHECK_EVERY and step < steps:
                continue
            scores = flow.log_density(adam.weights, held_out)
            # One wild held-out cell must not decide when to stop.
            score = float(scores.clip(min=np.quantile(scores, 0.01, method="higher")).mean())
            checks.append((step, likelihood.mean(), score))
            if score > best:
                best, best_step, best_weights = score, step, adam.snapshot()
            elif step - best_step >= max(_PATIENCE * _CHECK_EVERY, steps // 4):
                break
    return best_weights, TrainingCurve(*np.transpose(checks))


class _Adam:
    """Adam (Kingma & Ba 2015) on one flat vector, of which the `weights` and `gradients` are views."""

    def __init__(self, start: Weights, rate: float) -> None:
        learned = {name: array for name, array in start.items() if array.dtype.kind == "f"}
        self._flat = np.concatenate([array.ravel() for array in learned.values()], dtype=np.float32)
        self._gradient, self._mean, self._square, self._rates = np.zeros((4, len(self._flat)), np.float32)
        self._steps = 0

        def views(flat: Floats) -> dict[str, Floats]:
            parts = np.split(flat, np.cumsum([array.size for array in learned.values()])[:-1])
            return {name: p.reshape(learned[name].shape) for name, p in zip(learned, parts, strict=True)}

        self.weights, self.gradients = {**start, **views(self._flat)}, views(self._gradient)
        for name, rates in views(self._rates).items():
            rates[:] = rate * (
                _WARP_SPEEDUP if "warp" in name else _MIXING_SPEEDUP if "mixing" in name else 1
            )

    def snapshot(self) -> Weights:
        return {name: array.copy() for name, array in self.weights.items()}

    def ascend(self, n_cells: int, pace: float) -> None:
        """Step along the `gradients`, which are sums over `n_cells`, unless a wild cell spoilt them."""
        gradient = self._gradient
        norm = float(np.linalg.norm(gradient))
        if not np.isfinite(norm):
            return
        gradient /= max(n_cells, norm / _MAX_GRADIENT)
        self._steps += 1
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.05 * (gradient * gradient - self._square)
        debias = (1 - 0.95**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        self._flat += pace * debias * self._rates * self._mean / (np.sqrt(self._square) + 1e-8)
