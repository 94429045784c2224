"""Find the tree of lineages by sweeping from the latest states back to the root.

Each peak of pseudotime starts a strand. Two strands join when one of them has more links to the other than
to states still to come, so strands that only touch on their way stay apart. Where both are long, large and
distinct, the joint is a branch point. Otherwise the lesser one was noise.
"""

from dataclasses import dataclass, field

import numpy as np

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.lineages.states import States

_SHORTEST = 0.08  # A lineage's least span of pseudotime,
_RAREST, _FEWEST_CELLS = 0.004, 20  # its least size,
_MAX_LEAK = 0.1  # the most of its edges that lead out of it,
_DISTINCT = 1.0  # and its tip's least distance from the others, in units of the noise.
_FAR = 4.5  # A tip this distant needs only the size, and to be later than the joint.


@dataclass(frozen=True)
class Segment:
    """A stretch of the tree from `start` to `end`, after segment `parent` and on the way to `lineages`."""

    lineages: tuple[int, ...]
    start: float
    end: float
    parent: int | None = None


@dataclass(frozen=True)
class Branching:
    """Each lineage's last state in `tips`, the tree's `segments`, and each state's segment or −1."""

    tips: list[int]
    segments: list[Segment]
    segment_of: Ints


@dataclass(eq=False)
class _Strand:
    members: Mask
    children: list["_Strand"] = field(default_factory=list)
    dropped: Mask | bool = False  # States on branches that lead to none of the wanted tips.


def find_branching(states: States, links: Floats, time: Floats, wanted: list[int] | None) -> Branching:
    """Build the tree, with the `wanted` states as its tips if there are any."""
    sweep = _Sweep(states, links, time, wanted)
    for state in np.argsort(-time):
        sweep.add(state)
    return sweep.branching()


class _Sweep:
    def __init__(self, states: States, links: Floats, time: Floats, wanted: list[int] | None) -> None:
        self.states, self.links, self.time, self.wanted = states, links, time, wanted
        self.to_come = np.ones(len(time), bool)
        self.strands: list[_Strand] = []

    def add(self, state: int) -> None:
        self.to_come[state] = False
        ties = [self.links[state] @ strand.members for strand in self.strands]
        if not any(ties) or state in (self.wanted or ()):
            self.strands.append(_Strand(np.arange(len(self.time)) == state))
        else:
            self.strands[np.argmax(ties)].members[state] = True
        while pair := self._due():
            joined = self._join(*pair, self.time[state])
            self.strands = [strand for strand in self.strands if strand not in pair] + [joined]

    def _due(self) -> tuple[_Strand, _Strand] | None:
        """Find a strand whose way back to the root leads through another."""
        members = np.array([strand.members for strand in self.strands], float)
        outward = members @ self.links
        between = outward @ members.T
        np.fill_diagonal(between, 0)
        due = np.flatnonzero(between.max(axis=1) > outward @ self.to_come)
        return (self.strands[due[0]], self.strands[between[due[0]].argmax()]) if len(due) else None

    def _join(self, one: _Strand, other: _Strand, now: float) -> _Strand:
        members = one.members | other.members
        apart = {one: self._stands_apart(one, other, now), other: self._stands_apart(other, one, now)}
        is_branch = {s: self._rank(s)[0] or (apart[s] and not self.wanted) for s in apart}
        if all(is_branch.values()):
            return _Strand(members, [one, other])
        lesser, greater = sorted(apart, key=self._rank)
        unwanted = lesser.members & (apart[lesser] and is_branch[greater] and bool(self.wanted))
        return _Strand(members, greater.children, greater.dropped | lesser.dropped | unwanted)

    def _rank(self, strand: _Strand) -> tuple[bool, bool, int]:
        established = bool(strand.children) or bool(strand.members[self.wanted or []].any())
        return established, self._is_large(strand), self.states.size[strand.members].sum()

    def _is_large(self, strand: _Strand) -> bool:
        size = self.states.size
        return size[strand.members & ~self.states.doublets].sum() >= max(_FEWEST_CELLS, _RAREST * size.sum())

    def _stands_apart(self, strand: _Strand, other: _Strand, now: float) -> bool:
        """Tell a branch from the far side of a wide cloud, which shares many edges with the rest of it."""
        tip, members = self._tip(strand), strand.members
        distance = self.states.separation[tip][other.members & ~self.states.doublets].min(initial=np.inf)
        leak = self.states.edges[np.ix_(members, ~members)].sum() / self.states.volume[members].sum()
        separate = distance >= _DISTINCT and leak <= _MAX_LEAK and self.time[tip] - now >= _SHORTEST
        return self._is_large(strand) and (separate or (distance >= _FAR and self.time[tip] > now))

    def _tip(self, strand: _Strand) -> int:
        """Choose the strand's wanted state, or else its latest apart from a few stray cells."""
        for state in self.wanted or ():
            if strand.members[state]:
                return state
        members = np.flatnonzero(strand.members)
        members = members[np.lexsort((-self.time[members], self.states.doublets[members]))]
        passed = np.cumsum(self.states.size[members])
        return int(members[np.searchsorted(passed, 0.03 * passed[-1])])

    def branching(self) -> Branching:
        tips: list[int] = []
        segments: list[Segment] = []
        segment_of = np.full(len(self.time), -1)

        def leaves(strand: _Strand) -> list[int]:
            return [tip for child in strand.children for tip in leaves(child)] or [self._tip(strand)]

        def visit(strand: _Strand, start: float, parent: int | None) -> None:
            later = np.any([child.members for child in strand.children], axis=0)
            end = self.time[later].min() if strand.children else self.time[strand.members].max()
            lineages = tuple(tips.index(tip) for tip in leaves(strand))
            segment_of[strand.members] = index = len(segments)
            segments.append(Segment(lineages, start, max(start, end), parent))
            for child in strand.children:
                visit(child, segments[index].end, index)
            segment_of[np.flatnonzero(strand.dropped)] = -1

        largest = max(self.strands, key=self._rank)
        kept = [
            strand
            for strand in self.strands
            if self._rank(strand)[0] or (not self.wanted and (self._is_large(strand) or strand is largest))
        ]
        tips += self.wanted or [tip for strand in kept for tip in leaves(strand)]
        for strand in kept:
            visit(strand, self.time[strand.members].min(), None)
        return Branching(tips, segments, segment_of)
