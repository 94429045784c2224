"""Seed k-means as k-means++ does (Arthur & Vassilvitskii 2007).

scikit-learn's ``kmeans_plusplus`` takes several milliseconds for a few hundred points, and each tree of a
forest needs seeds of its own.
"""

import numpy as np

from timeflow.core.arrays import Floats, Ints
from timeflow.core.threads import kernel


def spread_seeds(
    points: Floats, n_seeds: int, rng: np.random.Generator, weights: Floats | None = None
) -> Floats:
    """Draw distinct points, each likely far from those before. So a rare lineage gets more than its share."""
    weights = np.ones(len(points)) if weights is None else weights.astype(float)
    seeds, squared = np.empty(n_seeds, np.intp), np.full(len(points), np.inf)
    by_feature = np.array(points.T, float, order="C")
    return points[
        seeds[: _draw(by_feature, weights, rng.random(n_seeds), squared, np.cumsum(weights), seeds)]
    ]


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
