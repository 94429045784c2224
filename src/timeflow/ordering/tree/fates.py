"""Find the lineages of ordered cells, and each cell's place on them.

Sequencing depth or cell size spreads a path into a ribbon, whose edges give a tree spurs: false side
branches. They lie beyond the average noise, but not beyond the scatter that all other stretches have in that
direction, and they are no later than the ribbon's middle.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from timeflow.graph.structure import has_structure
from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.numerics.groups import group_means
from timeflow.ordering.tree.consensus import (
    MAJORITY,
    ON_ROUTE,
    Consensus,
    majority_tree,
    most_prominent,
    named_lineages,
    recurring_lineages,
    unguided_support,
)
from timeflow.ordering.tree.forest import Forest, Guide, PrunedTree
from timeflow.ordering.tree.skeleton import CLEAR, PROMINENT, VOID, Skeleton
from timeflow.ordering.tree.states import StateGraph, States, commonest
from timeflow.trajectory.topology import SUPPORTED, Segment, Topology

# In standard deviations. A spur reaches about 3, and seems farther since the tree meanders.
_LEAST_SEPARATION = 4.5
_LEAD = 0.1  # To end this much later counts as one more.
_SHARED = (
    0.9  # With this share of the trees' votes for its likeliest, a cell is surely on another lineage too.
)
_SMOOTHING = 2
_OVERRULED = 1e-3  # What is left of a vote, so that a cell with no other still has fates.


class Lines(NamedTuple):
    """Cells × routes `votes`, with 1 for the likeliest, and how far they are to be `trusted`, from 0 to 1."""

    votes: Floats
    allowed: Floats  # What is left of each vote at another route's end.
    trusted: float
    is_off: Mask  # all the routes through the graph


@dataclass(frozen=True)
class Verdict:
    """What most trees say of the states, and any `doubt` that there is a trajectory at all."""

    votes: Floats
    """States × lineages, with 1 for the likeliest. One more column is for none."""
    weak: Mask
    ends: Floats
    """States × lineages: where each ends."""
    topology: Topology
    doubt: str = ""
    unguided_ends: Floats | None = None
    """As `ends`, for the lineages that there would be without guides."""

    @classmethod
    def of_record(cls, entry: Mapping[str, Any]) -> Self:
        """Read what :meth:`record` gave."""
        return cls(entry["votes"], entry["weak"], entry["ends"], Topology.of_record(entry), entry["doubt"])

    def record(self) -> dict[str, Any]:
        """Lay it out for ``uns``."""
        return {
            name: getattr(self, name) for name in ("votes", "weak", "ends", "doubt")
        } | self.topology.record()

    def retimed(self, old: Floats, new: Floats) -> Self:
        """Move the forks and ends along, as the states go from their `old` to their `new` times."""
        on_route = self.votes[:, :-1] >= ON_ROUTE
        segments: list[Segment] = []
        for segment in self.topology:
            own = new[on_route[:, segment.lineages].any(axis=1)]
            start = own.min(initial=1) if segment.parent < 0 else segments[segment.parent].end
            is_tip = len(segment.lineages) == 1
            end = own.max(initial=0) if is_tip else np.interp(segment.end, np.sort(old), np.sort(new))
            segments.append(segment._replace(start=start, end=max(start, end)))
        return replace(self, topology=Topology(tuple(segments)))

    def unsupported(self, doubt: str) -> Self:
        """Withdraw all support: resamples of noise agree too, since they share its cells."""
        topology = Topology(tuple(segment._replace(support=0.0) for segment in self.topology))
        return replace(self, topology=topology, doubt=doubt)


@dataclass(frozen=True)
class Fates:
    """Cells × lineages `probabilities` and `masks`, the `weak` cells, and the rest of a :class:`Verdict`."""

    probabilities: Floats
    masks: Mask
    weak: Mask
    ends: Floats
    topology: Topology
    doubt: str = ""
    unguided_ends: Floats | None = None

    @classmethod
    def of(
        cls, cells: StateGraph, verdict: Verdict, guides: Sequence[Guide] = (), lines: Lines | None = None
    ) -> Self:
        """Pass the states' votes on to their cells. The `lines` through milestones overrule them."""
        # Averaging over neighbours puts the borders between cells, not between states.
        by_state = np.column_stack([verdict.votes, verdict.weak]).astype(np.float32)
        by_cell = cells.walk.smooth(by_state[cells.states.of_cell], _SMOOTHING)
        if lines:
            _follow_lines(by_cell[:, :-1], lines)
        votes = by_cell[:, :-2]
        masks = votes >= ON_ROUTE * by_cell[:, :-1].max(axis=1, keepdims=True)
        for lineage, guide in enumerate(guides):
            masks[guide.end, lineage] = masks[guide.via, lineage] = True
            masks[guide.avoid, lineage], votes[guide.avoid, lineage] = False, TINY
        probabilities = votes / votes.sum(axis=1, keepdims=True, dtype=np.float64)
        weak = by_cell[:, -1] > MAJORITY
        return cls(
            probabilities, masks, weak, verdict.ends, verdict.topology, verdict.doubt, verdict.unguided_ends
        )


