"""Group curves by their shape."""

import numpy as np
from scipy.cluster import hierarchy

from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.groups import group_means

_MOST_CLUSTERED = 2_000  # Ward's method needs all pairs.
# A module is split if that explains this share of all variance. A silhouette would stop at up and down.
_LEAST_EXPLAINED = 0.015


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
    n_modules = n_modules or 1 + np.sum(tree[:, 2] ** 2 / 2 >= _LEAST_EXPLAINED * clearest.size)
    cut = hierarchy.fcluster(tree, n_modules, "maxclust") - 1

    centres = standardised(group_means(clearest, cut))
    correlation = shapes @ centres.T / shapes.shape[1]
    module = np.r_[cut, correlation[len(cut) :].argmax(axis=1)]
    return module, correlation[np.arange(len(shapes)), module]
