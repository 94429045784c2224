"""k-means, seeded by k-means++ (Arthur and Vassilvitskii 2007).

Each seed is drawn with a chance of ``w d²``, for a point of weight w at the distance d from the nearest seed
so far. So a rare population gets more than its share. scikit-learn takes a second to import, and several
milliseconds to seed a few hundred points, which each tree of a forest does.
"""

import numpy as np

from timeflow.graph.index import lloyd, nearest_centre
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.groups import renumbered
from timeflow.numerics.threads import kernel


def kmeans(points: Floats, n_clusters: int, rng: np.random.Generator, *, shuffled: bool = False) -> Floats:
    """Find the centres of up to `n_clusters` clusters. Of `shuffled` points, the first is the first seed."""
    draws = np.r_[0, rng.random(n_clusters - 1)] if shuffled else rng.random(n_clusters)
    return lloyd(points, kmeans_seeds(points, draws))


def cluster_labels(centres: Floats, points: Floats) -> Ints:
    """Label each point by its nearest centre, leaving no label unused."""
    return renumbered(nearest_centre(centres, points))


def kmeans_seeds(points: Floats, draws: Floats, weights: Floats | None = None) -> Floats:
    """Choose a distinct point for each of the uniform `draws`, while there are any."""
    weights = np.ones(len(points)) if weights is None else weights.astype(float)
    seeds, squared = np.empty(len(draws), np.intp), np.full(len(points), np.inf)
    by_feature = np.array(points.T, float, order="C")
    n_drawn = _draw(by_feature, weights, draws, squared, np.cumsum(weights), seeds)
    return points[seeds[:n_drawn]]


@kernel
def _draw(
    by_feature: Floats, weights: Floats, draws: Floats, squared: Floats, odds: Floats, seeds: Ints
) -> int:
    """Fill in `seeds`, and count them. `squared` is each point's squared distance from the nearest."""
    for count in range(len(seeds)):
        if not odds[-1] > 0:
            return count
        seed = 0
        while odds[seed] < draws[count] * odds[-1]:
            seed += 1
        seeds[count] = seed
        for point in range(len(odds)):
            odds[point] = 0
        for feature in range(len(by_feature)):
            origin = by_feature[feature, seed]
            for point in range(len(odds)):
                offset = by_feature[feature, point] - origin
                odds[point] += offset * offset
        total = 0.0
        for point in range(len(odds)):
            squared[point] = min(squared[point], odds[point])
            odds[point] = total = total + squared[point] * weights[point]
    return len(seeds)
