"""Normalizing flows: a warp of each marker, and then a joint density."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from timeflow.numerics.arrays import Floats
from timeflow.ordering.density.layers import real_nvp, real_nvp_weights, warp, warp_weights

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "str | torch.device"
Weights: TypeAlias = Mapping[str, Floats]


class Flow(Protocol):
    """A family of densities of standardised cells, which are the columns of a float32 array."""

    def start(self, n_features: int, rng: np.random.Generator) -> dict[str, Floats]:
        """Draw the weights that training starts from, under the names of the stored format."""

    def log_density(self, weights: Weights, cells: Floats) -> Floats:
        """Give each cell's log density."""

    def gradient(self, weights: Weights, cells: Floats, into: Weights) -> Floats:
        """Do the same, and write the gradient of their sum `into` arrays that are named as the weights."""


class RealNVP:
    """The default flow, in NumPy."""

    def start(self, n_features: int, rng: np.random.Generator) -> dict[str, Floats]:
        """See :class:`Flow`."""
        return warp_weights(n_features) | real_nvp_weights(n_features, rng)

    def log_density(self, weights: Weights, cells: Floats) -> Floats:
        """See :class:`Flow`."""
        warped, log_volume, _ = warp(np, weights, cells)
        return real_nvp(np, weights, warped)[0] + log_volume

    def gradient(self, weights: Weights, cells: Floats, into: Weights) -> Floats:
        """See :class:`Flow`."""
        warped, log_volume, through_warp = warp(np, weights, cells)
        log_density, through_joint = real_nvp(np, weights, warped)
        through_warp(through_joint(into), into)
        return log_density + log_volume


def flow_of(model: str, n_features: int, device: Device = "cpu") -> Flow:
    """Make a flow of the `model` "realnvp", "maf" or "nsf"."""
    # With one marker there is nothing to condition on, and the warp does all the work.
    model = "realnvp" if n_features == 1 else model
    if model == "realnvp" and str(device) == "cpu":
        return RealNVP()
    # Imported here, since torch takes longer to import than the default flow takes to train.
    from timeflow.ordering.density.torch_flows import TorchFlow

    return TorchFlow(model, n_features, device)
