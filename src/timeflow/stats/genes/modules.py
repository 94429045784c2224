"""Group curves by their shape."""

import numpy as np
from scipy.cluster import hierarchy

from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.groups import group_means, renumbered

_MOST_CLUSTERED = 2_000  # Ward's method needs all pairs.
# A module is split if that explains this share of all variance. A silhouette would stop at up and down.
_LEAST_EXPLAINED = 0.015
FOLLOWS = 0.5**0.5  # With this correlation, a module explains half of a curve.
_LEADERS, _FEWEST = 50, 3


def standardised(curves: Floats) -> Floats:
    """Give each row a mean of 0 and a standard deviation of 1."""
    centred = curves - curves.mean(axis=1, keepdims=True)
    return centred / centred.std(axis=1, keepdims=True)


def find_modules(shapes: Floats, n_modules: int | None) -> tuple[Ints, Floats]:
    """Cluster standardised curves, the clearest first. Give their modules, and their correlations with those.

    The first curves are clustered by Ward's method, and each of the others joins the module most like it.
    """
    clearest = shapes[:_MOST_CLUSTERED]
    tree = hierarchy.ward(clearest)
    # Half the square of a merge's height is the sum of squares that undoing it explains.
    n_worthwhile = 1 + np.sum(tree[:, 2] ** 2 / 2 >= _LEAST_EXPLAINED * clearest.size)
    cut = hierarchy.fcluster(tree, n_modules or n_worthwhile, "maxclust") - 1

    centres = standardised(group_means(clearest, cut))
    correlation = shapes @ centres.T / shapes.shape[1]
    if n_modules:
        module = np.r_[cut, correlation[len(cut) :].argmax(axis=1)]
    else:
        correlation = _with_small_modules(shapes, correlation)
        module = correlation.argmax(axis=1)
    return renumbered(module), correlation[np.arange(len(shapes)), module]


def _with_small_modules(shapes: Floats, correlation: Floats) -> Floats:
    """Let each of the clearest curves that follows no module found one, with those that follow it better.

    Ward's method counts genes, and a rare fate has few, however much they change.
    """
    for leader, shape in enumerate(shapes[:_LEADERS]):
        best = correlation.max(axis=1)
        members = shapes @ shape / len(shape) > np.maximum(best, FOLLOWS)
        if best[leader] < FOLLOWS and members.sum() >= _FEWEST:
            centre = standardised(shapes[members].mean(axis=0, keepdims=True))
            correlation = np.c_[correlation, shapes @ centre.T / len(shape)]
    return correlation
