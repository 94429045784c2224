r"""Normalizing flows, built with zuko and trained with torch. Arrays go in and come out.

A flow is an invertible map :math:`f` from cells to standard normal noise, which gives them the density

.. math:: \log p(x) = \log \mathcal{N}(f(x); 0, I) + \log |\det \partial f / \partial x|.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
import zuko
from torch import Tensor, nn
from torch.distributions import AffineTransform, Transform, constraints
from zuko.distributions import DiagNormal
from zuko.flows import MAF, NSF, GeneralCouplingTransform
from zuko.lazy import LazyTransform, UnconditionalDistribution, UnconditionalTransform
from zuko.transforms import (
    CouplingTransform,
    DependentTransform,
    MonotonicAffineTransform,
    MonotonicTransform,
)

from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.torch_threads import one_thread
from timeflow.progress import progress_bar


class Flow:
    """A flow of standardised cells, whose first weights are drawn from `rng`.

    - ``"realnvp"`` is a :class:`Warp` and four affine couplings (Dinh et al. 2017), each after a learned
      linear mixing of the markers (Kingma & Dhariwal 2018).
    - ``"maf"`` is a warp and three affine autoregressive maps (Papamakarios et al. 2017).
    - ``"nsf"`` has rational-quadratic splines in their place (Durkan et al. 2019).
    - ``"paper"`` is the Real NVP of Liarou et al. (2025): ten couplings, each with a network for the shift
      and one for the scale, 256 wide.
    """

    def __init__(
        self, model: str, n_features: int, rng: np.random.Generator, device: str | torch.device = "cpu"
    ) -> None:
        # With one marker there is nothing to condition on, and the warp does all the work.
        self.model, self.device = "realnvp" if n_features == 1 else model, device
        # torch's layers draw weights from the global generator, which all threads share. We draw them again.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            base = UnconditionalDistribution(
                DiagNormal, torch.zeros(n_features), torch.ones(n_features), buffer=True
            )
            self.module = zuko.lazy.Flow(_transforms(self.model, n_features, rng), base)
        self.module.to(device, torch.float32)
        self.load(self.weights() | self._first_weights(rng))

    def tensors(self) -> dict[str, Tensor]:
        """Give zuko's tensors the names of the stored format, which do not change with zuko's version."""
        modules = list(self.module.modules())
        warps, mixings = ([m for m in modules if getattr(m, "f", None) is kind] for kind in (Warp, Mixing))
        named = {f"warp.{part}": tensor for warp in warps for part, tensor in warp.kwargs.items()}
        named |= {f"mixing_{i}.matrix": mixing.matrix for i, mixing in enumerate(mixings)}
        for i, layer in enumerate(m for m in modules if isinstance(m, nn.Linear | zuko.nn.Linear)):
            named |= {f"linear_{i}.{part}": t for part, t in layer.state_dict(keep_vars=True).items()}
        return named

    def weights(self) -> dict[str, Any]:
        """Copy the weights into arrays."""
        return {name: tensor.numpy(force=True).copy() for name, tensor in self.tensors().items()}

    def load(self, weights: Mapping[str, Any]) -> None:
        """Take what :meth:`weights` gave."""
        for name, tensor in self.tensors().items():
            if name not in weights or weights[name].shape != tensor.shape:
                raise ValueError(f"The stored flow is damaged at its weights {name!r}. Train it again.")
            tensor.detach().copy_(torch.tensor(weights[name], device="cpu"))

    @one_thread()
    @torch.no_grad()
    def log_density(self, cells: Floats) -> Floats:
        """Give the log density of each row."""
        return self.log_prob(cells).numpy(force=True)

    def log_prob(self, cells: Floats) -> Tensor:
        """Give it as a tensor, through which gradients pass."""
        return self.module().log_prob(torch.tensor(cells, dtype=torch.float32, device=self.device))

    def _first_weights(self, rng: np.random.Generator) -> dict[str, Floats]:
        """Draw each layer as torch would. The default's couplings start as the identity, and learn sooner."""
        layers = [tensor.shape for name, tensor in self.tensors().items() if name.endswith(".weight")]
        drawn: dict[str, Floats] = {}
        for i, (n_out, n_in) in enumerate(layers):
            if self.model == "realnvp":
                weight = rng.normal(0, (1, 1, 0)[i % 3] * n_in**-0.5, (n_out, n_in))
                bias = rng.normal(0, (0.3, 0, 0)[i % 3], n_out)
            else:
                weight, bias = (rng.uniform(-1, 1, shape) * n_in**-0.5 for shape in ((n_out, n_in), n_out))
            drawn |= {f"linear_{i}.weight": weight, f"linear_{i}.bias": bias}
        return drawn


