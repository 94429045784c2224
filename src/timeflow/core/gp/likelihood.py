"""Pseudotimes, given the profiles: cells are independent, and a matrix product scores every node."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from timeflow.core.arrays import Floats, Ints
from timeflow.core.gp.grid import centres

_BLOCK_ENTRIES = 2**18  # A block's table stays in the processor's cache.
_FEWEST_ROWS = 64
_BITS = 1 / np.log(2)  # Tables are in bits, because exp2 is several times faster than exp.
_NEGLIGIBLE = -60.0  # Smaller log weights would turn into subnormal numbers, which are slow.
_DEGREES_OF_FREEDOM = 8
INTERVAL = (0.05, 0.95)


class State(NamedTuple):
    """A batch of fits: the profiles' mean and variance, batch × nodes × features, and log ψ and log ω."""

    profiles: Tensor
    uncertainty: Tensor
    log_variances: Tensor

    def take(self, members: list[int]) -> "State":
        """Choose, or repeat, members of the batch."""
        return State(*(part[members] for part in self))

    @property
    def coefficients(self) -> Tensor:
        """What gives a cell's log likelihood at each node, up to a constant, from its values and a 1."""
        precision = torch.exp(-self.log_variances[:, 1:]).to(self.profiles.dtype)
        offsets = (self.profiles.square() + self.uncertainty) @ precision.mT / -2
        return torch.cat([self.profiles * precision, offsets], dim=2).float()


class Block(NamedTuple):
    """Some consecutive cells, and the bins that their priors allow, also as nodes."""

    rows: slice
    bins: slice
    nodes: slice


