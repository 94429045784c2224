"""Decide which states follow from which, and which populations do not descend from the root at all."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.lineages.states import States

_FIRM = 0.02  # Two states are linked if this share of their edges runs between them.
_WEAK = 0.0005  # A population is weakly attached if less than this share of its edges leads to earlier cells.
_WIDE_GAP = 2.2  # and if it is this far from them, in units of the noise.
_AS_NEAR = 1.5  # Across a gap, states up to this many times as far as the nearest are as likely a parent.


@dataclass(frozen=True)
class Attachment:
    """The strength of the `links` between states, and the `weak` states, which have none to the others."""

    links: Floats
    weak: Mask


def attach(states: States, time: Floats, origin: Ints, roots: Ints) -> Attachment:
    """Keep the firm links, and tie each island that they leave to a parent, unless it is too far apart.

    The few edges across a gap mostly come from misplaced cells, so distance chooses the parent.
    """
    volume = states.volume
    links = _firm_links(states, origin)
    island = connected_components(links, directed=False)[1]
    attached = np.isin(island, island[roots])
    weak = np.zeros_like(attached)
    for entry in np.lexsort((time, states.doublets)).tolist():
        if attached[entry] or weak[entry]:
            continue
        members = island == island[entry]
        kin = origin == origin[entry]
        # The root's own cluster is no trajectory yet: the first population past it is its descendant.
        side = attached & kin
        under_way = states.separation[np.ix_(side, side)].max() > _WIDE_GAP
        if under_way and _is_apart(states, members, side):
            side = weak & kin
            weak = weak | members
            if _is_apart(states, members, side):
                continue
        else:
            attached = attached | members
        candidates = np.flatnonzero(side & (time <= max(time[entry], time[side].min())))
        distance = states.separation[entry][candidates]
        near = candidates[distance <= _AS_NEAR * distance.min()]
        _tie(links, volume, entry, near[time[near].argmin()])
    return Attachment(links, weak)


def _firm_links(states: States, origin: Ints) -> Floats:
    """Count the edges between states of the same origin, where there are more than a few."""
    volume = states.volume
    links = states.edges * (states.edges >= _FIRM * np.sqrt(np.outer(volume, volume)))
    links *= (origin[:, None] == origin) & ~np.eye(len(volume), dtype=bool)
    # Doublets would join two lineages, so each hangs on its nearest real state alone.
    links *= np.outer(~states.doublets, ~states.doublets)
    for doublet in np.flatnonzero(states.doublets).tolist():
        real = np.flatnonzero(~states.doublets & (origin == origin[doublet]))
        if len(real):
            _tie(links, volume, doublet, real[states.separation[doublet][real].argmin()])
    return links


def _tie(links: Floats, volume: Floats, one: int, other: int) -> None:
    links[one, other] = links[other, one] = 5 * _FIRM * volume[[one, other]].min()


def _is_apart(states: States, one: Mask, other: Mask) -> bool:
    """Tell whether two sets of states have hardly an edge between them, and a wide gap."""
    if states.edges[np.ix_(one, other)].sum() > _WEAK * min(
        states.volume[one].sum(), states.volume[other].sum()
    ):
        return False
    real = ~states.doublets
    return bool(states.separation[np.ix_(one & real, other & real)].min(initial=np.inf) >= _WIDE_GAP)
