"""Group curves by their shape."""

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial import distance

from timeflow.core.arrays import Floats, Ints

_MOST_CLUSTERED = 2_000  # Ward's method needs all pairs.
_MOST_MODULES = 12
_NEARLY_AS_GOOD = 0.9  # The silhouette favours coarse cuts, so a finer one wins with this share of the best.


def standardised(curves: Floats) -> Floats:
    """Give each row a mean of 0 and a standard deviation of 1."""
    centred = curves - curves.mean(axis=1, keepdims=True)
    return centred / centred.std(axis=1, keepdims=True)


def find_modules(shapes: Floats, n_modules: int | None) -> tuple[Ints, Floats]:
    """Cluster standardised curves, the clearest first. Give their modules, and their correlations with those.

    The first curves are clustered by Ward's method, and each of the others joins the module most like it.
    """
    clearest = shapes[:_MOST_CLUSTERED]
    distances = distance.pdist(clearest)
    tree = hierarchy.ward(distances)
    sizes = [n_modules] if n_modules else range(2, max(min(_MOST_MODULES, len(clearest) - 1), 2) + 1)
    cuts = [hierarchy.fcluster(tree, size, "maxclust") - 1 for size in sizes]
    square = distance.squareform(distances)
    quality = np.array([_silhouette(square, cut) for cut in cuts])
    cut = cuts[np.flatnonzero(quality >= quality.max() - (1 - _NEARLY_AS_GOOD) * abs(quality.max()))[-1]]

    centres = standardised(np.eye(cut.max() + 1)[cut].T @ clearest)
    correlation = shapes @ centres.T / shapes.shape[1]
    module = np.r_[cut, correlation[len(cut) :].argmax(axis=1)]
    return module, correlation[np.arange(len(shapes)), module]


def _silhouette(distances: Floats, labels: Ints) -> float:
    """Give Rousseeuw's mean silhouette, without the second that importing scikit-learn takes."""
    members = labels[:, None] == np.arange(labels.max() + 1)
    sums, sizes = distances @ members, members.sum(axis=0)
    within = sums[members] / np.maximum(sizes[labels] - 1, 1)
    between = np.where(members, distances.max(), sums / sizes).min(axis=1)
    widths = (between - within) / np.maximum(np.maximum(within, between), np.finfo(float).tiny)
    return float(np.mean(widths * (sizes[labels] > 1)))
