"""Recognise cells that form only separate clusters, which any tree would join but no trajectory does."""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from timeflow.core.arrays import Floats, Ints
from timeflow.core.graph.index import group_means
from timeflow.core.lineages.skeleton import CLEAR, VOID, Skeleton
from timeflow.core.lineages.states import States
from timeflow.core.structure import has_structure


def separate_clusters(tree: Skeleton, states: States, values: Floats) -> Ints | None:
    """Give each state's cluster, counted from the root's, if nothing tells of a path through them.

    A path shows in cells between the clusters, in a gradient within one, or in their lying in rows.
    """
    count, of_population = connected_components(tree.populations.connectivity > VOID)
    if count < 3:
        return None
    of_state = of_population[tree.populations.of_state]
    of_cell = of_state[states.of_cell]
    centres = group_means(of_cell, values)
    order = np.argsort(np.linalg.norm(centres - centres[of_population[tree.is_root][0]], axis=1))
    distances = cdist(centres[order], centres[order])
    in_row = [distances[0, i] > CLEAR * distances[1:i, i].min() for i in range(2, count)]
    largest_first = np.argsort(-np.bincount(of_cell))
    if np.mean(in_row) > 0.5 or any(has_structure(values[of_cell == i]) for i in largest_first):
        return None
    return np.argsort(order)[of_state]
