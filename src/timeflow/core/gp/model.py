"""The model of one data set, on one grid, which both kinds of inference work with."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from timeflow.core.arrays import Floats, Ints
from timeflow.core.gp.grid import centres, finer_edges, first_edges
from timeflow.core.gp.likelihood import Cells, State
from timeflow.core.gp.priors import Priors
from timeflow.core.gp.regression import Genes, Regression


class Tally(NamedTuple):
    """The `totals` of the cells' design, batch × nodes × (features + 1), at the nodes of some `times`.

    It is all that profiles are fitted to, so it carries a fit over to another grid, kernel or rotation.
    """

    times: Tensor
    totals: Tensor

    @classmethod
    def of_cells(cls, design: Tensor, times: Floats, fates: Floats) -> Self:
        """Put each cell at one time, batch × cells, and share it out among the lineages."""
        totals = (design.new_tensor(fates)[:, :, None] * design[:, None]).flatten(0, 1).double()
        return cls(totals.new_tensor(times), totals.expand(len(times), -1, -1))


@dataclass(frozen=True)
class Model:
    """The cells, the features, and the profiles' basis at each node."""

    priors: Priors
    edges: Floats
    cells: Cells
    genes: Genes
    basis: Tensor

    @classmethod
    def of(cls, design: Tensor, groups: Ints, priors: Priors, edges: Floats | None = None) -> Self:
        """Take cells that are sorted by group."""
        edges = first_edges(priors.times, priors.kernel) if edges is None else edges
        squares = (design[:, :-1].square() / design[:, -1:]).sum(dim=0, dtype=torch.float64)
        hidden = len(design) * squares.new_tensor(priors.rounding)
        return cls(
            priors,
            edges,
            Cells.of(design, groups, edges, priors.times.masses(edges), priors.kernel.tree.shares),
            Genes.of(len(design), squares + hidden, priors.variances),
            squares.new_tensor(priors.basis(centres(edges), len(design))),
        )

    @property
    def times(self) -> Floats:
        """The middle of each bin."""
        return centres(self.edges)

    def edges_for(self, state: State, priors: Priors) -> Floats:
        """Give a grid for other `priors`, fine enough for the posteriors under these profiles."""
        omega = state.log_variances[0, 1].exp().cpu().numpy()
        profiles = state.profiles[0].unflatten(0, (len(self.times), -1)).cpu().numpy()
        information = np.gradient(profiles, self.times, axis=0) ** 2 @ (1 / omega) @ priors.kernel.tree.shares
        edges = first_edges(priors.times, priors.kernel)
        return finer_edges(edges, np.interp(centres(edges), self.times, information), priors.times)

    def tally(self, state: State) -> Tally:
        """Place the cells under some profiles."""
        return Tally(centres(self.cells.edges)[None], self.cells.expect(state)[0])

    def regress(self, tally: Tally) -> tuple[State, Tensor]:
        """Fit profiles, and give their log posterior too."""
        n_lineages = self.cells.n_lineages
        times = tally.times.repeat_interleave(n_lineages, dim=1)
        basis = self.basis_at(times, torch.arange(times.shape[1], device=times.device) % n_lineages)
        regression = Regression.of_nodes(self.genes, basis, tally.totals[:, :, -1], tally.totals[:, :, :-1])
        log_variances = regression.most_probable()
        state = State(*regression.profiles(self.basis, log_variances), log_variances)
        return state, regression.score(log_variances).log_posterior.sum(dim=1)

    def basis_at(self, times: Tensor, lineages: Tensor) -> Tensor:
        """Interpolate the basis between the middles of the bins."""
        middles, n_lineages = centres(self.cells.edges), self.cells.n_lineages
        left = (torch.bucketize(times, middles) - 1).clamp(0, len(middles) - 2)
        fractions = ((times - middles[left]) / middles.diff()[left]).clamp(-1, 2)
        rows, nodes = torch.nn.functional.embedding, left * n_lineages + lineages
        return rows(nodes, self.basis).lerp_(rows(nodes + n_lineages, self.basis), fractions[..., None])
