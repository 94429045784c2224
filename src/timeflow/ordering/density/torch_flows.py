"""The flows that need torch: zuko's, and the Real NVP on a GPU."""

import numpy as np
import torch
from torch import Tensor, nn

from timeflow.numerics.arrays import Floats
from timeflow.numerics.torch_threads import one_thread
from timeflow.ordering.density.layers import Weights, real_nvp, real_nvp_weights, warp, warp_weights


class TorchFlow:
    """A Real NVP, or a masked autoregressive flow with affine ("maf") or spline ("nsf") maps."""

    def __init__(self, model: str, n_features: int, device: str | torch.device) -> None:
        self._model, self._device = model, device
        self._zuko = None if model == "realnvp" else _autoregressive(model, n_features, seed=0).to(device)

    def start(self, n_features: int, rng: np.random.Generator) -> dict[str, Floats]:
        """Draw the weights that training starts from."""
        if self._zuko is None:
            return warp_weights(n_features) | real_nvp_weights(n_features, rng)
        drawn = _tensors(_autoregressive(self._model, n_features, int(rng.integers(2**63))))
        return warp_weights(n_features) | {name: tensor.detach().numpy() for name, tensor in drawn.items()}

    @one_thread()
    @torch.no_grad()
    def log_density(self, weights: Weights, cells: Floats) -> Floats:
        """Give each cell's log density."""
        return self._forward(self._loaded(weights), cells).cpu().numpy()

    @one_thread()
    @torch.enable_grad()
    def gradient(self, weights: Weights, cells: Floats, into: Weights) -> Floats:
        """Do the same, and write the gradient of their sum `into` arrays that are named as the weights."""
        tensors = self._loaded(weights)
        learned = [tensors[name].requires_grad_() for name in into]
        log_density = self._forward(tensors, cells)
        for array, part in zip(into.values(), torch.autograd.grad(log_density.sum(), learned), strict=True):
            array[:] = part.cpu().numpy()
        return log_density.detach().cpu().numpy()

    def _loaded(self, weights: Weights) -> dict[str, Tensor]:
        tensors = {name: torch.tensor(array, device=self._device) for name, array in weights.items()}
        own = {} if self._zuko is None else _tensors(self._zuko)
        for name, tensor in own.items():
            tensor.detach().copy_(tensors[name])
        return tensors | own

    def _forward(self, weights: Weights, cells: Floats) -> Tensor:
        warped, log_volume, _ = warp(torch, weights, torch.tensor(cells, device=self._device))
        if self._zuko is None:
            return real_nvp(torch, weights, warped)[0] + log_volume
        return self._zuko().log_prob(warped.T) + log_volume


def _autoregressive(model: str, n_features: int, seed: int) -> nn.Module:
    from zuko.flows import MAF, NSF

    kind, width = {"maf": MAF, "nsf": NSF}[model], max(64, 2 * n_features)
    # torch's modules draw their first weights from the global generator, so borrow it and put it back.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return kind(n_features, transforms=3, hidden_features=(width, width), activation=nn.SiLU).float()


def _tensors(flow: nn.Module) -> dict[str, Tensor]:
    """Give zuko's tensors the names of the stored format."""
    layers = (module for module in flow.modules() if isinstance(module, nn.Linear))
    return {
        f"linear_{i}.{part}": getattr(layer, part)
        for i, layer in enumerate(layers)
        for part in ("weight", "bias", "mask")
    }
