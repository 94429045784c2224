"""List the forks at which lineages part, each as the groups of lineages that leave it."""

from collections.abc import Iterable, Sequence

import numpy as np

from timeflow.numerics.arrays import Floats, Mask
from timeflow.stats.genes.drivers import MIN_CELLS
from timeflow.trajectory.lineages import Lineage
from timeflow.trajectory.topology import Clade

Sides = list[Clade]


def find_forks(lineages: Sequence[Lineage], time: Floats) -> list[Sides]:
    """Give the forks, each before those that lead to it. Fates without a tree have them in their masks."""
    if (tree := lineages[0].tree) is None:
        clades = _shared_stretches(np.column_stack([own.cells for own in lineages]), time)
    else:
        places = [tree.place_of(lineage) for lineage in lineages]
        clades = [
            tuple(i for i, place in enumerate(places) if place in segment.lineages)
            for segment in tree.topology
        ]
    everyone = tuple(range(len(lineages)))
    clades = sorted({*filter(None, clades), *zip(everyone), everyone}, key=lambda own: (len(own), own))
    return [_widest([own for own in clades if set(own) < set(clade)]) for clade in clades if len(clade) > 1]


def _widest(clades: Sequence[Clade]) -> Sides:
    return sorted(own for own in clades if not any(set(own) < set(other) for other in clades))


def _shared_stretches(masks: Mask, time: Floats) -> Iterable[Clade]:
    """Find the sets of lineages that for a while share most of their cells, with each other alone."""
    packed = np.packbits(masks, axis=1)
    _, first, pattern, sizes = np.unique(
        packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True, return_counts=True
    )
    clades: list[Clade] = []
    for index in np.argsort(-sizes, kind="stable"):
        own = set(np.flatnonzero(masks[first[index]]).tolist())
        is_nested = all(own <= set(other) or own >= set(other) or own.isdisjoint(other) for other in clades)
        if len(own) > 1 and sizes[index] >= MIN_CELLS and is_nested:
            start, end = np.quantile(time[pattern == index], [0.25, 0.75])
            peers = masks[:, list(own)].any(axis=1) & (time >= start) & (time <= end)
            if np.mean(pattern[peers] == index) > 0.5:
                clades.append(tuple(sorted(own)))
    return clades
