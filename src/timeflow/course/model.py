"""The model on one grid: pseudotimes given the profiles, and profiles given the pseudotimes.

This is the model of Reid and Wernisch (2016): a cell's τ has the prior of its capture, and each gene is a
Gaussian process in τ. A node is one bin of τ on one lineage.

A gene's centred values are ``y = Φ w + noise``, with weights ``w ~ N(0, ψ I)`` and noise of variance ω.
In the eigenvectors of ``ΦᵀΦ`` the weights are independent for any ψ and ω, so one small
eigendecomposition serves every gene. The first axis of each tensor is a batch of chains, starts or
draws. `log_variances` is batch × 2 × genes: log ψ, then log ω.

`GroupedCells` solves what :meth:`timeflow.trajectory.model.Trajectory.place` does. It stands apart because a
fit places the same cells hundreds of times, for a batch of starts or chains and on any device, and needs
their sums at each node.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from timeflow.course.placement import INTERVAL, robust_precision
from timeflow.course.priors import Priors, VariancePrior, centres, finer_edges, first_edges
from timeflow.numerics.arrays import Floats, Ints

_BLOCK_ENTRIES = 2**18  # A block's table stays in the processor's cache.
_FEWEST_ROWS = 64
_BITS = 1 / np.log(2)  # Tables are in bits, because exp2 is several times faster than exp.
_NEGLIGIBLE = -60.0  # Smaller log weights would turn into subnormal numbers, which are slow.

_LONGEST_STEP, _SETTLED, _MOST_STEPS = 1.5, 0.01, 40
_LEAST_NOISE = 1e-5  # As a share of a gene's variance. Below it, single precision cannot place cells.


class State(NamedTuple):
    """A batch of fits: the profiles' mean and variance, batch × nodes × features, and log ψ and log ω."""

    profiles: Tensor
    uncertainty: Tensor
    log_variances: Tensor

    def take(self, members: list[int]) -> "State":
        """Choose, or repeat, members of the batch."""
        return State(*(part[members] for part in self))

    @property
    def penalty(self) -> Tensor:
        """What the `uncertainty` costs a cell, as a squared distance: ``ω log(1 + uncertainty / ω)``."""
        omega = self.log_variances[:, 1:].exp().to(self.profiles.dtype)
        return omega * (self.uncertainty / omega).log1p()

    @property
    def coefficients(self) -> Tensor:
        """What gives a cell's log likelihood at each node, up to a constant, from its values and a 1."""
        precision = torch.exp(-self.log_variances[:, 1:]).to(self.profiles.dtype)
        offsets = (self.profiles.square() + self.penalty) @ precision.mT / -2
        return torch.cat([self.profiles * precision, offsets], dim=2).float()


class Block(NamedTuple):
    """Some consecutive cells, and the bins that their priors allow, also as nodes."""

    rows: slice
    bins: slice
    nodes: slice