@dataclass(frozen=True)
class Cells:
    """Cells, sorted by group, and the prior of each group on the nodes.

    A row of `design` holds a cell's centred values and a 1, all times the cell's own precision.
    """

    design: Tensor
    groups: Tensor
    edges: Tensor
    log_prior: Tensor
    first_bin: Ints
    last_bin: Ints

    @classmethod
    def of(cls, design: Tensor, groups: Ints, edges: Floats, masses: Floats, shares: Floats) -> Self:
        """Take the prior's `masses`, groups × bins, and the lineages' `shares`."""
        allowed = masses > 0
        first, last = allowed.argmax(axis=1), masses.shape[1] - 1 - allowed[:, ::-1].argmax(axis=1)
        grid = torch.as_tensor(edges, device=design.device)
        log_prior = grid.new_tensor(np.kron(masses, shares)).log2().float()
        return cls(design, torch.as_tensor(groups, device=design.device), grid, log_prior, first, last)

    @property
    def n_lineages(self) -> int:
        """The number of nodes in a bin."""
        return self.log_prior.shape[1] // (len(self.edges) - 1)

    def blocks(self, batch: int) -> list[Block]:
        """Split the cells so that a table for `batch` likelihoods is small."""
        width = self.n_lineages * (int((self.last_bin - self.first_bin).max()) + 1)
        height = max(_FEWEST_ROWS, _BLOCK_ENTRIES // (batch * width))
        starts = np.arange(0, len(self.design), height)
        stops = np.minimum(starts + height, len(self.design))
        blocks = []
        for start, stop, a, b in zip(
            starts, stops, self.groups[starts].tolist(), self.groups[stops - 1].tolist(), strict=True
        ):
            ends = np.array([self.first_bin[a : b + 1].min(), self.last_bin[a : b + 1].max() + 1])
            blocks.append(Block(slice(start, stop), slice(*ends), slice(*ends * self.n_lineages)))
        return blocks

    def tables(
        self, state: State, blocks: list[Block] | None = None
    ) -> Iterator[tuple[Block, Tensor, Tensor]]:
        """Yield each block's posterior weights, batch × cells × nodes, and the log of their unit."""
        coefficients = state.coefficients * _BITS
        for block in blocks or self.blocks(len(coefficients)):
            table = self.design[block.rows] @ coefficients[:, block.nodes].mT
            table += self.log_prior[:, block.nodes].index_select(0, self.groups[block.rows])
            unit = table.amax(dim=2, keepdim=True)
            yield block, table.sub_(unit).clamp_(min=_NEGLIGIBLE).exp2_(), unit / _BITS

    def expect(self, state: State, blocks: list[Block] | None = None) -> tuple[Tensor, Tensor]:
        """Give each node's expected sum of `design`, and the divergence of posterior from prior."""
        coefficients = state.coefficients
        totals = torch.zeros_like(coefficients, dtype=torch.float64)
        log_evidence = totals.new_zeros(len(totals))
        for block, weights, unit in self.tables(state, blocks):
            total = weights.sum(dim=2, keepdim=True)
            totals[:, block.nodes] += ((self.design[block.rows] / total).mT @ weights).mT
            log_evidence += (total.log() + unit).sum(dim=(1, 2), dtype=torch.float64)
        return totals, (totals * coefficients).sum(dim=(1, 2)) - log_evidence

    def reweigh(self, state: State) -> Tensor:
        """Give each cell the precision that Student's t noise expects of it, and return its squared misfit.

        Shallow and damaged cells are noisier than others, and would else bend the profiles towards them.
        """
        coefficients, precision = state.coefficients, torch.exp(-state.log_variances[:, 1]).float()
        misfits = self.design.new_empty(len(self.design))
        for block, weights, _ in self.tables(state):
            design = self.design[block.rows]
            design /= design[:, -1:].clone()
            fit = (weights @ coefficients[:, block.nodes] * design).sum(dim=2) / weights.sum(dim=2)
            misfit = misfits[block.rows] = (
                (precision @ design[:, :-1].square().T - 2 * fit).mean(dim=0).clamp(min=0)
            )
            design *= (_DEGREES_OF_FREEDOM + precision.shape[1]) / (_DEGREES_OF_FREEDOM + misfit[:, None])
        return misfits


def design_of(values: Floats, device: str | torch.device) -> Tensor:
    """Give cells equal precision."""
    return torch.nn.functional.pad(
        torch.as_tensor(values, dtype=torch.float32, device=device), (0, 1), value=1
    )


def margins(weights: Tensor, n_lineages: int) -> tuple[Tensor, Tensor]:
    """Turn weights, cells × nodes, into those of the bins, and the probabilities of the lineages."""
    if n_lineages == 1:
        return weights, torch.ones_like(weights[:, :1])
    by_node = weights.unflatten(1, (-1, n_lineages))
    return by_node.sum(dim=2), by_node.sum(dim=1) / weights.sum(dim=1, keepdim=True)


def cumulate(weights: Tensor) -> Tensor:
    """Turn weights into the probability of being below each bin's upper edge."""
    cdf = weights.cumsum(dim=-1)
    return cdf.div_(cdf[..., -1:].clone())


def quantiles(cdf: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Find the bin in which each level, in (0, 1), is reached, and how far into the bin."""
    bins = torch.searchsorted(cdf, levels)
    below, above = bin_levels(cdf, bins)
    return bins, (levels - below) / (above - below)


def bin_levels(cdf: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """Give the probability of being below the lower and the upper edge of some bins."""
    return cdf.gather(-1, (bins - 1).clamp(min=0)) * (bins > 0), cdf.gather(-1, bins)


def times_at(edges: Tensor, bins: Tensor, fractions: Tensor) -> Tensor:
    """Turn places in bins into pseudotimes."""
    return torch.lerp(edges[bins], edges[bins + 1], fractions.to(edges.dtype))


def summarise(weights: Tensor, cdf: Tensor, edges: Tensor) -> Tensor:
    """Give each cell's mean, standard deviation and 90% interval, cells × 4. Bins are uniform inside."""
    middles, widths = centres(edges), edges.diff()
    powers = torch.stack([torch.ones_like(middles), middles, middles.square() + widths.square() / 12], dim=1)
    total, first, second = (weights.double() @ powers).split(1, dim=1)
    mean = first / total
    interval = times_at(edges, *quantiles(cdf, cdf.new_tensor(INTERVAL).repeat(len(cdf), 1)))
    return torch.cat([mean, (second / total - mean.square()).clamp(min=0).sqrt(), interval], dim=1)
