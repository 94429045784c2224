"""For many features: a flow on the leading principal components, times a round Gaussian on the rest.

A flow's cost grows with the cube of its features, and past the first few dozen it finds little but noise.
"""

import math

import numpy as np

from timeflow.numerics.arrays import Floats
from timeflow.ordering.density.flows import Weights

MOST_FEATURES = 100
AXES, _SPREADS = "subspace.axes", "subspace.spreads"
_N_AXES = 50
_CELLS_PER_AXIS = 4  # With fewer, the axes would hold these cells and no others.
_LEAST_SPREAD = 1e-3


def fit_subspace(cells: Floats) -> Weights:
    """Find the axes of standardised cells, the spread along each, and last that in all other directions."""
    from sklearn.utils.extmath import randomized_svd

    cells = cells.clip(*np.quantile(cells, [1e-4, 1 - 1e-4]).tolist())
    n_axes = min(_N_AXES, max(2, len(cells) // _CELLS_PER_AXIS))
    axes = randomized_svd(cells, n_axes, n_iter=2, random_state=0)[2].T
    scores, rest = _split(axes, cells)
    variances = np.append(np.square(scores).mean(axis=0), rest.mean() / (len(axes) - n_axes))
    return {AXES: np.ascontiguousarray(axes), _SPREADS: np.sqrt(variances).clip(min=_LEAST_SPREAD)}


def reduced(weights: Weights, cells: Floats) -> tuple[Floats, Floats]:
    """Give what the flow sees of standardised cells, and what to add to its log density of each."""
    if AXES not in weights:
        return cells, np.zeros(len(cells))
    scores, rest = _split(weights[AXES], cells)
    spreads, spread = weights[_SPREADS][:-1], float(weights[_SPREADS][-1])
    log_volume = np.log(spreads).sum() + (cells.shape[1] - len(spreads)) * math.log(spread * math.tau**0.5)
    return scores / spreads, -0.5 * rest / spread**2 - log_volume


def _split(axes: Floats, cells: Floats) -> tuple[Floats, Floats]:
    """Give the cells' places on the axes, and their squared distances from them."""
    scores = cells @ axes
    rest = cells - scores @ axes.T
    return scores, np.vecdot(rest, rest)
