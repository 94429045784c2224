"""Weighted least squares at many points at once, each with weights of its own.

The tests of genes have many cells and share their weights, so one factorisation serves them all. Here the
samples are few, and no two points could share one.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import indicator

MIN_SAMPLES = 3


@dataclass(frozen=True)
class DesignMatrix:
    """Which samples are cases, and what else is allowed for.

    Each of the `blocks`, numbered from 0, has a mean of its own: they are pairs or batches, or all samples
    are one. They are absorbed, so they cost the same however many there are. `covariates` is samples ×
    columns, and with the blocks and the cases it has full rank.
    """

    is_case: Mask
    blocks: Ints
    covariates: Floats

    @classmethod
    def of(cls, is_case: Mask, factors: list[Ints], numbers: list[Floats]) -> "DesignMatrix":
        """Allow for categorical `factors` and for `numbers`, leaving out what the others imply."""
        levels = sorted((np.unique(codes, return_inverse=True)[1] for codes in factors), key=np.max)
        blocks = levels.pop() if levels else np.zeros(len(is_case), np.intp)
        columns = [codes[:, None] == np.arange(codes.max()) for codes in levels]
        scaled = [(values - values.mean()) / (values.std() or 1) for values in numbers]
        bare = cls(is_case, blocks, np.empty((len(is_case), 0)))
        if not (columns or scaled):
            return bare
        centred = bare.centred(np.column_stack([*columns, *scaled]).astype(float), np.ones((len(is_case), 1)))
        basis, sizes, _ = np.linalg.svd(centred, full_matrices=False)
        return cls(is_case, blocks, basis[:, sizes > 1e-8])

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
        cases = self.centred(self.is_case[:, None].astype(float), np.ones((len(self.is_case), 1)))
        left = cases - self.covariates @ (self.covariates.T @ cases)
        return float(np.mean(left**2) / (self.is_case.var() or 1))

    @property
    def confounded(self) -> bool:
        """Whether the blocks and covariates tell which samples are cases."""
        return self.tolerance < 1e-12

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
class LinearFit:
    """`effect` is cases minus controls at each point. The others are samples × points."""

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
    adjusted, (cases, influence) = remainder(values), with_dual(design.is_case.astype(float))
    effect = np.einsum("sp,sp->p", influence, adjusted)
    freedom = 1 - weights / design.block_sums(weights) - influence * cases
    for direction, dual in basis:
        freedom -= direction * dual
    parts = influence, adjusted, adjusted - effect * cases, np.maximum(freedom, 0)
    return LinearFit(effect.reshape(shape[1:]), *(part.reshape(shape) for part in parts))
