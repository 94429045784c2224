"""Place cells on the curves of their lineages, with the times of their paths as the prior."""

import numpy as np

from timeflow.numerics.arrays import Floats
from timeflow.ordering.tree.consensus import ON_ROUTE
from timeflow.trajectory.model import Prior, Trajectory
from timeflow.trajectory.topology import Topology

_PRIOR_SD, _TRUNCATE = 0.06, 3  # How far the paths may be off, and how many times that at most.


def place_on_curves(
    points: Floats, prior: Floats, votes: Floats, topology: Topology
) -> tuple[Floats, Floats, Trajectory]:
    """Give each point's time and its standard deviation, from times on [0, 1] and points × lineages `votes`.

    The prior comes from these same values, so it must not narrow the interval, and its share of the precision
    is taken out again. However two estimates depend on each other, half of their summed precision is safe
    (covariance intersection; Julier and Uhlmann 1997), so no more than half is taken.
    """
    weights = np.where(votes >= ON_ROUTE * votes.max(axis=1, keepdims=True), votes, 0)
    weights /= weights.sum(axis=1, keepdims=True)
    trajectory = Trajectory.fit(points, prior, weights, topology)
    places = trajectory.place(points, Prior(prior, np.full(len(prior), _PRIOR_SD), weights, _TRUNCATE))
    of_prior = np.minimum((places.sd / _PRIOR_SD) ** 2, 0.5)
    return places.time, places.sd / np.sqrt(1 - of_prior), trajectory
