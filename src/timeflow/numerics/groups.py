"""Counts, sums and means over groups of cells, such as bins of time, clusters or captures.

Groups are numbered from 0. Values are a vector, or a dense or sparse matrix with a row for each cell.
"""

import math
from typing import Any

import numpy as np
from scipy import linalg, sparse

from timeflow.numerics.arrays import Floats, Ints


def renumbered(groups: Ints) -> Ints:
    """Close the holes in the groups' numbers, and keep their order."""
    return (np.cumsum(np.bincount(groups) > 0) - 1)[groups]


def cross_counts(rows: Ints, columns: Ints, shape: tuple[int, int]) -> Ints:
    """Count the cells in each pair of groups. scipy's ``crosstab`` sorts them first, which is slow."""
    pairs = rows.astype(np.intp, copy=False) * shape[1] + columns
    return np.bincount(pairs.ravel(), minlength=math.prod(shape)).reshape(shape)


def indicator(groups: Ints, n_groups: int, weights: Floats | None = None) -> sparse.csc_array:
    """Lay the cells' weights out as groups × cells. A cell is in several groups if `groups` has columns."""
    weights = np.ones(groups.size, np.float32) if weights is None else weights
    starts = np.arange(len(groups) + 1) * math.prod(groups.shape[1:])
    return sparse.csc_array((weights, groups.ravel(), starts), (n_groups, len(groups)))


def group_sums(values: Any, groups: Ints, n_groups: int, weights: Floats | None = None) -> Floats:
    """Sum the rows of each group, to a dense matrix."""
    members = indicator(groups, n_groups, weights)
    return (members.tocsr() @ values).toarray() if sparse.issparse(values) else members @ values


def group_means(values: Any, groups: Ints, weights: Floats | Ints | None = None) -> Floats:
    """Average each group, none of which is empty. A matrix in single precision stays in it."""
    totals = np.bincount(groups, weights)
    if values.ndim == 1:
        return np.bincount(groups, values if weights is None else weights * values) / totals
    shares = (1 if weights is None else weights) / totals[groups]
    return group_sums(values, groups, len(totals), shares.astype(np.result_type(values.dtype, np.float32)))


def within_groups(values: Floats, groups: Ints, weights: Floats | Ints | None = None) -> Floats:
    """Subtract from each cell its group's mean."""
    return values - group_means(values, groups, weights)[groups]


def within_estimator(design: Floats, strata: Ints, weights: Floats | Ints, ridge: float = 0) -> Floats:
    """Give the matrix that takes values to the effects of the `design`, as seen within `strata` only.

    This is the fixed-effects estimator ``(X'WX + ridge · I)⁺ X'W``, where X is the design less its mean in
    each stratum. Of all effects that fit equally well, it gives those that move the cells least.
    """
    within, unit = within_groups(design, strata, weights), (weights @ design**2 + ridge) ** -0.5
    weighted, scale = within.T * weights, np.outer(unit, unit)
    gram = weighted @ within + ridge * np.eye(len(unit))
    return scale * linalg.pinvh(scale * gram, atol=1e-12) @ weighted
