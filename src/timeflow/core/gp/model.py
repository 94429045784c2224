"""The model of one data set, on one grid, which both kinds of inference work with."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from timeflow.core.arrays import Floats
from timeflow.core.gp.grid import centres, finer_edges, first_edges
from timeflow.core.gp.likelihood import Cells
from timeflow.core.gp.priors import Priors
from timeflow.core.gp.regression import Genes

_SQUARED_AT_ONCE = 2**16


class State(NamedTuple):
    """A batch of fits: the profiles' mean and variance, batch × bins × genes, and log ψ and log ω."""

    profiles: Tensor
    uncertainty: Tensor
    log_variances: Tensor

    def take(self, members: Tensor | list[int]) -> "State":
        """Choose, or repeat, members of the batch."""
        return State(*(part[members] for part in self))

    def at(self, times: Floats, new_times: Floats) -> "State":
        """Interpolate the profiles, known at `times`, to `new_times`: one row, or one for each member."""
        places = self.profiles.new_tensor(np.interp(new_times, times, np.arange(len(times))))
        places = places.expand(len(self.profiles), -1)[:, :, None]
        left = places.long().clamp(max=len(times) - 2)
        profiles, uncertainty = (
            torch.lerp(part.take_along_dim(left, dim=1), part.take_along_dim(left + 1, dim=1), places - left)
            for part in (self.profiles, self.uncertainty)
        )
        return State(profiles, uncertainty, self.log_variances)


@dataclass(frozen=True)
class Model:
    """The cells, the genes, and the profiles' basis at the middle of each bin."""

    priors: Priors
    edges: Floats
    cells: Cells
    genes: Genes
    basis: Tensor

    @classmethod
    def of(cls, values: Tensor, captures: Tensor, priors: Priors, edges: Floats) -> Self:
        """Take centred values, sorted by capture."""
        squares = torch.stack([part.double().square().sum(dim=0) for part in values.split(_SQUARED_AT_ONCE)])
        hidden = len(values) * squares.new_tensor(priors.rounding)
        return cls(
            priors,
            edges,
            Cells.of(values, captures, edges, priors.times.masses(edges)),
            Genes.of(len(values), squares.sum(dim=0) + hidden, priors.variances),
            squares.new_tensor(priors.basis(centres(edges), len(values))),
        )

    def refined(self, state: State, values: Tensor, captures: Tensor) -> tuple["Model", State]:
        """Build the model of these cells, with the grid that a batch of one fit calls for."""
        omega = state.log_variances[0, 1].exp().cpu().numpy()
        slopes = np.gradient(state.profiles[0].cpu().numpy(), self.times, axis=0)
        edges = first_edges(self.priors.times, self.priors.kernel)
        information = np.interp(centres(edges), self.times, slopes**2 @ (1 / omega))
        model = Model.of(values, captures, self.priors, finer_edges(edges, information, self.priors.times))
        return model, state.at(self.times, model.times)

    @property
    def times(self) -> Floats:
        """The middle of each bin."""
        return centres(self.edges)

    def basis_at(self, times: Tensor) -> Tensor:
        """Interpolate the basis between the middles of the bins."""
        middles = centres(self.cells.edges)
        left = (torch.bucketize(times, middles) - 1).clamp(0, len(middles) - 2)
        fractions = (times - middles[left]) / middles.diff()[left]
        rows = torch.nn.functional.embedding
        return rows(left, self.basis).lerp_(rows(left + 1, self.basis), fractions[..., None])
