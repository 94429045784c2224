"""Estimate each batch's offset in each gene, whatever stages the batch holds.

To centre the batches, as ComBat does, also removes development if they differ in age. Each batch then lies
along a shifted copy of the trajectory, and its early cells pass for a lineage. Here the offsets are fitted
only within clusters of like cells. The cells are moved and clustered again, as in Harmony (Korsunsky et al.
2019), but a batch moves as a whole, so that nothing bends.
"""

import numpy as np
from scipy.sparse.linalg import svds

from timeflow.graph.index import group_means, kmeans, nearest_centre
from timeflow.graph.kmeans import spread_seeds
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.threads import one_blas_thread

_AXES, _CLUSTERED_AXES = 50, 15  # The first leaves room for the batches' own axes.
_CLUSTERS, _CELLS_PER_CLUSTER = 20, 30
_ROUNDS = 8
_CELLS, _LEAST_CELLS_PER_BATCH = 5_000, 500
_Z_LIMIT = 10


def fitted_rows(batch: Ints, rng: np.random.Generator) -> Ints:
    """Choose enough cells of each batch."""
    most = max(_CELLS // (batch.max() + 1), _LEAST_CELLS_PER_BATCH)
    return np.concatenate([rng.permutation(np.flatnonzero(batch == b))[:most] for b in np.unique(batch)])


@one_blas_thread()  # Threads change the rounding, and with it the clusters.
def batch_offsets(values: Floats, batch: Ints, rng: np.random.Generator) -> Floats:
    """Give batches × genes, which average to 0 over these cells. Batches are numbered from 0."""
    points = _components(values, rng)
    design = np.eye(batch.max() + 1)[batch]
    design -= design.mean(axis=0)
    n_clusters = int(np.clip(len(points) // _CELLS_PER_CLUSTER, 1, _CLUSTERS))
    estimator = np.linalg.pinv(design, 1e-9)  # Takes values to offsets.
    # Along a straight stretch, any shift fits. So the cells start unmoved along what varies within batches.
    moved = points @ _leading_axes(points - design @ (estimator @ points))
    for _ in range(_ROUNDS):
        cluster = _clusters(moved, n_clusters, rng)
        within = design - group_means(cluster, design)[cluster]
        # One cell's worth of doubt keeps a batch that shares no cluster centred.
        step = np.linalg.solve(within.T @ within + np.eye(design.shape[1]), within.T)
        estimator += step - (step @ design) @ estimator
        moved = points - design @ (estimator @ points)
        moved = moved @ _leading_axes(moved)
    offsets = estimator.astype(values.dtype) @ values
    return offsets - np.average(offsets, axis=0, weights=np.bincount(batch)).astype(values.dtype)


def _components(values: Floats, rng: np.random.Generator) -> Floats:
    spread = values.std(axis=0)
    scores = ((values - values.mean(axis=0)) / np.where(spread > 0, spread, 1)).clip(-_Z_LIMIT, _Z_LIMIT)
    if min(scores.shape) <= _AXES or not scores.any():
        return scores
    axes, sizes, _ = svds(scores, _AXES, v0=rng.standard_normal(min(scores.shape)))
    return axes * sizes


def _leading_axes(centred: Floats) -> Floats:
    return np.linalg.eigh(centred.T @ centred).eigenvectors[:, -_CLUSTERED_AXES:]


def _clusters(points: Floats, n_clusters: int, rng: np.random.Generator) -> Ints:
    points = points.astype(np.float32)
    centres = kmeans(points, spread_seeds(points, n_clusters, rng))
    return np.unique(nearest_centre(centres, points), return_inverse=True)[1]