def find_lineages(
    forest: Forest,
    *,
    n_lineages: int | None = None,
    groups: Ints | None = None,
    guides: Sequence[Guide] = (),
    guided_time: Floats | None = None,
    others: bool = False,
    is_noise: bool = False,
) -> Verdict:
    """Find the lineages that the `guides` describe, or those of most trees, which may end in `groups`.

    Support comes from the forest's own times, before the `guided_time` takes their place. With `others`,
    the lineages that lie off the guides' routes are found too.
    """
    unguided = _grow(forest, n_tips=1 if is_noise else None)
    clusters = _separate_clusters(unguided[0].skeleton, forest.states, forest.cells.values)
    if guided_time is not None:
        forest.time = forest.states.means(guided_time)
    if groups is not None:
        groups = commonest(forest.states.of_cell, groups)
    found = recurring_lineages(unguided, forest.cells) if guides else None
    if found and others:
        guides = [*guides, *_other_lineages(forest, unguided, found, guides, groups)]
    if clusters is None or n_lineages or guides or groups is not None:
        verdict = _verdict(forest, *_consensus(forest, unguided, n_lineages, guides, groups))
        verdict = replace(verdict, unguided_ends=found.ends if found else None)
    else:
        verdict = _of_clusters(forest, clusters)
    if clusters is not None:
        return verdict.unsupported(f"form {clusters.max() + 1} separate clusters, with no path through them")
    return verdict.unsupported("show no trajectory") if is_noise else verdict


def of_loop(time: Floats) -> Verdict:
    """Put all states on the one lineage of a cycle, which ends in that of the latest `time`."""
    votes = np.tile([1.0, 0.0], (len(time), 1))
    return Verdict(votes, np.zeros(len(time), bool), (time == time.max())[:, None].astype(float), Topology())


def _other_lineages(
    forest: Forest, unguided: list[PrunedTree], found: Consensus, guides: Sequence[Guide], groups: Ints | None
) -> list[Guide]:
    """Keep the supported lineages, of those `found`, that end on the way to none of the guides' ends."""
    named, none = _consensus(forest, unguided, None, guides, groups)[1], np.zeros(0, np.intp)
    apart = named.votes.max(axis=1) < ON_ROUTE
    # A route to a named end may cut through another end, which stays one if it passes none.
    passed = named.ends.T @ (found.votes >= ON_ROUTE) > MAJORITY
    # Named cells that hold the end of one lineage mean that one, though some lie on another.
    meant = np.array([forest.cells.count(g.end) / forest.states.size for g in guides]) @ found.ends > MAJORITY
    passes = np.where(meant.any(axis=1, keepdims=True), meant, passed).any(axis=0)
    stays = ((apart @ found.ends > MAJORITY) | ~passes) & (found.support >= SUPPORTED)
    tips = found.ends.argmax(axis=0)[stays]
    taken = np.concatenate([np.r_[guide.end, guide.via] for guide in _terminals(forest, guides)])
    return [
        Guide(np.flatnonzero(forest.states.of_cell == tip), none, none) for tip in np.setdiff1d(tips, taken)
    ]


def _grow(forest: Forest, *, n_tips: int | None = None, groups: Ints | None = None) -> list[PrunedTree]:
    trees = forest.grow(n_tips=n_tips, groups=groups)
    return [_without_spurs(tree, forest.states, forest.time, n_kept=n_tips or 1) for tree in trees]


def _consensus(
    forest: Forest,
    unguided: list[PrunedTree],
    n_lineages: int | None,
    guides: Sequence[Guide],
    groups: Ints | None,
) -> tuple[list[PrunedTree], Consensus]:
    """Follow the user's guidance, which never raises a lineage's support."""
    size = forest.states.size
    if guides:
        terminals = _terminals(forest, guides)
        trees = forest.grow(terminals=terminals, groups=groups)
        return trees, named_lineages(trees, unguided, size, terminals)
    trees = (
        unguided if groups is None else _to_groups(forest, groups, recurring_lineages(unguided, forest.cells))
    )
    consensus = recurring_lineages(trees, forest.cells)
    if n_lineages and n_lineages > len(consensus.support):
        trees = _grow(forest, n_tips=n_lineages, groups=groups)
        consensus = recurring_lineages(trees, forest.cells, n_lineages)
    if groups is not None:
        support = np.minimum(consensus.support, unguided_support(unguided, consensus.ends))
        consensus = replace(consensus, support=support)
    if n_lineages and n_lineages < len(consensus.support):
        consensus = most_prominent(trees, consensus, n_lineages)
    return trees, consensus


