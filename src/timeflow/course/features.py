"""Reduce the fitted genes to a few components, which favour those that change with time."""

import numpy as np

from timeflow.course.moments import CaptureMoments
from timeflow.numerics.arrays import EPSILON, Floats, Ints
from timeflow.numerics.pca import principal_axes

_MOST_COMPONENTS = 20
_CELLS_PER_COMPONENT = 3


def temporal_components(sample: Floats, moments: CaptureMoments, power: float = 0.5) -> Floats:
    """Give genes × components: the principal components of a centred `sample`, or the genes if they are few.

    A gene's weight is a `power` of the share of its variance that lies between captures, beyond chance.
    """
    n_cells, n_genes = sample.shape
    rank = max(1, min(_MOST_COMPONENTS, n_cells // _CELLS_PER_COMPONENT))
    if n_genes <= rank:
        return np.eye(n_genes)
    weights = _beyond_chance(moments.between / moments.variance, moments) ** power
    return weights[:, None] * principal_axes(sample * weights, rank)


def held_out_scores(cells: Floats, captures: Ints, moments: CaptureMoments, components: Floats) -> Floats:
    """Score each of all `cells` on :func:`temporal_components` as if it had not helped to find them.

    Among many genes and few cells, some differ between captures by chance. Plain scores would repeat each
    cell's capture from those, and pass it off as a measure of its time.
    """
    scores, n_cells, sizes = cells @ components, len(cells), moments.sizes[captures, None]
    if components.shape[0] == components.shape[1]:
        return scores
    apart = cells - (moments.means - moments.mean)[captures]
    within = n_cells * (moments.variance - moments.between) - apart**2 * sizes / np.maximum(sizes - 1, 1)
    total = n_cells * moments.variance - cells**2 * n_cells / (n_cells - 1)
    varies = total > EPSILON * moments.variance
    weighted = cells * varies * _beyond_chance(1 - within / np.where(varies, total, 1), moments)
    others = weighted @ (cells.T @ scores) - np.sum(weighted * cells, axis=1, keepdims=True) * scores
    return others / np.sum(scores**2, axis=0)


def _beyond_chance(shares: Floats, moments: CaptureMoments) -> Floats:
    return np.maximum(shares - (len(moments.sizes) - 1) / moments.sizes.sum(), EPSILON)
