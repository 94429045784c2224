"""Pseudotimes, given the profiles: cells are independent, and a matrix product scores every bin."""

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
INTERVAL = (0.05, 0.95)


class Likelihood(NamedTuple):
    """A cell with values ``x`` has the log likelihood ``slopes @ x + offsets``, up to a constant.

    `slopes` is batch × bins × genes, and `offsets` is batch × bins.
    """

    slopes: Tensor
    offsets: Tensor

    @classmethod
    def of(
        cls,
        profiles: Tensor,
        log_variances: Tensor,
        uncertainty: Tensor | None = None,
        inverse_temperature: float = 1.0,
    ) -> Self:
        """Take known profiles, or their mean and, as `uncertainty`, their variance."""
        precision = inverse_temperature * torch.exp(-log_variances[:, 1:])
        squares = profiles.square() if uncertainty is None else profiles.square() + uncertainty
        return cls(profiles * precision, (squares @ precision.mT)[:, :, 0] / -2)


class Block(NamedTuple):
    """Some consecutive cells, and the bins that their priors allow."""

    rows: slice
    bins: slice


@dataclass(frozen=True)
class Cells:
    """Centred values, sorted by capture, and the prior of each capture on a grid."""

    values: Tensor
    captures: Tensor
    edges: Tensor
    log_prior: Tensor
    first_bin: Ints
    last_bin: Ints

    @classmethod
    def of(cls, values: Tensor, captures: Tensor, edges: Floats, masses: Floats) -> Self:
        """Take the prior's `masses`, captures × bins."""
        allowed = masses > 0
        first, last = allowed.argmax(axis=1), masses.shape[1] - 1 - allowed[:, ::-1].argmax(axis=1)
        grid = torch.as_tensor(edges, device=values.device)
        return cls(values, captures, grid, grid.new_tensor(masses).log2().float(), first, last)

    def blocks(self, batch: int) -> list[Block]:
        """Split the cells so that a table for `batch` likelihoods is small."""
        width = int((self.last_bin - self.first_bin).max()) + 1
        height = max(_FEWEST_ROWS, _BLOCK_ENTRIES // (batch * width))
        starts = np.arange(0, len(self.values), height)
        stops = np.minimum(starts + height, len(self.values))
        firsts, lasts = self.captures[starts].tolist(), self.captures[stops - 1].tolist()
        return [
            Block(
                slice(start, stop), slice(self.first_bin[a : b + 1].min(), self.last_bin[a : b + 1].max() + 1)
            )
            for start, stop, a, b in zip(starts, stops, firsts, lasts, strict=True)
        ]

    def tables(self, likelihood: Likelihood, blocks: list[Block]) -> Iterator[tuple[Block, Tensor, Tensor]]:
        """Yield each block's posterior weights, batch × cells × bins, and the log of their unit."""
        slopes, offsets = likelihood.slopes.float() * _BITS, likelihood.offsets.float() * _BITS
        for block in blocks:
            table = (offsets[:, None, block.bins] + self.log_prior[:, block.bins]).index_select(
                1, self.captures[block.rows]
            )
            table.baddbmm_(self.values[block.rows].expand(len(slopes), -1, -1), slopes[:, block.bins].mT)
            unit = table.amax(dim=2, keepdim=True)
            yield block, table.sub_(unit).clamp_(min=_NEGLIGIBLE).exp2_(), unit / _BITS

    def expect(self, likelihood: Likelihood, blocks: list[Block]) -> tuple[Tensor, Tensor, Tensor]:
        """Give each bin's expected count and summed values, and the divergence of posterior from prior."""
        counts, sums = torch.zeros_like(likelihood.offsets), torch.zeros_like(likelihood.slopes)
        log_evidence = counts.new_zeros(len(counts))
        for block, weights, unit in self.tables(likelihood, blocks):
            total = weights.sum(dim=2, keepdim=True)
            share = total.reciprocal()
            counts[:, block.bins] += (share.mT @ weights)[:, 0]
            sums[:, block.bins] += ((self.values[block.rows] * share).mT @ weights).mT
            log_evidence += (total.log() + unit).sum(dim=(1, 2), dtype=torch.float64)
        expected = (sums * likelihood.slopes).sum(dim=(1, 2)) + (counts * likelihood.offsets).sum(dim=1)
        return counts, sums, expected - log_evidence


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
