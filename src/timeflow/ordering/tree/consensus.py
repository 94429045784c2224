"""Find the lineages that most trees of a forest have, and join them by majority rule, as for phylogenies.

A clade is a set of lineages that share a stretch which no other has. Its support is the share of trees
that have it. Where no clade has a majority, three or more branches leave one joint (Margush and McMorris
1981; Felsenstein 1985).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.ordering.tree.forest import Guide, PrunedTree
from timeflow.ordering.tree.skeleton import PROMINENT
from timeflow.ordering.tree.states import StateGraph
from timeflow.trajectory.topology import Clade, Segment, Topology

MAJORITY = 0.5
_MOSTLY = 0.75
ON_ROUTE = 0.45  # A cell is on each lineage that has this share of the votes for its likeliest.


@dataclass(frozen=True)
class Consensus:
    """Each lineage's population in each tree, as trees × lineages `tips`, and its `support`."""

    tips: Ints
    support: Floats
    ends: Floats
    """States × lineages: where each ends. Columns sum to 1."""
    votes: Floats
    """States × lineages: how far each lies on each route, with 1 for its likeliest."""
    unnamed: Floats
    """The same for what lies on the way to none of the named ends."""


def recurring_lineages(
    trees: Sequence[PrunedTree], cells: StateGraph, n_lineages: int | None = None
) -> Consensus:
    """Gather the trees' lineages, the commonest first: those that a majority has, or `n_lineages`."""
    tree_of = np.concatenate([[index] * len(tree.tips) for index, tree in enumerate(trees)])
    tip, prominence = np.array([item for tree in trees for item in tree.tips.items()]).T
    on_route = np.hstack([tree.membership(list(tree.tips)) for tree in trees])
    all_ends = np.hstack([_ends(tree, list(tree.tips), cells.states.size) for tree in trees])
    found = _alike(all_ends.T @ on_route, tree_of, n_lineages)

    ends = np.column_stack([all_ends[:, same].mean(axis=1) for same in found])
    # In the trees that lack a lineage, its route leads to the population that holds its end.
    tips = np.array([tree.skeleton.populations.of_state[ends.argmax(axis=0)] for tree in trees])
    present = np.zeros(tips.shape, bool)
    for lineage, same in enumerate(found):
        tips[tree_of[same], lineage] = tip[same]
        present[tree_of[same], lineage] = prominence[same] > PROMINENT

    while True:
        votes, unnamed = _votes(trees, tips, named=False)
        # A lineage that ends on another's route has no cells of its own: it is that one, cut short.
        blurred = cells.steps @ cells.steps @ votes
        overlap = ends.T @ (blurred >= ON_ROUTE * blurred.max(axis=1, keepdims=True))
        np.fill_diagonal(overlap, 0)
        short = np.flatnonzero(overlap.max(axis=1) > _MOSTLY)
        if n_lineages or not len(short):
            return Consensus(tips, present.mean(axis=0), ends, votes, unnamed)
        present[:, overlap[short[-1]].argmax()] |= present[:, short[-1]]
        tips, present, ends = (np.delete(table, short[-1], axis=1) for table in (tips, present, ends))


def most_prominent(trees: Sequence[PrunedTree], consensus: Consensus, count: int) -> Consensus:
    """Keep `count` lineages. The others' own states are then on the way to none."""
    prominence = [
        [tree.tips.get(tip, 0) for tip in tips] for tree, tips in zip(trees, consensus.tips, strict=True)
    ]
    kept = np.sort(np.lexsort((-np.median(prominence, axis=0), -consensus.support))[:count])
    votes, unnamed = consensus.votes[:, kept], np.delete(consensus.votes, kept, axis=1).max(axis=1)
    return Consensus(
        consensus.tips[:, kept], consensus.support[kept], consensus.ends[:, kept], votes, unnamed
    )


def named_lineages(
    trees: Sequence[PrunedTree], unguided: Sequence[PrunedTree], size: Ints, terminals: Sequence[Guide]
) -> Consensus:
    """Take each tree's first tips, which are the `terminals`."""
    tips = np.array([list(tree.tips)[: len(terminals)] for tree in trees])
    ends = np.mean([_ends(tree, list(row), size) for tree, row in zip(trees, tips, strict=True)], axis=0)
    return Consensus(
        tips, unguided_support(unguided, ends, terminals), ends, *_votes(trees, tips, named=True)
    )


