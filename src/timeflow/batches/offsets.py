"""Estimate each batch's offset in each gene, whatever stages the batch holds.

To centre the batches, as ComBat does, also removes development if they differ in age. Each batch then lies
along a shifted copy of the trajectory, and its early cells pass for a lineage. Here the offsets are fitted
only within clusters of like cells. The cells are moved and clustered again, as in Harmony (Korsunsky et al.
2019), but a batch moves as a whole, so that nothing bends. In each round, the model is

    value = mean of the cell's cluster + offset of its batch + noise.

Genes are too noisy for the quantiles that align a panel's staining.
"""

import numpy as np

from timeflow.graph.kmeans import cluster_labels, kmeans
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.groups import within_estimator
from timeflow.numerics.pca import principal_axes
from timeflow.numerics.threads import one_blas_thread

_AXES, _CLUSTERED_AXES = 50, 15  # The first leaves room for the batches' own axes.
_CLUSTERS, _CELLS_PER_CLUSTER = 20, 30
_ROUNDS, _POWER_STEPS = 8, 7
_CELLS, _LEAST_CELLS_PER_BATCH = 5_000, 500
_Z_LIMIT = 10


def fitted_rows(batch: Ints, rng: np.random.Generator) -> Ints:
    """Choose enough cells of each batch."""
    most = max(_CELLS // (batch.max() + 1), _LEAST_CELLS_PER_BATCH)
    return np.concatenate([rng.permutation(np.flatnonzero(batch == b))[:most] for b in np.unique(batch)])


@one_blas_thread()  # Threads change the rounding, and with it the clusters.
def batch_offsets(values: Floats, batch: Ints, rng: np.random.Generator) -> Floats:
    """Give batches × genes, which average to 0 over these cells. Batches are numbered from 0."""
    points = _components(values)
    design = np.eye(batch.max() + 1)[batch]
    design -= design.mean(axis=0)
    n_clusters = int(np.clip(len(points) // _CELLS_PER_CLUSTER, 1, _CLUSTERS))
    estimator = np.linalg.pinv(design, 1e-9)  # Takes values to offsets.
    # Along a straight stretch, any shift fits. So the cells start unmoved along what varies within batches.
    moved = points @ principal_axes(points - design @ (estimator @ points), _CLUSTERED_AXES)
    for _ in range(_ROUNDS):
        cluster = cluster_labels(kmeans(moved, n_clusters, rng), moved)
        # A ridge of one cell's worth keeps a batch that shares no cluster centred.
        step = within_estimator(design, cluster, np.ones(len(design)), ridge=1)
        estimator += step - (step @ design) @ estimator
        moved = points - design @ (estimator @ points)
        moved = moved @ principal_axes(moved, _CLUSTERED_AXES)
    offsets = estimator.astype(values.dtype) @ values
    return offsets - np.average(offsets, axis=0, weights=np.bincount(batch)).astype(values.dtype)


def _components(values: Floats) -> Floats:
    spread = values.std(axis=0)
    scores = ((values - values.mean(axis=0)) / np.where(spread > 0, spread, 1)).clip(-_Z_LIMIT, _Z_LIMIT)
    scores = scores.take(np.argsort(-spread, kind="stable"), axis=1)
    return scores @ principal_axes(scores, _AXES, power_steps=_POWER_STEPS)
