"""Turn path lengths into positions on a smooth curve for each lineage, with their uncertainty."""

from collections.abc import Sequence

import numpy as np

from timeflow.graph.graph import Graph
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.threads import in_threads
from timeflow.ordering.tree.consensus import recurring_lineages
from timeflow.ordering.tree.forest import Forest, PrunedTree
from timeflow.trajectory.principal_curve import PrincipalCurve

_BULK = 0.95  # This share of the cells is never squeezed.
_GAP = 0.2  # A jump of this share of the length so far parts a far group from the rest.
_HEADROOM = 0.05  # What the far cells get, relative to the rest.
_TREES = 24
_SMOOTHING = 4
_FEWEST_VOTES = 0.2  # A lineage with less of the votes for a cell's likeliest does not place it.
_PRIOR_SD = 0.06  # How far the paths may be off, as a share of a lineage's span.
_REUSE = 1.4  # The prior comes from the cell's own markers too, which makes the posterior too narrow.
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

    votes = recurring_lineages(trees, forest.states.size).votes

    def place(lineage: Floats) -> tuple[Ints, Floats, Floats, Floats]:
        cells = np.flatnonzero((lineage >= _FEWEST_VOTES)[forest.states.of_cell])
        values, weights = points.take(cells, 0), lineage[forest.states.of_cell[cells]]
        curve = PrincipalCurve.fit(values, prior[cells], weights)
        return cells, weights, *curve.place(values, prior[cells], _PRIOR_SD * curve.span)

    total, first, second = np.zeros((3, len(points)))
    for cells, weights, time, variance in in_threads(place, votes.T[votes.max(axis=0) >= _FEWEST_VOTES]):
        total[cells] += weights
        first[cells] += weights * time
        second[cells] += weights * (variance + time**2)
    time = first / total
    sd = _REUSE * np.sqrt(np.maximum(second / total - time**2, 0))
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
