"""Normalizing flows, as modules that map standardised cells to their log densities."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


class MarginalWarp(nn.Module):
    """A monotone map of each marker: x ↦ x/2.5 + Σ a·tanh(b·(x − c)).

    It takes the two or three peaks that a marker usually has, which affine layers learn only slowly.
    """

    def __init__(self, n_features: int, n_steps: int = 6) -> None:
        super().__init__()
        self.log_height = nn.Parameter(torch.full((n_steps, n_features), math.log(2 / n_steps)))
        self.log_slope = nn.Parameter(torch.full((n_steps, n_features), math.log(1.5)))
        self.centre = nn.Parameter(torch.linspace(-1.5, 1.5, n_steps)[:, None].repeat(1, n_features))

    def forward(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Map the cells, and give the log determinant."""
        height, slope = self.log_height.exp(), self.log_slope.exp()
        steps = torch.tanh((cells[:, None] - self.centre) * slope)
        derivative = 0.4 + (height * slope * (1 - steps * steps)).sum(1)
        return 0.4 * cells + (height * steps).sum(1), derivative.log().sum(1)


class RealNVP(nn.Module):
    """Affine couplings (Dinh et al. 2017), each after a learned linear mixing of the markers.

    It reaches the likelihood of zuko's Real NVP in a third of the time. The layers' weights are stacked
    in a few tensors, since at this size time goes to calls and not to arithmetic.
    """

    def __init__(self, n_features: int, n_layers: int = 4, width: int = 48) -> None:
        super().__init__()
        self.halves = kept, moved = (n_features + 1) // 2, n_features // 2
        # A shuffle and then a flip: every two layers move each marker.
        orders = [
            torch.arange(n_features).flip(0) if layer % 2 else torch.randperm(n_features)
            for layer in range(n_layers)
        ]
        self.mixing = nn.Parameter(torch.eye(n_features)[torch.stack(orders)])
        self.first = nn.Parameter(torch.randn(n_layers, kept, width) / kept**0.5)
        self.first_bias = nn.Parameter(0.3 * torch.randn(n_layers, width))
        self.second = nn.Parameter(torch.randn(n_layers, width, width) / width**0.5)
        self.second_bias = nn.Parameter(torch.zeros(n_layers, width))
        self.last = nn.Parameter(torch.zeros(n_layers, width, 2 * moved))
        self.last_bias = nn.Parameter(torch.zeros(n_layers, 2 * moved))

    def forward(self, cells: Tensor) -> Tensor:
        """Give each cell's log density."""
        log_scales = []
        stacks = (
            self.mixing,
            self.first,
            self.first_bias,
            self.second,
            self.second_bias,
            self.last,
            self.last_bias,
        )
        for mixing, first, first_bias, second, second_bias, last, last_bias in zip(*stacks, strict=True):
            kept, moved = (cells @ mixing).split(self.halves, dim=1)
            hidden = silu(torch.addmm(second_bias, silu(torch.addmm(first_bias, kept, first)), second))
            shift, unbounded = torch.addmm(last_bias, hidden, last).tensor_split(2, dim=1)
            log_scales.append(unbounded.tanh())
            cells = torch.cat([kept, torch.addcmul(shift, moved, log_scales[-1].exp())], dim=1)
        log_volume = torch.cat(log_scales, dim=1).sum(1) + torch.linalg.slogdet(self.mixing)[1].sum()
        return log_volume - 0.5 * ((cells * cells).sum(1) + cells.shape[1] * math.log(2 * math.pi))


class Autoregressive(nn.Module):
    """zuko's masked autoregressive flow, with affine ("maf") or rational-quadratic spline ("nsf") maps."""

    def __init__(self, n_features: int, model: str) -> None:
        from zuko.flows import MAF, NSF

        super().__init__()
        width = max(64, 2 * n_features)
        kind = {"maf": MAF, "nsf": NSF}[model]
        self.flow = kind(n_features, transforms=3, hidden_features=(width, width), activation=nn.SiLU)

    def forward(self, cells: Tensor) -> Tensor:
        """Give each cell's log density."""
        return self.flow().log_prob(cells)


class Flow(nn.Module):
    """A Real NVP, MAF or spline flow, behind a squeeze of the far tails and a :class:`MarginalWarp`."""

    _TAIL = 4  # In standard deviations. zuko's splines act up to 5.

    def __init__(self, model: str, n_features: int, seed: int) -> None:
        super().__init__()
        self.warp = MarginalWarp(n_features)
        # torch's modules draw their first weights from the global generator, so borrow it and put it back.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            # With one marker there is nothing to condition on, and the warp does all the work.
            coupled = model == "realnvp" or n_features == 1
            self.joint = RealNVP(n_features) if coupled else Autoregressive(n_features, model)
        self.float()

    def weights(self) -> dict[str, Tensor]:
        """Give all that was learned, under the names of the stored format, which are not zuko's."""
        own = {
            name: tensor for name, tensor in self.state_dict().items() if not name.startswith("joint.flow.")
        }
        layers = (module for module in self.joint.modules() if isinstance(module, nn.Linear))
        return own | {
            f"linear_{i}.{part}": getattr(layer, part).detach()
            for i, layer in enumerate(layers)
            for part in ("weight", "bias", "mask")
        }

    def forward(self, cells: Tensor) -> Tensor:
        """Give each cell's log density."""
        scaled = cells / self._TAIL
        stretch = (1 + scaled * scaled).sqrt()
        # asinh, spelled out since torch does not vectorise it.
        warped, log_volume = self.warp(self._TAIL * (scaled.abs() + stretch).log().copysign(scaled))
        return self.joint(warped) + log_volume - stretch.log().sum(1)