class Warp(MonotonicTransform):
    r"""Squeeze each marker's far tails, and then map it by a sum of smooth steps.

    .. math:: u = 4 \operatorname{asinh}(x / 4), \qquad y = 0.4 u + \sum_k a_k \tanh(b_k (u - c_k))

    This takes the two or three peaks that a marker usually has, which affine layers learn only slowly. The
    parameters are steps × markers. The squeeze brings cells within reach of zuko's splines, which end at 5.
    """

    def __init__(self, log_height: Tensor, log_slope: Tensor, centre: Tensor) -> None:
        super().__init__(phi=(log_height, log_slope, centre))
        # Cells go last, since torch vectorises along the last axis.
        self.height, self.slope = 2 * log_height.exp()[..., None], 2 * log_slope.exp()[..., None]
        self.centre = centre[..., None]

    def f(self, x: Tensor) -> Tensor:
        """Map cells × markers."""
        return self.call_and_ladj(x)[0]

    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Also give the log derivative, in closed form: zuko would differentiate twice in each step."""
        scaled = x.T.contiguous() / 4
        squeezed = 4 * scaled.asinh()
        steps = ((squeezed - self.centre) * self.slope).sigmoid()  # tanh z = 2·sigmoid(2z) − 1 is slower.
        raised = self.height * steps
        derivative = 0.4 + (self.slope * (raised - raised * steps)).sum(0)
        warped = 0.4 * squeezed + raised.sum(0) - self.height.sum(0) / 2
        return warped.T, (derivative * (1 + scaled * scaled).rsqrt()).log().T


class Mixing(Transform):
    """Multiply by any invertible matrix. zuko's ``LULinearTransform`` would slow a step by a third."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = matrix

    def _call(self, x: Tensor) -> Tensor:
        return x @ self.matrix

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """Give the log determinant, which all cells share."""
        return self.matrix.slogdet().logabsdet


class BoundedAffine(MonotonicAffineTransform):
    """zuko's affine map with the log scale bounded by tanh, as in Real NVP. zuko's bound is far wider."""

    def __init__(self, shift: Tensor | float, scale: Tensor) -> None:
        Transform.__init__(self)
        self.shift, self.log_scale = shift, scale.tanh()
        self.scale = self.log_scale.exp()


