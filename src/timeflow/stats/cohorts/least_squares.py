"""Weighted least squares at many points at once, each with weights of its own.

The tests of genes have many cells and share their weights, so one factorisation serves them all. Here the
samples are few, and no two points could share one.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import indicator

MIN_SAMPLES = 3


@dataclass(frozen=True)
class DesignMatrix:
    """The column that is `tested`, such as 1 for cases or a dose, and what else is allowed for.

    Each of the `blocks`, numbered from 0, has a mean of its own: they are subjects or batches, or all samples
    are one. They are absorbed, so they cost the same however many there are. `covariates` is samples ×
    columns, and with the blocks and the tested column it has full rank.

    `arms` are 0 for controls or low doses and 1 for the others. A second condition adds 0 or 2.
    """

    tested: Floats
    arms: Ints
    blocks: Ints
    covariates: Floats

    @classmethod
    def of(
        cls, tested: Floats | Mask, factors: list[Ints], numbers: list[Floats], arms: Ints | None = None
    ) -> "DesignMatrix":
        """Allow for categorical `factors` and for `numbers`, leaving out what the others imply."""
        levels = sorted((np.unique(codes, return_inverse=True)[1] for codes in factors), key=np.max)
        blocks = levels.pop() if levels else np.zeros(len(tested), np.intp)
        columns = [codes[:, None] == np.arange(codes.max()) for codes in levels]
        scaled = [(values - values.mean()) / values.std() for values in numbers if np.ptp(values)]
        arms = (tested > tested.mean()).astype(np.intp) if arms is None else arms
        bare = cls(tested.astype(float), arms, blocks, np.empty((len(tested), 0)))
        if not (columns or scaled):
            return bare
        basis, sizes, _ = np.linalg.svd(bare.unexplained(np.column_stack([*columns, *scaled])), False)
        return replace(bare, covariates=basis[:, sizes > 1e-8])

    @property
    def is_case(self) -> Mask:
        """The side of the first condition on which each sample lies."""
        return self.arms % 2 == 1

    @property
    def freedom(self) -> int:
        """The residual degrees of freedom."""
        return len(self.is_case) - (int(self.blocks.max()) + 1) - self.covariates.shape[1] - 1

    @property
    def testable(self) -> bool:
        """Whether there are samples enough to tell how much they vary."""
        return self.freedom >= 2 and max(self.is_case.sum(), (~self.is_case).sum()) >= MIN_SAMPLES

    @property
    def tolerance(self) -> float:
        """The share of the condition's variance that the blocks and covariates leave unexplained."""
        left = self.unexplained(self.tested[:, None])
        return float(np.mean(left**2) / self.tested.var()) if np.ptp(self.tested) else 0.0

    @property
    def confounded(self) -> bool:
        """Whether the blocks and covariates tell which samples are cases."""
        return self.tolerance < 1e-12

    def unexplained(self, values: Floats) -> Floats:
        """Take the blocks and covariates out of samples × points, with equal weights."""
        centred = self.centred(values, np.ones((len(values), 1)))
        return centred - self.covariates @ (self.covariates.T @ centred)

    def centred(self, values: Floats, weights: Floats) -> Floats:
        """Take each block's weighted mean out of samples × points."""
        return values - self.block_sums(weights * values) / self.block_sums(weights)

    def block_sums(self, values: Floats) -> Floats:
        """Give each sample the sum over its block."""
        return (self._members @ values)[self.blocks] if self.blocks.any() else values.sum(axis=0)

    @cached_property
    def _members(self) -> sparse.csr_array:
        return indicator(self.blocks, self.blocks.max() + 1).astype(float).tocsr()


@dataclass(frozen=True)
class Layout:
    """A `design` whose rows are units: means of some samples of one subject, with these `weights`."""

    design: DesignMatrix
    units: Ints  # each sample's row in the design, numbered in the order in which they first appear
    weights: Floats

    @classmethod
    def of_samples(cls, design: DesignMatrix) -> "Layout":
        """Make each sample a unit."""
        return cls(design, np.arange(len(design.arms)), np.ones(len(design.arms)))


@dataclass(frozen=True)
class LinearFit:
    """`effect` is the slope on the tested column at each point. The others are samples × points."""

    effect: Floats
    influence: Floats  # The effect is the sum of the values times these.
    adjusted: Floats  # The values without the blocks and covariates, but with the effect.
    residuals: Floats
    freedom: Floats  # 1 − leverage: each sample's part of the residual degrees of freedom


def fit(design: DesignMatrix, values: Floats, weights: Floats) -> LinearFit:
    """Fit samples × anything, by Gram–Schmidt in the inner product that the `weights` make."""
    shape = values.shape
    values, weights = values.reshape(len(values), -1), weights.reshape(len(values), -1)
    basis: list[tuple[Floats, Floats]] = []

    def remainder(column: Floats) -> Floats:
        column = design.centred(column, weights)
        for direction, dual in basis:
            column -= direction * np.einsum("sp,sp->p", dual, column)
        return column

    def with_dual(column: Floats) -> tuple[Floats, Floats]:
        direction = remainder(column[:, None])
        weighted = weights * direction
        return direction, weighted / np.einsum("sp,sp->p", weighted, direction)

    for covariate in design.covariates.T:
        basis.append(with_dual(covariate))
    adjusted, (cases, influence) = remainder(values), with_dual(design.tested)
    effect = np.einsum("sp,sp->p", influence, adjusted)
    freedom = 1 - weights / design.block_sums(weights) - influence * cases
    for direction, dual in basis:
        freedom -= direction * dual
    parts = influence, adjusted, adjusted - effect * cases, np.maximum(freedom, 0)
    return LinearFit(effect.reshape(shape[1:]), *(part.reshape(shape) for part in parts))
