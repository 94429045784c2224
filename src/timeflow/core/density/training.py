"""Train a flow by maximum likelihood, within a budget of steps."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from timeflow.core.arrays import Floats
from timeflow.core.density.flows import Flow
from timeflow.progress import progress_bar

BATCH = 384
_LEARNING_RATE = 0.015
_WARP_SPEEDUP, _MIXING_SPEEDUP = 4.0, 0.5
_MAX_GRADIENT = 5.0
_CHECK_EVERY, _PATIENCE = 20, 5


@dataclass(frozen=True)
class Curve:
    """The mean log likelihood of training and held-out cells, at some steps."""

    step: Floats
    train: Floats
    held_out: Floats


def train(flow: Flow, cells: Tensor, jitter: Tensor, n_held_out: int, steps: int, seed: int) -> Curve:
    """Fit `flow`, and leave it with the weights that did best on the first `n_held_out` of the cells.

    `jitter` is the standard deviation of the noise that is added to each value to break ties.
    """
    generator = torch.Generator().manual_seed(seed)

    def jittered(rows: Tensor) -> Tensor:
        noise = torch.randn(len(rows), cells.shape[1], generator=generator, dtype=cells.dtype)
        rows = rows.to(cells.device)
        return torch.addcmul(cells[rows], jitter[rows], noise.to(cells.device))

    held_out = jittered(torch.arange(n_held_out))
    optimizer = _Adam(flow, _LEARNING_RATE * min(1, (40 / cells.shape[1]) ** 0.5))
    checks: list[tuple[int, float, float]] = []
    best, best_step, best_weights = -np.inf, 0, _weights(flow)
    with progress_bar("Fitting the density", steps) as bar, torch.enable_grad():
        for step in range(1, steps + 1):
            rows = torch.randint(n_held_out, len(cells), (BATCH,), generator=generator)
            likelihood = flow(jittered(rows)).mean()
            optimizer.ascend(
                likelihood, pace=min(step / (0.08 * steps), 1, (steps + 1 - step) / (0.7 * steps))
            )
            bar.update()
            if step % _CHECK_EVERY and step < steps:
                continue
            with torch.no_grad():
                scores = flow(held_out)
            # One wild held-out cell must not decide when to stop.
            score = scores.clamp(min=scores.quantile(0.01, interpolation="higher")).mean().item()
            checks.append((step, likelihood.item(), score))
            if score > best:
                best, best_step, best_weights = score, step, _weights(flow)
            elif step - best_step >= max(_PATIENCE * _CHECK_EVERY, steps // 4):
                break
    flow.load_state_dict(best_weights)
    return Curve(*np.transpose(checks))


def _weights(flow: Flow) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in flow.state_dict().items()}


class _Adam:
    """Adam on one flat vector. torch.optim imports a compiler, which takes longer than the training."""

    def __init__(self, flow: Flow, rate: float) -> None:
        names, self._parameters = zip(*flow.named_parameters(), strict=True)
        speedups = [
            _WARP_SPEEDUP if "warp" in name else _MIXING_SPEEDUP if "mixing" in name else 1 for name in names
        ]
        self._rates = torch.cat(
            [torch.full_like(p, rate * s).ravel() for p, s in zip(self._parameters, speedups, strict=True)]
        )
        self._flat = torch.nn.utils.parameters_to_vector(self._parameters).detach()
        torch.nn.utils.vector_to_parameters(self._flat, self._parameters)
        self._mean, self._square, self._steps = torch.zeros_like(self._flat), torch.zeros_like(self._flat), 0

    def ascend(self, objective: Tensor, pace: float) -> None:
        gradient = torch.cat([part.ravel() for part in torch.autograd.grad(objective, self._parameters)])
        gradient = (gradient * (_MAX_GRADIENT / gradient.norm()).clamp(max=1)).nan_to_num()
        self._steps += 1
        self._mean.lerp_(gradient, 0.1)
        self._square.lerp_(gradient * gradient, 0.05)
        debias = (1 - 0.95**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        self._flat.addcdiv_(self._mean * self._rates, self._square.sqrt() + 1e-8, value=pace * debias)