def _to_groups(forest: Forest, groups: Ints, unguided: Consensus) -> list[PrunedTree]:
    """Grow trees that end in the user's clusters: where `unguided` lineages end, or the clusters' own tree.

    That tree alone would lose fates: sister clusters are often nearer to each other than to their parent.
    """
    size, members = forest.states.size, groups == np.unique(groups)[:, None]
    tips = [np.isin(t.skeleton.populations.of_state, list(t.tips)) for t in _grow(forest, groups=groups)]
    is_end = members @ (np.mean(tips, axis=0) > MAJORITY)
    on_route = (members * size) @ (unguided.votes >= ON_ROUTE) > MAJORITY * (members @ size)[:, None]
    last = (members @ unguided.ends).argmax(axis=0)
    # A cluster that lies on the way to a later end is none itself.
    end_time = forest.time @ unguided.ends
    for group, time in zip(last, end_time, strict=True):
        is_end[group] |= not on_route[group, (last != group) & (end_time > time)].any()
    none = np.zeros(0, np.intp)
    guides = [Guide(np.flatnonzero(states[forest.states.of_cell]), none, none) for states in members[is_end]]
    trees = forest.grow(terminals=_terminals(forest, guides))
    return [replace(tree, tips=dict(list(tree.tips.items())[: len(guides)])) for tree in trees]


def _of_clusters(forest: Forest, clusters: Ints) -> Verdict:
    """Make a lineage of each cluster of states. All but the first, the root's, are weakly attached."""
    votes = np.eye(clusters.max() + 2)[clusters]
    sizes, times = votes[:, :-1] * forest.states.size[:, None], (forest.time[own > 0] for own in votes.T[:-1])
    segments = tuple(Segment((index,), time.min(), time.max()) for index, time in enumerate(times))
    return Verdict(votes, clusters > 0, sizes / sizes.sum(axis=0), Topology(segments))


def _verdict(forest: Forest, trees: list[PrunedTree], consensus: Consensus) -> Verdict:
    weak, weak_lineages = _weakly_attached(forest, trees, consensus)
    # A weakly attached lineage shares no cells with the root's descendants.
    votes = consensus.votes * np.where(weak[:, None] == weak_lineages, 1, _OVERRULED) + _OVERRULED**3
    votes = np.column_stack([votes, consensus.unnamed])
    votes /= votes.max(axis=1, keepdims=True)
    topology = majority_tree(trees, consensus, weak_lineages, forest.time, votes[:, :-1] >= ON_ROUTE)
    return Verdict(votes, weak, consensus.ends, topology)


def _follow_lines(votes: Floats, lines: Lines) -> None:
    """Give the first lineages the cells near their lines, but for those on the others. The last is none."""
    n_known = lines.votes.shape[1]
    votes /= votes.max(axis=1, keepdims=True)
    of_trees = votes[:, :n_known]
    on_other = votes[:, n_known:-1].max(axis=1, initial=0) * ON_ROUTE > of_trees.max(axis=1)
    # Straight lines cut across a bent trunk. Where the trees agree with them, they tell who else shares it.
    agreed = (of_trees * lines.votes).max(axis=1, keepdims=True) > ON_ROUTE
    of_lines = np.maximum(lines.votes, of_trees * (agreed & (of_trees > _SHARED)))
    share = lines.trusted * ~on_other[:, None]
    of_trees += share * (of_lines * np.where(lines.is_off, _OVERRULED, 1)[:, None] - of_trees)
    best = of_trees.max(axis=1, keepdims=True)
    of_trees[...] = (of_trees + _OVERRULED * best) * lines.allowed
    of_trees *= best / (of_trees.max(axis=1, keepdims=True) + TINY)
    votes[:, -1:] += share * (lines.is_off[:, None] - votes[:, -1:])


def _weakly_attached(forest: Forest, trees: Sequence[PrunedTree], consensus: Consensus) -> tuple[Mask, Mask]:
    """Flag the states, and the lineages, that are weakly attached in most trees."""
    share = np.mean([tree.skeleton.weak[tree.skeleton.populations.of_state] for tree in trees], axis=0)
    share *= not forest.is_series
    lineages = share @ consensus.ends > MAJORITY
    # A few stray cells make no population.
    return (share > MAJORITY) & (lineages.any() or consensus.unnamed.any()), lineages


