"""A quick map of any number of cells: t-SNE of some landmarks, with the others placed among them."""

import numpy as np
from sklearn.manifold import TSNE

from timeflow.graph.index import Index
from timeflow.numerics.arrays import Floats, Ints
from timeflow.trajectory.placement import choose_points

_LANDMARKS = 1_000  # A lineage of 1% gets some tens, and t-SNE takes about a second.
_PERPLEXITY, _ITERATIONS = 30, 400
_NEIGHBORS = 6


def cell_map(values: Floats, strata: Ints) -> Floats:
    """Give each cell two coordinates. Small `strata` get more than their share of the map."""
    landmarks = values[choose_points(values, strata, _LANDMARKS)]
    perplexity = min(_PERPLEXITY, (len(landmarks) - 1) / 3)
    # With one feature there is no second principal component to start from.
    start = "pca" if values.shape[1] > 1 else "random"
    tsne = TSNE(perplexity=perplexity, max_iter=_ITERATIONS, init=start, angle=0.7, random_state=0)
    places = tsne.fit_transform(landmarks)
    spacing = np.median(Index(places).search(places, _NEIGHBORS).distances[:, -1])
    found = Index(landmarks).search(values, _NEIGHBORS)
    nearest = places[found.indices[:, 0]]
    # Neighbours in another part of the map would drag a cell into the void between.
    offsets = places[found.indices] - nearest[:, None]
    weights = np.exp(-(offsets**2).sum(axis=2) / (4 * spacing) ** 2) / (found.distances + 1e-9) ** 2
    return nearest + np.einsum("ij,ijk->ik", weights / weights.sum(axis=1, keepdims=True), offsets)
