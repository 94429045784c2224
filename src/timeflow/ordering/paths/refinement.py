"""Turn path lengths into positions on a smooth curve for each lineage, with their uncertainty."""

from collections.abc import Sequence

import numpy as np

from timeflow.graph.graph import Graph
from timeflow.numerics.arrays import Floats, Ints
from timeflow.ordering.paths.placement import place_on_curves
from timeflow.ordering.tree.consensus import ON_ROUTE, majority_tree, recurring_lineages
from timeflow.ordering.tree.forest import Forest, PrunedTree

_BULK = 0.95  # This share of the cells is never squeezed.
_GAP = 0.2  # A jump of this share of the length so far parts a far group from the rest.
_HEADROOM = 0.05  # What the far cells get, relative to the rest.
_TREES = 24
_SMOOTHING = 4
_SURE = 0.1, 0.7  # The trees' verdicts on a gap are taken as certain outside this range.
_DETOUR = 1.25  # The unseen path across a gap is longer than the straight line.


def unit_scale(length: Floats) -> tuple[Floats, float]:
    """Give times that are proportional to `length` up to the far cells, and the length that 1 stands for.

    Far cells keep their order. They are those past a wide gap in the top 5%, or well past the top 0.1%.
    """
    top = np.sort(length[length > 0])
    top = top[int(_BULK * (len(top) - 1)) :]
    gaps = np.flatnonzero(np.diff(top) > _GAP * top[:-1])
    knee = min(top[gaps[0] if len(gaps) else -1], 1.1 * np.quantile(top, 0.98, method="lower"))
    excess = np.maximum(length - knee, 0)
    squeezed = np.minimum(length, knee) + excess / (1 + excess / (_HEADROOM * knee))
    return squeezed / squeezed.max(), float(squeezed.max())


def times_on_curves(graph: Graph, points: Floats, length: Floats, roots: Ints) -> tuple[Floats, Floats]:
    """Give each point's place along its lineages and its standard deviation, in the units of `length`."""
    forest = Forest(graph, points, unit_scale(length)[0], roots)
    trees = forest.grow(_TREES)
    length = _across_gaps(forest, trees, length)
    prior, unit = unit_scale(length)

    found = recurring_lineages(trees, forest.states.size)
    none = np.zeros(len(found.support), bool)
    topology = majority_tree(trees, found, none, forest.states.means(prior), found.votes >= ON_ROUTE)
    time, sd, _ = place_on_curves(points, prior, found.votes[forest.states.of_cell], topology)
    # Far cells, which the unit scale squeezed, get their distance back.
    length = length + (time - prior) * unit
    return length - length.min() + 1e-6 * unit, sd * unit


def _across_gaps(forest: Forest, trees: Sequence[PrunedTree], length: Floats) -> Floats:
    """Past a gap, measure between the populations' centres: the path there hangs on a few stray cells."""
    beyond = np.mean([t.skeleton.beyond_gap[t.skeleton.populations.of_state] for t in trees], axis=0)
    beyond = np.interp(beyond, _SURE, [0, 1])
    depths = [t.positions() if forest.is_series else t.skeleton.depths(t.squared) for t in trees]
    depth = np.mean(depths, axis=0)
    # The two measures are brought to one scale where the paths can be trusted.
    trust = np.sqrt(forest.states.size) * ((1 - beyond) ** 2 + 1e-3)
    depth *= _DETOUR * trust @ forest.states.means(length) / max(trust @ depth, 1e-30)
    by_state = np.column_stack([beyond, beyond * depth])
    beyond, replaced = forest.walk.average(by_state[forest.states.of_cell], _SMOOTHING).T
    return (1 - beyond).clip(0) * length + replaced.clip(0)
