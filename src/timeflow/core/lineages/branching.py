"""Join lineages into one tree by majority rule, as is done for bootstrapped phylogenies.

A clade is a set of lineages that share a stretch which no other has. Its support is the share of trees
that have it. Where no clade has a majority, three or more branches leave one joint.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from timeflow.core.arrays import Floats, Mask
from timeflow.core.lineages.consensus import MAJORITY, Consensus
from timeflow.core.lineages.forest import PrunedTree

SUPPORTED = 0.8

Clade = tuple[int, ...]


@dataclass(frozen=True)
class Segment:
    """A stretch of the tree from `start` to `end`, after segment `parent` and on the way to `lineages`."""

    lineages: Clade
    start: float
    end: float
    support: float
    parent: int | None


def find_segments(
    trees: Sequence[PrunedTree], consensus: Consensus, weak: Mask, time: Floats, masks: Mask
) -> list[Segment]:
    """List the segments, parents first. `weak` flags lineages; `time` and `masks` are the states'."""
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

    def add_children(clade: Clade, parent: int | None) -> None:
        inner = [other for other in kept if set(other) < set(clade)]
        for child in sorted(c for c in inner if not any(set(c) < set(other) for other in inner)):
            first = time[masks[:, child].any(axis=1)].min(initial=1)
            start = first if parent is None else segments[parent].end
            end, support = kept[child]
            segments.append(Segment(child, start, max(start, end), support, parent))
            add_children(child, len(segments) - 1)

    add_children(tuple(range(-1, len(weak))), None)
    return segments


def _clades(tree: PrunedTree, tips: list[int], weak: Mask, time: Floats) -> dict[Clade, float]:
    """Give the time at which the lineages of each of one tree's clades part."""
    skeleton = tree.skeleton
    routes = skeleton.routes[tips] & (~weak[:, None] | skeleton.weak)
    times = skeleton.populations.means(time)
    # Of the populations that just the same lineages pass, the last one counts.
    shared = [p for p in np.argsort(skeleton.routes.sum(axis=1)) if routes[:, p].sum() > 1]
    return {tuple(np.flatnonzero(routes[:, p]).tolist()): times[p] for p in shared}


def resolved(segments: Sequence[Segment]) -> list[bool]:
    """Tell for each segment whether it ends in a tip, or in a supported fork of two branches."""
    children = [[child for child in segments if child.parent == index] for index in range(len(segments))]
    return [
        len(branches) <= 2 and all(len(b.lineages) == 1 or b.support >= SUPPORTED for b in branches)
        for branches in children
    ]