def unguided_support(unguided: Sequence[PrunedTree], ends: Floats, terminals: Sequence[Guide] = ()) -> Floats:
    """Give the share of `unguided` trees in which each end has a lineage alone, on the route asked for."""
    found = []
    for tree in unguided:
        on_route = tree.membership(list(tree.tips))
        overlap = ends.T @ on_route
        likeliest = overlap >= _MOSTLY * overlap.max(axis=1, keepdims=True)
        likeliest &= likeliest.sum(axis=1, keepdims=True) == 1
        # Of several ends on one lineage, it bears out the nearest to its tip.
        nearest = np.where(likeliest, ends.T @ tree.squared[:, list(tree.tips)], np.inf).argmin(axis=0)
        alone = (likeliest & (nearest == np.arange(len(overlap))[:, None])).any(axis=1)
        for lineage, terminal in enumerate(terminals):
            passed = on_route[:, overlap[lineage].argmax()] >= ON_ROUTE
            for against in (~passed[terminal.via], passed[terminal.avoid]):
                alone[lineage] &= against.sum() <= MAJORITY * len(against)
        found.append(alone)
    return np.mean(found, axis=0)


def _alike(overlap: Floats, tree_of: Ints, n_lineages: int | None) -> list[Ints]:
    """Group the lineages of all trees. Two are the same if each one's end `overlap`s the other's route."""
    n_trees = tree_of[-1] + 1
    similarity = np.minimum(overlap, overlap.T)
    np.fill_diagonal(similarity, 1)
    similarity *= similarity > MAJORITY
    found: list[Ints] = []
    while similarity.any() and len(found) != n_lineages:
        by_tree = np.maximum.reduceat(similarity, np.searchsorted(tree_of, np.arange(n_trees)), axis=1)
        typical = by_tree.sum(axis=1).argmax()
        same = np.array(
            [(similarity[typical] * (tree_of == i)).argmax() for i in np.flatnonzero(by_tree[typical])]
        )
        used = similarity[typical] > 0
        similarity[used] = similarity[:, used] = 0
        if found and not n_lineages and len(same) < MAJORITY * n_trees:
            break
        if all(overlap[np.ix_(same, other)].mean() <= MAJORITY for other in found):
            found.append(same)
    return found


def _ends(tree: PrunedTree, tips: list[int], size: Ints) -> Floats:
    """Spread each tip over the states of its route that lie within the noise of it."""
    squared = tree.squared[:, tips] / tree.skeleton.populations.noise**2
    weights = np.sqrt(size)[:, None] * np.exp(squared.min(axis=0) - squared) * (tree.membership(tips) + TINY)
    return weights / weights.sum(axis=0)


def _votes(trees: Sequence[PrunedTree], tips: Ints, *, named: bool) -> tuple[Floats, Floats]:
    votes = np.zeros((len(trees[0].squared), tips.shape[1] + 1))
    for tree, row in zip(trees, tips, strict=True):
        # What lies past a named end still belongs to it.
        others = [tip for tip in tree.tips if named and not tree.skeleton.routes[tip, row].any()]
        membership = tree.membership([*row, *others], or_none=named)
        votes[:, :-1] += membership[:, : len(row)]
        votes[:, -1] += membership[:, len(row) :].max(axis=1, initial=0)
    votes /= votes.max(axis=1, keepdims=True)
    return votes[:, :-1], votes[:, -1]


def majority_tree(
    trees: Sequence[PrunedTree], consensus: Consensus, weak: Mask, time: Floats, masks: Mask
) -> Topology:
    """Join the lineages. `weak` flags lineages; `time` and `masks` are the states'."""
    partings: dict[Clade, list[float]] = defaultdict(list)
    for tree, tips in zip(trees, consensus.tips, strict=True):
        for clade, parting in _clades(tree, list(tips), weak, time).items():
            partings[clade].append(parting)
    # Clades with a majority never contradict each other.
    kept = {
        clade: (float(np.median(times)), len(times) / len(trees))
        for clade, times in partings.items()
        if len(times) > MAJORITY * len(trees)
    }
    for lineage, support in enumerate(consensus.support):
        kept[lineage,] = time[masks[:, lineage]].max(initial=0), support

    segments: list[Segment] = []

    def add_children(clade: Clade, parent: int) -> None:
        inner = [other for other in kept if set(other) < set(clade)]
        for child in sorted(c for c in inner if not any(set(c) < set(other) for other in inner)):
            first = time[masks[:, child].any(axis=1)].min(initial=1)
            start = first if parent < 0 else segments[parent].end
            end, support = kept[child]
            segments.append(Segment(child, start, max(start, end), support, parent))
            add_children(child, len(segments) - 1)

    add_children(tuple(range(-1, len(weak))), -1)
    return Topology(tuple(segments))


def _clades(tree: PrunedTree, tips: list[int], weak: Mask, time: Floats) -> dict[Clade, float]:
    """Give the time at which the lineages of each of one tree's clades part."""
    skeleton = tree.skeleton
    routes = skeleton.routes[tips] & (~weak[:, None] | skeleton.weak)
    times = skeleton.populations.means(time)
    # Of the populations that just the same lineages pass, the last one counts.
    shared = [p for p in np.argsort(skeleton.routes.sum(axis=1)) if routes[:, p].sum() > 1]
    return {tuple(np.flatnonzero(routes[:, p]).tolist()): times[p] for p in shared}
