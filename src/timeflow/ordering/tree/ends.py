"""List the ends that were nearly lineages."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import TINY, Floats, Ints
from timeflow.ordering.tree.changes import Markers
from timeflow.ordering.tree.consensus import MAJORITY
from timeflow.ordering.tree.forest import Forest
from timeflow.ordering.tree.skeleton import PROMINENT, Skeleton, prune

_TRIED = 3  # Clusterings, and further ends in each.
_LEAST_PROMINENCE = PROMINENT / 5


def rejected_ends(
    forest: Forest, ends: Ints, share: Floats, names: Sequence[str], markers: Markers
) -> pd.DataFrame:
    """Find the ends that the trees would take next, beside the states in which the lineages have theirs.

    `share` is that of each state's cells on each lineage. An end's prominence is its mean over clusterings.
    """
    size, time, skeletons = forest.states.size, forest.time, forest.skeletons(_TRIED)
    labels = np.array([skeleton.populations.of_state for skeleton in skeletons])
    prominence = np.mean([_prominence(skeleton, forest, ends) for skeleton in skeletons], axis=0)
    rows = []
    while prominence[state := prominence.argmax()] > _LEAST_PROMINENCE:
        together = labels == labels[:, [state]]
        own = size * (together.mean(axis=0) > MAJORITY)
        lineage, when = (own @ share).argmax(), np.average(time, weights=own)
        # Its peers are as many of the lineage's other states, the nearest in time.
        others = (size - own) * share[:, lineage] + TINY
        nearest = np.argsort(np.abs(time - when) + (others < 1))[: np.count_nonzero(own)]
        peers = others * np.isin(np.arange(len(size)), nearest)
        name = names[lineage] if own @ share[:, lineage] > MAJORITY * own.sum() else ""
        rows.append((name, when, own.sum(), prominence[state], *markers.changes(peers, own)))
        prominence[together.any(axis=0)] = 0
    columns = ["lineage", "pseudotime", "n_cells", "prominence", "higher", "lower"]
    return pd.DataFrame(rows, columns=columns).rename(index=str)


def _prominence(skeleton: Skeleton, forest: Forest, ends: Ints) -> Floats:
    """Give each state's prominence as a further end of one tree."""
    populations = skeleton.populations
    kept = np.unique(populations.of_state[ends]).tolist()
    time, barred = map(populations.means, (forest.time, forest.barred))
    tips = prune(skeleton, time, barred, kept=kept, n_tips=len(kept) + _TRIED)
    return np.array([0 if own in kept else tips.get(own, 0) for own in populations.of_state])
