"""Tell the branches of a tree that are lineages from the lobes of a wide cloud.

A branch's prominence is its greatest distance from the rest of the tree, in units of the noise. It is
raised if few edges leave the branch, and lowered if they lead on to later cells or the branch has few cells.
Doublets end no lineage, and nor do cells that are no later than the root's.
"""

from collections.abc import Sequence

import numpy as np

from timeflow.core.arrays import Floats
from timeflow.core.lineages.skeleton import Skeleton

PROMINENT = 0.75
_USUAL_LEAK, _LEAST_LEAK = 0.15, 0.03  # Shares of a branch's edges that leave it.
_ONWARD = 5  # An edge to later cells counts this many times more: a terminal state leads nowhere.
_RAREST, _FEWEST_CELLS = 0.003, 10
_MOST_DOUBLETS = 0.4


def prune(
    tree: Skeleton, time: Floats, doublets: Floats, *, kept: Sequence[int] = (), n_tips: int | None = None
) -> dict[int, float]:
    """Drop the least prominent leaf until all are prominent, or `n_tips` are left.

    Give each tip's prominence. `time` and `doublets` are the populations' means. Those in `kept` stay tips.
    """
    off_step = tree.project(tree.populations.distances**2)[0]
    weight = _weights(tree, time, doublets)
    tips = list(dict.fromkeys([*kept, *np.flatnonzero(tree.routes.sum(axis=0) == 1).tolist()]))
    while len(tips) > 1:
        routes = tree.routes[tips]
        n_routes = routes.sum(axis=0)
        own = routes & (n_routes == 1)
        tip, on_branch = np.nonzero(own)
        squared = np.zeros(own.shape)
        squared[tip, on_branch] = np.where((n_routes > 0) & ~own[tip], off_step[on_branch], np.inf).min(
            axis=1
        )
        prominence = np.sqrt(squared.max(axis=1)) * (own * weight).max(axis=1)
        prominence[: len(set(kept))] = np.inf
        least = prominence.argmin()
        if len(tips) <= n_tips if n_tips else prominence[least] > PROMINENT:
            return dict(zip(tips, prominence.tolist(), strict=True))
        tips.pop(least)
    return {tips[0]: np.inf}


def _weights(tree: Skeleton, time: Floats, doublets: Floats) -> Floats:
    """Give what a unit of distance is worth for the subtree of each population."""
    populations = tree.populations
    size = tree.totals(populations.size)

    def mean(values: Floats) -> Floats:
        return tree.totals(populations.size * values) / size

    later = time > mean(time)[:, None]
    leak = (tree.leaving * (1 + _ONWARD * later)).sum(axis=1) / tree.totals(populations.volume)
    variance = mean(populations.variance) + 1e-30
    enough = np.minimum(1, size / max(_FEWEST_CELLS, _RAREST * populations.size.sum()))
    isolation = (_USUAL_LEAK + _LEAST_LEAK) / (leak + _LEAST_LEAK)
    can_end = (mean(doublets) < _MOST_DOUBLETS) & (mean(time) > time[tree.is_root].max())
    return np.sqrt(isolation / variance) * enough * can_end
