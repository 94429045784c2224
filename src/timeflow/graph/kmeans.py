"""Cut the space of the cells into small regions by k-means, seeded as in Arthur and Vassilvitskii (2007).

scikit-learn's ``kmeans_plusplus`` takes several milliseconds for a few hundred points, and each tree of a
forest needs seeds of its own.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from timeflow.graph.index import kmeans
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.threads import kernel

N_KNOTS = 16
_KMEANS_CELLS = 8_000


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


@dataclass(frozen=True)
class Partition:
    """Cuts the space of the markers by the nearest of some `centres`, in units of each marker's range."""

    low: Floats
    span: Floats
    centres: Floats

    @classmethod
    def of(cls, cells: Floats, n_centres: int) -> Self:
        """Run k-means on `cells`, which must be in random order."""
        low, high = np.quantile(cells, [0.001, 0.999], axis=0).astype(np.float32)
        span = np.where(high > low, high - low, np.float32(1))
        points = ((cells[:_KMEANS_CELLS] - low) / span).clip(0, 1)
        return cls(low, span, kmeans(points, _spread_seeds(points, n_centres)))

    @property
    def knots(self) -> Floats:
        """Even steps through each marker's range, markers × knots."""
        return self.low[:, None] + self.span[:, None] * np.linspace(0, 1, N_KNOTS)

    def closeness(self, cells: Floats) -> Floats:
        """Give minus half the squared distance to each centre, up to a constant for each cell."""
        closeness = (cells - self.low) @ (self.centres / self.span).T
        closeness -= (self.centres**2).sum(axis=1) / 2
        return closeness

    def assign(self, cells: Floats) -> Ints:
        """Find each cell's nearest centre."""
        return self.closeness(cells).argmax(axis=1)


def _spread_seeds(points: Floats, n_seeds: int) -> Floats:
    """Choose seeds by k-means++ (Arthur and Vassilvitskii 2007), which finds rare populations too."""
    chosen, squares = [0], np.full(len(points), np.inf)
    for draw in np.random.default_rng(0).random(max(n_seeds - 1, 0)):
        offsets = points - points[chosen[-1]]
        squares = np.minimum(squares, np.einsum("ij,ij->i", offsets, offsets))
        reach = np.cumsum(squares)
        chosen.append(int(np.searchsorted(reach, draw * reach[-1])))
    return points[chosen]
