"""Tell cells that could lie on a trajectory from one cloud of noise."""

import numpy as np

from timeflow.graph.index import Index
from timeflow.numerics.arrays import Floats
from timeflow.numerics.rows import shuffled_rows

_SAMPLE = 3_000
_ELONGATED = 2.5  # Times the variance that the first axis of a round cloud would have.
_CLOSER = 0.03  # Beyond sampling error, by how much neighbours must be closer than in shuffled data,
_FARTHER = 0.15  # or the farthest cells farther.


def has_structure(points: Floats) -> bool:
    """Tell whether the cloud has one long axis, or features that depend on each other.

    Shuffling each feature on its own keeps all histograms. If the features were independent, it changes
    neither the distances between neighbours nor those of the outermost cells from the middle.
    """
    sample = points[shuffled_rows(points, _SAMPLE)]
    sample = (sample - np.median(sample, axis=0))[:, np.ptp(sample, axis=0) > 0]
    n_cells, n_features = sample.shape
    if n_features < 2:
        return True
    variances = np.linalg.eigvalsh(np.cov(sample.T))
    # The Marchenko-Pastur law gives the greatest eigenvalue that sampling alone makes.
    by_chance = variances[:-1].mean() * (1 + (n_features / n_cells) ** 0.5) ** 2
    if variances[-1] > _ELONGATED * by_chance:
        return True
    spacing, reach = _shape(sample) / _shape(np.random.default_rng(0).permuted(sample, axis=0))
    error = n_cells**-0.5
    return bool(spacing < 1 - _CLOSER - error or reach > 1 + _FARTHER + 3 * error)


def _shape(points: Floats) -> Floats:
    spacing = Index(points).link(min(5, len(points) - 1)).distances.mean()
    return np.array([spacing, np.quantile(np.linalg.norm(points, axis=1), 0.997)]) + 1e-30