def _terminals(forest: Forest, guides: Sequence[Guide]) -> list[Guide]:
    """Turn cells into states. A lineage ends in the later half of those that its terminal cells fill."""
    of_cell, n_states = forest.states.of_cell, len(forest.time)
    # Where ends overlap, a state goes to the one that has more of its cells there.
    owner = np.argmax([np.bincount(of_cell[g.end], minlength=n_states) / len(g.end) for g in guides], axis=0)
    terminals = []
    for lineage, guide in enumerate(guides):
        if not len(end := guide.end[owner[of_cell[guide.end]] == lineage]):
            raise ValueError("Two of the terminal states are too alike to tell apart. Name only one of them.")
        held = guide._replace(end=end).mapped(lambda cells: _held_states(forest, cells))
        terminals.append(
            held._replace(end=held.end[forest.time[held.end] >= np.median(forest.time[held.end])])
        )
    return terminals


def _held_states(forest: Forest, cells: Ints) -> Ints:
    """Find the states in which some cells have more than half of their greatest share."""
    states = forest.states
    share = np.bincount(states.of_cell[cells], minlength=len(states.size)) / states.size
    return np.flatnonzero(share > MAJORITY * share.max())


def _without_spurs(tree: PrunedTree, states: States, time: Floats, *, n_kept: int = 1) -> PrunedTree:
    """Drop the tips that are spurs. Those among the last `n_kept` only lose their prominence."""
    tips, times = dict(tree.tips), tree.skeleton.populations.means(time)
    while len(tips) > 1:
        spurs = np.array(list(tips))[_separation(tree, list(tips), states, time) < _LEAST_SEPARATION].tolist()
        if not spurs or len(tips) <= n_kept:
            tips |= {tip: min(tips[tip], PROMINENT) for tip in spurs}
            break
        # Two tips in one end are each other's spur, and the later one is the end.
        del tips[min(spurs, key=times.__getitem__)]
    return replace(tree, tips=tips)


def _separation(tree: PrunedTree, tips: list[int], states: States, time: Floats) -> Floats:
    """Measure each branch from the other routes, in their scatter towards it, and add its lead in time."""
    skeleton, populations = tree.skeleton, tree.skeleton.populations
    routes, times = skeleton.routes[tips], populations.means(time)
    others = routes.sum(axis=0) > routes
    (step,), (feet,) = _feet(skeleton, tree.projection, routes.max(axis=0, keepdims=True), populations.centre)
    on_others = _feet(
        skeleton, skeleton.own_projection, others, np.column_stack([populations.centre, times])
    )[1]
    offsets, branch = populations.centre - on_others[..., :-1], np.arange(len(tips))
    lengths = np.where(routes, np.linalg.norm(offsets, axis=2), -1)
    offset, length = offsets[branch, lengths.argmax(axis=1)], np.maximum(lengths.max(axis=1), TINY)
    weights = states.size * others[:, step] + TINY
    variance = np.average((offset @ (states.centre - feet).T / length[:, None]) ** 2, axis=1, weights=weights)
    scatter = np.sqrt(variance + states.noise**2 / offset.shape[1]) + TINY
    return length / scatter + (times[tips] - on_others[branch, tips, -1]) / _LEAD


def _feet(
    skeleton: Skeleton, projection: tuple[Floats, Floats], steps: Mask, values: Floats
) -> tuple[Ints, Floats]:
    """For each row of `steps`, give each point's nearest of them, and the populations' `values` there."""
    distance, before = projection
    step = np.where(steps[:, None], distance, np.inf).argmin(axis=2)
    share = (before[np.arange(len(before)), step] / np.maximum(skeleton.step[step], TINY)).clip(0, 1)[
        ..., None
    ]
    return step, (1 - share) * values[step] + share * values[skeleton.parent[step]]


def _separate_clusters(tree: Skeleton, states: States, values: Floats) -> Ints | None:
    """Give each state's cluster, counted from the root's, if nothing tells of a path through them.

    A path shows in cells between the clusters, in a gradient within one, or in their lying in rows.
    """
    count, of_population = connected_components(tree.populations.connectivity > VOID)
    if count < 3:
        return None
    of_state = of_population[tree.populations.of_state]
    of_cell = of_state[states.of_cell]
    centres = group_means(values, of_cell)
    order = np.argsort(np.linalg.norm(centres - centres[of_population[tree.is_root][0]], axis=1))
    distances = cdist(centres[order], centres[order])
    in_row = [distances[0, i] > CLEAR * distances[1:i, i].min() for i in range(2, count)]
    largest_first = np.argsort(-np.bincount(of_cell))
    if np.mean(in_row) > 0.5 or any(has_structure(values[of_cell == i]) for i in largest_first):
        return None
    return np.argsort(order)[of_state]