class Halves(CouplingTransform):
    """zuko's coupling of the first markers to the rest. Slices take a fraction of the time of its indices."""

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Part the markers that are kept from those that are moved."""
        return x.split([len(self.idx_a), len(self.idx_b)], -1)

    def merge(self, x_a: Tensor, x_b: Tensor, shape: torch.Size) -> Tensor:
        """Join them again."""
        return torch.cat([x_a, x_b], -1)


class Coupling(GeneralCouplingTransform):
    """Shift and scale the second half of the markers by a network of the first."""

    def forward(self, c: Tensor | None = None) -> Halves:
        """Give the map."""
        return Halves(
            lambda kept: DependentTransform(BoundedAffine(*self.hyper(kept).chunk(2, -1)), 1), self.mask
        )


def _transforms(model: str, n_features: int, rng: np.random.Generator) -> list[LazyTransform]:
    first_half = torch.arange(n_features) < (n_features + 1) // 2
    if model == "paper":
        network = {"shapes": [()], "hidden_features": (256, 256), "activation": nn.LeakyReLU}
        return [
            GeneralCouplingTransform(n_features, mask=mask, univariate=univariate, **network)
            for mask in [first_half, first_half.flip(0)] * 5
            for univariate in (lambda shift: AffineTransform(shift, 1), lambda scale: BoundedAffine(0, scale))
        ]

    n_steps = 6
    transforms = [
        UnconditionalTransform(  # It starts nearly straight.
            Warp,
            log_height=torch.full((n_steps, n_features), math.log(2 / n_steps)),
            log_slope=torch.full((n_steps, n_features), math.log(1.5)),
            centre=torch.linspace(-1.5, 1.5, n_steps)[:, None].repeat(1, n_features),
        )
    ]
    if model != "realnvp":
        kind, width = {"maf": MAF, "nsf": NSF}[model], max(64, 2 * n_features)
        joint = kind(n_features, transforms=3, hidden_features=(width, width), activation=nn.SiLU)
        return [*transforms, *joint.transform.transforms]

    network = {"hidden_features": (48, 48), "activation": nn.SiLU}
    for layer in range(4):
        # A shuffle and then a flip: every two couplings move each marker.
        order = torch.arange(n_features).flip(0) if layer % 2 else torch.tensor(rng.permutation(n_features))
        transforms.append(UnconditionalTransform(Mixing, matrix=torch.eye(n_features)[order]))
        if n_features > 1:
            transforms.append(Coupling(n_features, mask=first_half, **network))
    return transforms


@dataclass(frozen=True)
class Training:
    """How a flow is optimised. It stops `patience` steps after its best check on held-out cells."""

    optimizer: torch.optim.Optimizer
    schedule: torch.optim.lr_scheduler.LRScheduler
    batch_size: int
    max_gradient: float
    check_every: int
    patience: int

    @classmethod
    def of(cls, flow: Flow, n_cells: int, n_features: int, steps: int) -> "Training":
        """Take Adam with a high rate that rises and falls, or for the paper's flow its steady Adamax."""
        if flow.model == "paper":
            adamax, epoch = torch.optim.Adamax(flow.module.parameters(), 1e-3), max(1, n_cells // 512)
            steady = torch.optim.lr_scheduler.LambdaLR(adamax, lambda _: 1)
            return cls(adamax, steady, 512, math.inf, epoch, 15 * epoch)

        rate, tensors = 0.02 * min(1, (40 / n_features) ** 0.5), flow.tensors().items()
        groups = [
            {"params": [t for name, t in tensors if name.startswith(part) and t.requires_grad], "lr": lr}
            for part, lr in (("warp", 4 * rate), ("mixing", rate / 2), ("linear", rate))
        ]
        adam = torch.optim.Adam(groups, betas=(0.85, 0.95), fused=True)
        trapezoid = torch.optim.lr_scheduler.LambdaLR(
            adam, lambda done: min((done + 1) / (0.08 * steps), 1, (steps - done) / (0.7 * steps))
        )
        # Most of a step's time is torch's overhead, so batches are larger where there are cells enough.
        return cls(
            adam, trapezoid, min(512, max(384, n_cells // 32)), 5, max(20, steps // 10), max(100, steps // 4)
        )


@one_thread()
@torch.enable_grad()
def train(
    flow: Flow, cells: Floats, jitter: Floats, n_held_out: int, steps: int, rng: np.random.Generator
) -> Floats:
    """Maximise the likelihood, and keep the weights that did best on the first `n_held_out` of the cells.

    `jitter` is the standard deviation of the noise that is added to each value to break ties. The result has
    a row for each check: the step, and the mean log likelihood of its batch and of the held-out cells.
    """
    n_training = len(cells) - n_held_out
    training, parameters = Training.of(flow, n_training, cells.shape[1], steps), [*flow.module.parameters()]
    # Random cells meet the same noise in new ways, so it is drawn only once.
    noise = rng.standard_normal((max(n_held_out, training.batch_size), cells.shape[1]), np.float32)

    def jittered(rows: Ints) -> Floats:
        return cells.take(rows, 0) + jitter.take(rows, 0) * noise[: len(rows)]

    held_out, checks = jittered(np.arange(n_held_out)), []
    best, best_step, best_weights = -np.inf, 0, flow.weights()
    with progress_bar("Fitting the density", steps) as bar:
        for step, rows in enumerate(islice(_batches(n_training, training.batch_size, rng), steps), 1):
            training.optimizer.zero_grad()
            loss = -flow.log_prob(jittered(n_held_out + rows)).mean()
            loss.backward()
            # A wild cell can spoil a gradient.
            if nn.utils.clip_grad_norm_(parameters, training.max_gradient, foreach=True).isfinite():
                training.optimizer.step()
                training.schedule.step()
            bar.update()
            if step % training.check_every and step < steps:
                continue
            scores = flow.log_density(held_out)
            # One wild held-out cell must not decide when to stop.
            score = float(scores.clip(min=np.quantile(scores, 0.01, method="higher")).mean())
            checks.append((step, -loss.item(), score))
            if score > best:
                best, best_step, best_weights = score, step, flow.weights()
            elif step - best_step >= training.patience:
                break
    flow.load(best_weights)
    return np.array(checks)


def _batches(n_cells: int, size: int, rng: np.random.Generator) -> Iterator[Ints]:
    """Go through the cells again and again in new orders, in full batches."""
    while True:
        order = rng.permutation(n_cells)
        yield from (order[start : start + size] for start in range(0, max(1, n_cells - size + 1), size))
