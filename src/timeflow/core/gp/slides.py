"""Slide many cells along the axis at once, with the profiles integrated out.

Precise data pin each cell to the profiles and the profiles to the cells, so that Gibbs updates of either
can hardly move the two together. This Metropolis move does.
"""

import torch
from torch import Tensor

from timeflow.core.gp.model import Model

_N_SHAPES = 6
_STEP = 2.0  # In standard deviations of the prior along the move.


class Slides:
    """Random moves, half of them shifts and half smooth warps of the axis at the `reference` times."""

    def __init__(self, model: Model, reference: Tensor, generator: torch.Generator) -> None:
        self._generator = generator
        self._sigma = reference.new_tensor(model.priors.times.sigma)[model.cells.groups]
        leading = model.basis_at(reference, torch.zeros_like(model.cells.groups))[:, :, -_N_SHAPES:]
        self._shapes = torch.linalg.qr(leading / self._sigma[:, None]).Q * self._sigma[:, None]
        self._count = 0

    def propose(self) -> Tensor:
        """Draw a change for each chain and cell. It is as likely as its opposite, wherever the cells are."""
        n_chains, _, n_shapes = self._shapes.shape
        noise = self._shapes.new_empty(n_chains, n_shapes, 1).normal_(generator=self._generator)
        self._count += 1
        if self._count % 2:
            return _STEP * noise[:, 0] / self._sigma.reciprocal().norm()
        # The likelihood resists warps by an unknown amount, so their sizes vary widely.
        size = torch.empty_like(noise[:, 0]).uniform_(generator=self._generator)
        return _STEP * size * (self._shapes @ noise)[:, :, 0] / n_shapes**0.5
