"""Turn path lengths into positions on a smooth curve for each lineage, with their uncertainty."""

from typing import Any

import numpy as np

from timeflow.numerics.arrays import TINY, Floats, Ints
from timeflow.ordering.paths.placement import place_on_curves
from timeflow.ordering.roots import BULK, Roots
from timeflow.ordering.tree.consensus import ON_ROUTE
from timeflow.ordering.tree.fates import find_lineages
from timeflow.ordering.tree.forest import Forest
from timeflow.ordering.tree.states import StateGraph

_GAP = 0.2  # A jump of this share of the length so far parts a far group from the rest.


def unit_scale(length: Floats) -> tuple[Floats, float]:
    """Give times that are proportional to `length` up to the far cells, and the length that 1 stands for.

    Far cells keep their order. They are those past a wide gap in the top 5%, or well past the top 0.1%.
    """
    top = np.sort(length[length > 0])
    top = top[int(BULK * (len(top) - 1)) :]
    gaps = np.flatnonzero(np.diff(top) > _GAP * top[:-1])
    knee = min(top[gaps[0] if len(gaps) else -1], 1.1 * np.quantile(top, 0.98, method="lower"))
    excess = np.maximum(length - knee, 0)
    squeezed = np.minimum(length, knee) + excess / (1 + excess / ((1 - BULK) * knee))
    return squeezed / squeezed.max(), float(squeezed.max())


def on_curves(
    cells: StateGraph, lengths: Floats, arms: Ints, roots: Roots, is_noise: bool
) -> tuple[Floats, Floats, Floats, Ints, dict[str, Any]]:
    """Find the lineages, and place the points on them. Give the last fields of an :class:`Ordering`.

    The first row of `lengths` gives the order, and the second the scale. Where roots converge, `arms` numbers
    the points of all but the longest arm from 1. Each gets its own curve, and is stretched back to the start.
    """
    forest = Forest.of(cells, unit_scale(lengths[0])[0], np.concatenate(roots.origins), roots.given)
    lengths = _across_gaps(forest, lengths)
    forest.time = cells.states.means(unit_scale(lengths[0])[0])
    verdict = find_lineages(forest, is_noise=is_noise)
    votes = verdict.votes[:, :-1].astype(np.float32)
    length = _to_scale(cells, lengths, votes)
    prior, unit = unit_scale(length)
    topology = verdict.retimed(forest.time, cells.states.means(prior)).topology

    time, sd, curves = prior.copy(), np.zeros_like(prior), []
    for rows in [arms == arm for arm in np.unique(arms)] if arms.any() else [slice(None)]:
        if np.ptp(prior[rows]):
            own = votes[cells.states.of_cell[rows]]
            time[rows], sd[rows], fitted = place_on_curves(cells.values[rows], prior[rows], own, topology)
            curves.append(fitted)
    for arm in range(1, arms.max() + 1):
        if len(np.unique(late := time[arms == arm])) > 1:
            stretch = (late.max() - time.min()) / np.ptp(late)
            time[arms == arm] = late.max() + stretch * (late - late.max())
            sd[arms == arm] *= stretch
    # Far cells, which the unit scale squeezed, get their distance back.
    length = length + (time - prior) * unit
    zero, (length, time, sd) = length.min(), from_zero(length, sd * unit, roots.at_zero)
    stored = {"time": forest.time, "roots": forest.roots, "barred": forest.barred, **verdict.record()}
    content, new_unit = {"forest": stored}, unit_scale(length)[1]
    if curves:
        content["trajectory"] = curves[0].retimed(lambda placed: (placed * unit - zero) / new_unit).record()
    return length, time, sd, np.column_stack([cells.states.of_cell, arms]).astype(np.int16), content


def from_zero(length: Floats, sd: Floats, at_zero: Ints) -> tuple[Floats, Floats, Floats]:
    """Let just some cells have no length. Give the lengths, and the times and their `sd` on [0, 1]."""
    length = length - length.min() + np.spacing(np.float32(np.ptp(length)))
    length[at_zero] = sd[at_zero] = 0
    time, unit = unit_scale(length)
    return length, time, np.minimum(sd / unit, 0.5)


def _to_scale(cells: StateGraph, lengths: Floats, votes: Floats) -> Floats:
    """Give the first row the second's quantiles in each lineage: a walk takes longer to leave a large one."""
    (order, scale), on_route = map(cells.states.means, lengths), votes >= ON_ROUTE
    shifts = np.zeros(votes.shape)
    for lineage, own in enumerate(on_route.T):
        states = np.flatnonzero(own)[np.argsort(order[own])]
        shifts[states, lineage] = np.sort(scale[own]) - order[states]
    shift = shifts.sum(axis=1) / on_route.sum(axis=1)
    return lengths[0] + cells.walk.average(shift[cells.states.of_cell], 2)


def _across_gaps(forest: Forest, lengths: Floats) -> Floats:
    """Past a gap, measure between the populations' centres: the path there hangs on a few stray cells."""
    trees = forest.grow() if forest.is_series else forest.unpruned()
    beyond = np.mean([t.skeleton.beyond_gap[t.skeleton.populations.of_state] for t in trees], axis=0)
    depth = np.mean(
        [t.skeleton.positions(t.squared, list(t.tips) or t.skeleton.leaves) for t in trees], axis=0
    )
    # The two measures are brought to one scale where the paths can be trusted.
    trust = np.sqrt(forest.states.size) * (1 - beyond) ** 2
    depth *= trust @ forest.states.means(lengths[1]) / (trust @ depth + TINY)
    by_state = np.column_stack([beyond, beyond * depth])
    beyond, replaced = forest.cells.walk.average(by_state[forest.states.of_cell], 2).T
    return (1 - beyond).clip(0) * lengths + replaced.clip(0)
