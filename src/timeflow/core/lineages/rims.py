"""Tell a lineage from the rim of a cloud that is wider in one direction than in the others.

Sequencing depth or cell size spreads a path into a ribbon. Its rims lie beyond the average noise, but not
beyond the scatter that all other stretches have in that direction, and they are no later than its middle.
"""

from dataclasses import replace

import numpy as np

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.lineages.forest import PrunedTree
from timeflow.core.lineages.pruning import PROMINENT
from timeflow.core.lineages.skeleton import Skeleton
from timeflow.core.lineages.states import States

_APART = 4.5  # In standard deviations. A rim reaches about 3, and seems farther since the tree meanders.
_LEAD = 0.1  # To end this much later counts as one more.


def without_rims(tree: PrunedTree, states: States, time: Floats, *, n_kept: int = 1) -> PrunedTree:
    """Drop the tips that are rims. Those among the last `n_kept` only lose their prominence."""
    tips, times = dict(tree.tips), tree.skeleton.populations.means(time)
    while len(tips) > 1:
        rims = np.array(list(tips))[np.less(_apart(tree, list(tips), states, time), _APART)].tolist()
        if not rims or len(tips) <= n_kept:
            tips |= {tip: min(tips[tip], PROMINENT) for tip in rims}
            break
        # Two rims of one end are each other's rim, and the later one is the end.
        del tips[min(rims, key=times.__getitem__)]
    return replace(tree, tips=tips)


def _apart(tree: PrunedTree, tips: list[int], states: States, time: Floats) -> list[float]:
    """Measure each branch from the other routes, in their scatter towards it, and add its lead in time."""
    skeleton, populations = tree.skeleton, tree.skeleton.populations
    routes, times = skeleton.routes[tips], populations.means(time)
    step, feet = _feet(skeleton, tree.squared, routes.any(axis=0))
    residuals = states.centre - feet @ populations.centre
    apart = []
    for index, tip in enumerate(tips):
        others = np.delete(routes, index, axis=0).any(axis=0)
        feet = _feet(skeleton, populations.distances**2, others)[1]
        offsets = (populations.centre - feet @ populations.centre)[routes[index]]
        offset = offsets[np.linalg.norm(offsets, axis=1).argmax()]
        length, weights = max(np.linalg.norm(offset), 1e-30), states.size * np.take(others, step) + 1e-9
        variance = np.average((residuals @ offset / length) ** 2, weights=weights)
        scatter = np.sqrt(variance + states.noise**2 / len(offset)) + 1e-30
        apart.append(float(length / scatter + (times[tip] - feet[tip] @ times) / _LEAD))
    return apart


def _feet(skeleton: Skeleton, squared: Floats, steps: Mask | np.bool_) -> tuple[Ints, Floats]:
    """Give each point's nearest of some `steps`, and its foot there as weights of the populations."""
    distance, before = skeleton.project(squared)
    step = np.where(steps, distance, np.inf).argmin(axis=1)
    share = (before[np.arange(len(step)), step] / np.maximum(skeleton.step[step], 1e-30)).clip(0, 1)[:, None]
    unit = np.eye(len(skeleton.parent))
    return step, (1 - share) * unit[step] + share * unit[skeleton.parent[step]]
