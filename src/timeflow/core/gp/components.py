"""Reduce many genes to a few components, among which noise that genes share can be estimated."""

import numpy as np
from scipy import linalg

from timeflow.core.arrays import Floats
from timeflow.core.gp.moments import CaptureMoments

_MOST = 20
_CELLS_PER_COMPONENT = 3


def temporal_components(sample: Floats, moments: CaptureMoments, power: float = 0.5) -> Floats:
    """Give genes × components: the principal components of a centred `sample`, or the genes if they are few.

    A gene's weight is a `power` of the share of its variance that lies between captures, beyond chance.
    """
    n_cells, n_genes = sample.shape
    rank = max(1, min(_MOST, n_cells // _CELLS_PER_COMPONENT))
    if n_genes <= rank:
        return np.eye(n_genes)
    chance = (len(moments.sizes) - 1) / moments.sizes.sum()
    weights = np.maximum(moments.between / moments.variance - chance, 1e-6) ** power
    weighted = sample * weights
    narrow = weighted if n_genes < n_cells else weighted.T
    size = narrow.shape[1]
    vectors = linalg.eigh(narrow.T @ narrow, subset_by_index=(size - rank, size - 1))[1]
    return weights[:, None] * (vectors if n_genes < n_cells else np.linalg.qr(weighted.T @ vectors).Q)
