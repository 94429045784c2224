"""Score tests of many features on one design, by weighted least squares.

A count y with size factor s, mean μs and negative binomial dispersion α gives a rate y/s with variance
μ (1 + αμs) / s. So regressing rates with the weights s / (1 + αμs) is the quasi-likelihood score test of
that model, and needs only products of the sparse counts with the design. Other values have s = 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy import sparse, special, stats

from timeflow.core.arrays import Floats, Ints

_NEGLIGIBLE = 1e-9  # A share of variance that is only rounding.


@dataclass(frozen=True)
class Scores:
    """Each feature's fit. Rows are features."""

    z: Floats  # A z-score for each tested column, given the earlier ones. NaN if it adds nothing.
    coefficients: Floats  # of the tested columns
    precision_root: Floats  # features × columns × columns: takes `coefficients` to `z`
    null: Floats  # the coefficients of the nuisance columns alone
    error: Floats  # the standard error of the feature's mean

    @classmethod
    def gather(cls, parts: Sequence[Self], features: Sequence[Ints]) -> Self:
        """Join the fits of blocks of features, in the order of the features."""
        order = np.argsort(np.concatenate(features))
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts])[order] for f in fields(cls)))


def regress(values: Any, sizes: Floats, weights: Floats, nuisance: Floats, tested: Floats) -> Scores:
    """Regress ``values / sizes``, cells × features, on the `tested` columns, given the `nuisance` columns."""
    root = np.sqrt(weights)[:, None]
    known, to_null = orthonormal(root * nuisance)
    tested = root * tested
    new, to_coefficients = _in_turn(tested - known @ (known.T @ tested), np.sum(tested**2, axis=0))
    leverage = np.sum(new**2, axis=1, keepdims=True)
    leverage /= max(leverage.sum(), _NEGLIGIBLE)

    scale = root / sizes[:, None]
    products = values.T @ (scale * np.hstack([new, known, leverage * known]))
    scores, fitted, leveraged = np.split(products, np.cumsum([new.shape[1], known.shape[1]]), axis=1)
    total, local = (squared(values).T @ (scale**2 * np.hstack([np.ones_like(leverage), leverage]))).T
    pooled = (total - np.sum(fitted**2, axis=1)) / max(len(weights) - known.shape[1], 1)
    # A few counts in a few influential cells are no evidence, so the scatter there counts if it is greater.
    local = local + np.sum(fitted * (fitted @ (known.T @ (leverage * known)) - 2 * leveraged), axis=1)
    varies = pooled > _NEGLIGIBLE * total / len(weights)
    scatter = np.sqrt(np.where(varies, np.maximum(pooled, local), np.inf))[:, None]
    return Scores(
        z=np.where(new.any(axis=0), scores / scatter, np.nan),
        coefficients=scores @ to_coefficients.T * varies[:, None],
        precision_root=(new.T @ tested) / scatter[:, :, None],
        null=fitted @ to_null.T,
        error=np.sqrt(np.maximum(pooled, 0) / weights.sum()),
    )


def smooth_test(z: Floats) -> Floats:
    """Test the first 1, 3 and 6 or more scores together, and combine the tests by Simes's rule.

    With columns from coarse to fine this is Neyman's smooth test, at an order that suits each feature.
    """
    z = z[:, ~np.isnan(z).all(axis=0)]
    if not z.shape[1]:
        return np.full(len(z), np.nan)
    orders = np.unique(np.minimum([1, 3, z.shape[1]], z.shape[1]))
    p = np.sort(special.chdtrc(orders, np.cumsum(z**2, axis=1)[:, orders - 1]), axis=1)
    return (p * len(orders) / np.arange(1, len(orders) + 1)).min(axis=1)


def false_discovery_rates(p: Floats) -> Floats:
    """Adjust all p-values together, by Benjamini and Hochberg's rule. NaN is no test."""
    adjusted, tested = np.full(p.shape, np.nan), ~np.isnan(p)
    adjusted[tested] = stats.false_discovery_control(p[tested])
    return adjusted


def orthonormal(columns: Floats) -> tuple[Floats, Floats]:
    """Give an orthonormal basis of the columns, and the matrix that takes them there."""
    gram = columns.T @ columns
    length = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    variance, axes = np.linalg.eigh(gram / np.outer(length, length))
    kept = variance > _NEGLIGIBLE
    change = axes[:, kept] / np.sqrt(variance[kept]) / length[:, None]
    return columns @ change, change


def squared(values: Any) -> Any:
    """Square a dense or sparse matrix."""
    return values.power(2) if sparse.issparse(values) else values**2


def _in_turn(columns: Floats, whole: Floats) -> tuple[Floats, Floats]:
    """Do as `orthonormal` by Gram-Schmidt, which keeps the order. Columns that add nothing become zero."""
    gram, change = columns.T @ columns, np.zeros((len(whole), len(whole)))
    for column, unit in enumerate(np.eye(len(whole))):
        rest = unit - change @ (change.T @ gram[column])
        if (variance := rest @ gram @ rest) > _NEGLIGIBLE * whole[column]:
            change[:, column] = rest / np.sqrt(variance)
    return columns @ change, change