@dataclass(frozen=True)
class GroupedCells:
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
        blocks = []
        for start in range(0, len(self.design), height):
            stop = min(start + height, len(self.design))
            a, b = self.groups[[start, stop - 1]].tolist()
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

    def marginals(self, block: Block, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Turn a block's weights, cells × nodes, into a summary, fates, and the distribution function of τ.

        The summary is each cell's mean, standard deviation and 90% interval. Bins are uniform inside.
        """
        fates = torch.ones_like(weights[:, :1])
        if self.n_lineages > 1:
            by_node = weights.unflatten(1, (-1, self.n_lineages))
            weights, fates = by_node.sum(dim=2), by_node.sum(dim=1) / weights.sum(dim=1, keepdim=True)
        cdf, middles, widths = (
            cumulate(weights),
            centres(self.edges)[block.bins],
            self.edges.diff()[block.bins],
        )
        powers = torch.stack(
            [torch.ones_like(middles), middles, middles.square() + widths.square() / 12], dim=1
        )
        total, first, second = (weights.double() @ powers).split(1, dim=1)
        mean, levels = first / total, cdf.new_tensor(INTERVAL).repeat(len(cdf), 1)
        interval = times_at(self.edges[block.bins.start :], *quantiles(cdf, levels))
        summary = torch.cat([mean, (second / total - mean.square()).clamp(min=0).sqrt(), interval], dim=1)
        return summary, fates, cdf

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

    def likelihood(self, state: State) -> Floats:
        """Give each cell's likelihood of each bin, over that of all, under one fit. It is 0 off its prior."""
        log_prior = self.log_prior.unflatten(1, (-1, self.n_lineages))
        masses, table = (
            log_prior.exp2().sum(dim=2),
            self.design.new_zeros(len(self.design), log_prior.shape[1]),
        )
        for block, weights, _ in self.tables(state):
            table[block.rows, block.bins] = weights[0].unflatten(1, (-1, self.n_lineages)).sum(dim=2)
        table /= table.sum(dim=1, keepdim=True) * masses.where(masses > 0, torch.inf)[self.groups]
        return table.cpu().numpy()

    def misfits(self, state: State) -> Tensor:
        """Give each cell's expected squared distance from the profiles, in units of the noise."""
        coefficients, precision = state.coefficients, torch.exp(-state.log_variances[:, 1]).float()
        misfits = self.design.new_empty(len(self.design))
        for block, weights, _ in self.tables(state):
            design = self.design[block.rows] / self.design[block.rows, -1:]
            fit = (weights @ coefficients[:, block.nodes] * design).sum(dim=2) / weights.sum(dim=2)
            misfits[block.rows] = (precision @ design[:, :-1].square().T - 2 * fit).mean(dim=0)
        return misfits.clamp(min=0)

    def reweigh(self, state: State) -> Tensor:
        """Give each cell its :func:`robust_precision`, and return the :meth:`misfits`."""
        misfits = self.misfits(state)
        precision = robust_precision(misfits[:, None], self.design.shape[1] - 1)
        self.design.mul_(precision / self.design[:, -1:])
        return misfits


def design_of(values: Floats, device: str | torch.device) -> Tensor:
    """Give cells equal precision."""
    return torch.nn.functional.pad(
        torch.as_tensor(values, dtype=torch.float32, device=device), (0, 1), value=1
    )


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


@dataclass(frozen=True)
class Genes:
    """What the regression needs to know of the genes, wherever the cells are."""

    n_cells: int
    squares: Tensor
    prior_mean: Tensor
    prior_precision: Tensor

    @classmethod
    def of(cls, n_cells: int, squares: Tensor, prior: VariancePrior) -> Self:
        """Take each gene's sum of squared centred values."""
        mean, precision = squares.new_tensor(prior.mean), squares.new_tensor(prior.sd**-2)
        return cls(n_cells, squares * (1 + _LEAST_NOISE), mean[:, None], precision[:, None])


class NewtonStep(NamedTuple):
    """Each gene's log posterior, and a Newton step for its `log_variances` with the curvature behind it."""

    log_posterior: Tensor
    step: Tensor
    curvature: Tensor


class Regression:
    """Bayesian linear regression, for ``gram = ΦᵀΦ`` and ``products = Φᵀy``, or for their expectations.

    Unlike the regressions of :mod:`timeflow.stats`, it has a prior, and runs on batches of tensors.
    """

    def __init__(self, genes: Genes, gram: Tensor, products: Tensor) -> None:
        self.genes = genes
        eigenvalues, self.rotation = torch.linalg.eigh(gram)
        self._eigenvalues = eigenvalues.clamp(min=0)[:, :, None]
        self._products = self.rotation.mT @ products

    @classmethod
    def of_nodes(cls, genes: Genes, basis: Tensor, totals: Tensor) -> Self:
        """Regress on batch × nodes × `totals`: the cells' summed values, and last their number."""
        return cls(genes, basis.mT @ (totals[:, :, -1:] * basis), basis.mT @ totals[:, :, :-1])

    def most_probable(self, start: Tensor | None = None) -> Tensor:
        """Find log ψ and log ω by Newton's method."""
        start = (self.genes.squares / self.genes.n_cells).log() if start is None else start
        log_variances = start.expand(len(self.rotation), 2, -1)
        for _ in range(_MOST_STEPS):
            step = self.score(log_variances).step
            log_variances = log_variances + step
            if step.abs().max() < _SETTLED:
                break
        return log_variances

    def weights(self, log_variances: Tensor) -> tuple[Tensor, Tensor]:
        """Give the posterior mean and variance of the weights of ``basis @ rotation``."""
        psi, omega = log_variances.exp().split(1, dim=1)
        precision = self._eigenvalues + omega / psi
        return self._products / precision, omega / precision

    def profiles(self, basis: Tensor, log_variances: Tensor) -> tuple[Tensor, Tensor]:
        """Give the posterior mean and variance of the centred profiles, batch × times × genes."""
        mean, variance = self.weights(log_variances)
        rotated = basis @ self.rotation
        return rotated @ mean, rotated.square() @ variance

    def score(self, log_variances: Tensor) -> NewtonStep:
        """Score ψ and ω with the profiles integrated out. The prior's constant is left out."""
        n_cells = self.genes.n_cells
        psi, omega = log_variances.exp().split(1, dim=1)
        mean, variance = self.weights(log_variances)
        shrinkage = variance / psi
        determined = 1 - shrinkage
        sizes = mean.square() / psi
        misfit = (self.genes.squares - (mean * self._products).sum(dim=1)) / omega[:, 0]
        log_determinant = n_cells * log_variances[:, 1] - shrinkage.log().sum(dim=1)
        log_likelihood = -0.5 * (misfit + log_determinant + n_cells * math.log(2 * math.pi))

        size, freedom = sizes.sum(dim=1), determined.sum(dim=1)
        residual, left = misfit - size, n_cells - freedom
        gradient = torch.stack([size - freedom, residual - left], dim=1) / 2
        # Close to the observed information, but never negative.
        information = (
            torch.stack([(determined * (sizes + shrinkage)).sum(dim=1), (residual + left) / 2], dim=1) / 2
        )
        offset = log_variances - self.genes.prior_mean
        prior_gradient = offset * self.genes.prior_precision
        curvature = information + self.genes.prior_precision
        step = ((gradient - prior_gradient) / curvature).clamp(-_LONGEST_STEP, _LONGEST_STEP)
        return NewtonStep(log_likelihood - (offset * prior_gradient).sum(dim=1) / 2, step, curvature)


class NodeSums(NamedTuple):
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
    cells: GroupedCells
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
            GroupedCells.of(design, groups, edges, priors.times.masses(edges), priors.shares),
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
        information = np.gradient(profiles, self.times, axis=0) ** 2 @ (1 / omega) @ priors.shares
        edges = first_edges(priors.times, priors.kernel)
        return finer_edges(edges, np.interp(centres(edges), self.times, information), priors.times)

    def node_sums(self, state: State) -> NodeSums:
        """Place the cells under some profiles."""
        return NodeSums(centres(self.cells.edges)[None], self.cells.expect(state)[0])

    def fit_at(self, times: Floats, fates: Floats) -> State:
        """Fit profiles to the cells at these times, batch × cells."""
        return self.regress(NodeSums.of_cells(self.cells.design, times, fates))[0]

    def regress(self, node_sums: NodeSums, start: Tensor | None = None) -> tuple[State, Tensor]:
        """Fit profiles, and give their log posterior too."""
        n_lineages = self.cells.n_lineages
        times = node_sums.times.repeat_interleave(n_lineages, dim=1)
        basis = self.basis_at(times, torch.arange(times.shape[1], device=times.device) % n_lineages)
        regression = Regression.of_nodes(self.genes, basis, node_sums.totals)
        log_variances = regression.most_probable(start)
        state = State(*regression.profiles(self.basis, log_variances), log_variances)
        return state, regression.score(log_variances).log_posterior.sum(dim=1)

    def basis_at(self, times: Tensor, lineages: Tensor) -> Tensor:
        """Interpolate the basis between the middles of the bins."""
        middles, n_lineages = centres(self.cells.edges), self.cells.n_lineages
        left = (torch.bucketize(times, middles) - 1).clamp(0, len(middles) - 2)
        fractions = ((times - middles[left]) / middles.diff()[left]).clamp(-1, 2)
        rows, nodes = torch.nn.functional.embedding, left * n_lineages + lineages
        return rows(nodes, self.basis).lerp_(rows(nodes + n_lineages, self.basis), fractions[..., None])
