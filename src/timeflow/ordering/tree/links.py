"""Weigh the evidence for each link of the lineages, and doubt the stretches that it does not bear out.

A lineage claims that its cells form one unbroken strand in time. The claim is tested on the graph's edges
between the states, which are counted in units of one cell's edges. It can fail in three ways.

- **A neck.** Far fewer cells bridge some moment than bridge others before and after it. What follows is
  still a later stage if it lies that much farther from the root, and may otherwise be a sister.
- **A hole.** Two states of one time are hardly joined by the cells of that time, but well by earlier and by
  later ones. With the edges as conductors, each of these is an effective conductance (Doyle and Snell 1984).
- **Two ends.** The last cells fall into two groups, which leave the cells before them in opposite directions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.ordering.tree.changes import Markers
from timeflow.ordering.tree.consensus import MAJORITY
from timeflow.ordering.tree.ends import rejected_ends
from timeflow.ordering.tree.fates import Fates
from timeflow.ordering.tree.forest import Forest
from timeflow.panel.cell_cycle import CELL_CYCLE, led_by_cycle

_STAGES = 12  # Equal spans of pseudotime.
_THIN = 0.2  # A route is thin beside another if it has less than this share of its cells.
_ONWARD = 0.6  # A link leads straight on if this share of its length is away from the root.
_STRAYS = 5  # So few cells make no route.
_FEWEST_STATES = 12  # Fewer have no direction in which they spread.
_LEAK = 1e-6  # From each state to the ground, so that those which are cut off have a finite resistance.

DoubtFields = tuple[str, str, str, float, float]
_MILESTONES = "tf.tl.pseudotime(milestones=)"
_MESSAGES = {
    "loop": "The cells form a loop, both sides of which lead away from the root, so one side may run "
    "backwards. {} For a cycle, pass loop=True to tf.tl.pseudotime. Otherwise name the stages in "
    f"their order with {_MILESTONES}, or remove a short cut with tf.pp.gate.",
    "rival route": "Two routes lead to the same cells, so one may be a short cut and the other run "
    f"backwards. {{}} Name the stages of the true route with {_MILESTONES}, or remove the cells of the "
    "false one with tf.pp.gate. For a cycle, pass loop=True.",
    "sister fates": "One lineage holds cells that may be sister fates or unrelated types, and not stages of "
    f"each other. {{}} Name the stages of each with {_MILESTONES}, or remove one with tf.pp.gate. Their ends "
    "alone, in tf.tl.lineages(terminals=), give each a lineage, but one may still lead through the other.",
    "guessed link": "A link is a guess, so the cells after it may have another parent, or none in the "
    f"sample. {{}} If they belong, name them and their parent with {_MILESTONES}. Otherwise remove "
    "them with tf.pp.gate.",
    CELL_CYCLE: "A branch is a phase of the cell cycle, and may be no fate: {}",
    "brightness": "Nearly all markers {} together, so pseudotime may only follow the cells' brightness, size "
    "or sequencing depth. Check that against scatter or total counts. If it does, keep cells of like size "
    "with tf.pp.gate, or order by the markers= that tell stages apart.",
}


class Evidence(NamedTuple):
    """The `tables` of links and of rejected ends, and the `doubts` that they raise."""

    tables: dict[str, pd.DataFrame]
    doubts: list[DoubtFields]


class _Finding(NamedTuple):
    """A `kind` of doubt, its `evidence` in words, and its stretch of time."""

    kind: str
    evidence: str
    start: float
    end: float


class _Hole(NamedTuple):
    """The cells on each side at one `stage`, and how many bridge the sides later and earlier."""

    stage: int
    smaller: Floats
    larger: Floats
    n_rival: float
    n_earlier: float

    @property
    def is_even(self) -> bool:
        return bool(self.smaller.sum() > _THIN * self.larger.sum())


@dataclass(frozen=True)
class _Network:
    """The states of a `forest`, and the `markers` that describe them."""

    forest: Forest
    markers: Markers

    @cached_property
    def links(self) -> Floats:
        """Count the edges between each two states, in units of one cell's edges."""
        edges = self.forest.cells.edges
        return (edges - np.diag(edges.diagonal())) * self.forest.states.size.sum() / max(edges.sum(), 1)

    @cached_property
    def stage(self) -> Ints:
        return np.minimum(self.forest.time * _STAGES, _STAGES - 1).astype(np.intp)

    def centre(self, cells: Floats) -> Floats:
        """Average some `cells`, which are counted by state."""
        return cells @ self.forest.states.centre / cells.sum()

    def conductance(self, among: Mask, through: Mask) -> Floats:
        """Count the cells that bridge each two states `among` those that the current may pass `through`.

        With the inverse G of their Laplacian, the resistance between i and j is ``Gii + Gjj − 2 Gij``.
        """
        links = self.links[through][:, through]
        units = np.eye(len(links))[:, among[through]]
        inverse = np.linalg.solve(np.diag(links.sum(axis=1) + _LEAK) - links, units)[among[through]]
        return 1 / (np.add.outer(inverse.diagonal(), inverse.diagonal()) - 2 * inverse + _LEAK)

    @cached_property
    def holes(self) -> list[_Hole]:
        """Find the stages whose states lie on two routes, which have parted and will meet again."""
        holes, size = [], self.forest.states.size * (1 - self.forest.barred)
        for stage in range(2, _STAGES - 2):
            here = (self.stage == stage) & (size > 0)
            until, since = self.stage <= stage + 1, self.stage >= stage - 1
            now, later = self.conductance(here, until & since), self.conductance(here, since)
            # Where the graph is in pieces, next to nothing must not count as more than nothing.
            now = np.maximum(now, _LEAK * len(size))
            if not (apart := now < _THIN * later).any():
                continue
            earlier = self.conductance(here, until)
            apart &= (now < _THIN * earlier) & (later > _THIN * earlier)
            if apart.any():
                sides = np.zeros((2, len(size)))
                sides[0, here] = apart[(apart @ size[here]).argmax()]
                sides[1, here] = apart[sides[0, here] > 0].mean(axis=0) > MAJORITY
                larger, smaller = sides * size
                if smaller.sum() > _STRAYS:
                    holes.append(_Hole(stage, smaller, larger, later[apart].max(), earlier[apart].max()))
        return holes


@dataclass(frozen=True)
class _Lineage:
    """A lineage in a `network`: its `cells` in each state, and those that are its `own` alone."""

    network: _Network
    cells: Floats
    own: Floats

    @cached_property
    def states(self) -> Ints:
        """List its states in the order of time."""
        order = np.argsort(self.network.forest.time)
        return order[self.cells[order] > 0]

    @cached_property
    def time(self) -> Floats:
        return self.network.forest.time[self.states]

    @cached_property
    def bridging(self) -> Floats:
        """Count the cells that bridge the moment after each state but the last."""
        onward = np.triu(self.network.links[self.states][:, self.states])
        return np.cumsum(onward.sum(axis=1) - onward.sum(axis=0))[:-1].clip(0)

    @cached_property
    def expected(self) -> Floats:
        """Give the lesser of the most that bridge an earlier moment and the most that bridge a later one."""
        forwards, backwards = (np.maximum.accumulate(self.bridging[::step])[::step] for step in (1, -1))
        return np.minimum(forwards, backwards)

    @cached_property
    def necks(self) -> list[tuple[int, int, int]]:
        """Give the states before and after each thin stretch, and its weakest moment."""
        # Half a cell is added, since small states often share no edge by chance.
        runs = _runs(self.bridging + 0.5 < _THIN * self.expected)
        return [(first, last, first + self.bridging[first:last].argmin()) for first, last in runs]

    @cached_property
    def gaps(self) -> list[int]:
        """List the weakest moments that are thin even beside a neck."""
        return [at for *_, at in self.necks if self.bridging[at] < _THIN**2 * self.expected[at]]

    @cached_property
    def holes(self) -> list[_Hole]:
        """List those that concern it. Another lineage's thin route is no rival of this one."""
        return [h for h in self.network.holes if (h.smaller + h.is_even * h.larger) @ self.cells]

    def holds(self, stages: Floats, start: float, end: float = np.inf) -> bool:
        """Tell whether a stretch holds most of one of the user's `stages`, which are shares by state."""
        return bool((stages @ (self.between(start, end) > 0) > MAJORITY).any())

    def owns(self, cells: Floats) -> bool:
        """Tell whether most of some `cells`, which are counted by state, are its own alone."""
        return bool(cells @ (self.own > 0) > MAJORITY * cells.sum())

    def between(self, start: float = 0, end: float = np.inf) -> Floats:
        """Count its cells in the states from one time to another."""
        time = self.network.forest.time
        return self.cells * ((time >= start) & (time <= end))

    def reach(self, cells: Floats) -> float:
        """Measure from the root to the farthest stage of some `cells` that is not thin beside the others."""
        network = self.network
        sizes = np.bincount(network.stage, cells)
        stages = [
            network.centre(cells * (network.stage == s)) for s in np.flatnonzero(sizes > _THIN * sizes.max())
        ]
        root = network.forest.states.centre[self.states[0]]
        return float(np.linalg.norm(stages - root, axis=1).max())

    def length(self, moment: int) -> float:
        """Average the lengths of the links that bridge a moment. If none does, take the shortest gap."""
        across, states = np.ix_(*np.split(self.states, [moment + 1])), self.network.forest.states
        lengths = states.separation[across] * states.noise
        return float(
            np.average(lengths, weights=self.network.links[across] + _LEAK * (lengths == lengths.min()))
        )

    def neck_doubts(self, named: Floats, is_odd: bool) -> Iterator[_Finding]:
        """Doubt the necks, except those that lead to a stage which the user has `named`.

        If a gap `is_odd`, since all other branches are unbroken, what follows it may not belong at all.
        """
        time = self.time
        for first, last, weakest in self.necks:
            start, end, middle = time[first], time[last], time[weakest : weakest + 2].mean()
            if self.holds(named, middle):
                continue
            before, after = self.between(start - 1 / _STAGES, start), self.between(end, end + 1 / _STAGES)
            evidence = (
                f"Only {self.bridging[weakest]:.1f} cells bridge pseudotimes {start:.2f} and {end:.2f}, "
                f"where {self.expected[weakest]:.0f} bridge others before and after. The later cells have "
                f"{self.network.markers.in_words(before, after)}."
            )
            lead = self.reach(self.between(start=end)) - self.reach(self.between(end=start))
            # No fate has ended before a branch begins, nor at each gap in a series of islands.
            may_end = self.owns(before) and len(self.gaps) <= 1
            # A few strays in a gap make its links short, and not the gap.
            width = np.linalg.norm(self.network.centre(after) - self.network.centre(before))
            if may_end and lead < _ONWARD * (width if weakest in self.gaps else self.length(weakest)):
                yield _Finding("sister fates", evidence, middle, 1)
                return
            if weakest in self.gaps:
                yield _Finding("guessed link", evidence, start, 1 if is_odd else end)
            # A branch that leaves sideways through a neck may be another type, beside the trunk.
            elif not self.owns(before) and self.owns(after) and lead < _ONWARD * width:
                yield _Finding("sister fates", evidence, middle, 1)
                return

    def rivals(self, passed: Floats) -> Iterator[_Finding]:
        """Doubt the times beside a hole, unless the user has named a stage there that is to be `passed`."""
        # A hole shows only at stages whose neighbours are both still apart.
        beside = [any(abs(hole.stage - stage) <= 2 for hole in self.holes) for stage in range(_STAGES)]
        sizes = np.bincount(self.network.stage, self.cells)
        for first, last in _runs(np.array(beside)):
            start, end = first / _STAGES, last / _STAGES
            own = [hole for hole in self.holes if first <= hole.stage < last]
            # If the routes are weakest where they meet, as with doublets of two ends, no time would change.
            # But a lineage that is thin there, beside its later stages, may have taken the short cut.
            is_harmless = all(
                hole.n_rival < hole.n_earlier and sizes[hole.stage] >= _THIN * sizes[hole.stage :].max()
                for hole in own
            )
            if is_harmless or self.holds(passed, start, end):
                continue
            hole = max(own, key=lambda hole: hole.smaller.sum())
            # A cycle has two full sides from the start, and they take up most of its time.
            kind = "loop" if own[0].is_even and end - start > MAJORITY else "rival route"
            evidence = (
                f"At pseudotime {np.average(self.network.forest.time, weights=hole.larger):.2f}, "
                f"{hole.smaller.sum():,.0f} cells lie apart from {hole.larger.sum():,.0f} others, and have "
                f"{self.network.markers.in_words(hole.larger, hole.smaller)}. Later cells join them again."
            )
            yield _Finding(kind, evidence, start, end)

    def two_ends(self, named: Floats) -> Iterator[_Finding]:
        """Split the later half of its own states where they spread most, and compare the parts."""
        network, own = self.network, self.states[self.own[self.states] > 0]
        late = own[len(own) // 2 :]
        if len(late) < _FEWEST_STATES:
            return
        start, points = network.forest.time[late[0]], network.forest.states.centre[late]
        points = points - np.average(points, axis=0, weights=self.cells[late])
        axis = np.linalg.svd(points * np.sqrt(self.cells[late, None]), full_matrices=False)[2][0]
        parts = late[points @ axis > 0], late[points @ axis <= 0], own[len(own) // 4 : len(own) // 2]
        one, other, stem = (self.cells * np.isin(np.arange(len(self.cells)), part) for part in parts)
        steps = [network.centre(cells) - network.centre(stem) for cells in (one, other)]
        if steps[0] @ steps[1] < 0 and not self.holds(named, start):
            smaller, larger = sorted([one, other], key=np.sum)
            evidence = (
                f"After pseudotime {start:.2f}, {smaller.sum():,.0f} cells go one way and "
                f"{larger.sum():,.0f} another. The first have {network.markers.in_words(larger, smaller)}."
            )
            yield _Finding("sister fates", evidence, start, 1)

    def merged(self, ends: Floats, passed: Floats) -> Iterator[_Finding]:
        """Doubt a guided branch that holds two unguided `ends`, unless the first is to be `passed`."""
        time = self.network.forest.time
        held = sorted((end for end in ends.T if self.owns(end)), key=time.dot)
        if len(held) > 1 and not self.holds(passed, start := time @ held[0] - 1 / _STAGES):
            changes = self.network.markers.in_words(held[0], held[-1])
            evidence = f"Without your guides they are two lineages, and the later one has {changes}."
            yield _Finding("sister fates", evidence, start, 1)

    def of_cycle(self, end: Floats) -> Iterator[_Finding]:
        """Doubt a branch if the cell cycle is what sets its `end` apart from the last cells before it."""
        shared, markers = self.states[self.own[self.states] == 0][::-1], self.network.markers
        if len(shared) and self.own.any():
            last = shared[: 1 + np.searchsorted(np.cumsum(self.cells[shared]), self.own.sum())]
            before = np.average(markers.levels[last], axis=0, weights=self.cells[last])
            if evidence := led_by_cycle((end @ markers.levels - before) ** 2, markers.names):
                yield _Finding(CELL_CYCLE, evidence, self.time[self.own[self.states] > 0][0], 1)

    def findings(self, passed: Floats, named: Floats, is_odd: bool) -> list[_Finding]:
        """Give the first explanation that fits: the sides of a loop, for one, are no sisters."""
        if rivals := list(self.rivals(passed)):
            return rivals
        necks = list(self.neck_doubts(named, is_odd))
        return necks if necks and necks[-1].end == 1 else [*necks, *self.two_ends(named)]

    def rows(self) -> Iterator[tuple[object, ...]]:
        """Describe the link from each stage to the next."""
        network = self.network
        stages = np.unique(network.stage[self.states])
        cells = [self.cells * (network.stage == stage) for stage in stages]
        middles = [np.average(network.forest.time, weights=own) for own in cells]
        rivals = {hole.stage: hole.n_rival for hole in self.holes}
        for i in range(1, len(stages)):
            start, end = middles[i - 1 : i + 1]
            moments = np.flatnonzero((self.time[1:] > start) & (self.time[:-1] < end))
            weakest = moments[np.argmin(self.bridging[moments] / (self.expected[moments] + TINY))]
            counts = int(cells[i].sum()), self.bridging[weakest], self.expected[weakest]
            changes = network.markers.changes(*cells[i - 1 : i + 1])
            yield start, end, *counts, rivals.get(stages[i], 0.0), *changes


def weigh_links(
    forest: Forest,
    fates: Fates,
    time: Floats,
    names: list[str],
    markers: Markers,
    settled: Sequence[Sequence[Ints]] = (),
    *,
    loop: bool = False,
) -> Evidence:
    """Test the lineages with these `names`.

    Each of the `settled` guides lists the cells of some stages that a lineage passes, from its root to its
    end. What they decide is not doubted, and nor are the two sides of a `loop` that the user has declared.
    """
    states, network = forest.states, _Network(forest, markers)
    share = states.means(fates.masks.astype(np.float32))
    cells = states.size[:, None] * (share > MAJORITY)
    is_shared = np.count_nonzero(cells, axis=1) > 1

    def by_state(stages: list[Ints]) -> Floats:
        return np.reshape(
            [forest.cells.count(own) / len(own) for own in stages if len(own)], (-1, len(cells))
        )

    passed = by_state([stage for guide in settled for stage in guide[1:-1]])
    named = by_state([stage for guide in settled for stage in guide[1:]])
    lineages = {i: _Lineage(network, own, own * ~is_shared) for i, own in enumerate(cells.T) if own.any()}
    is_odd = len(lineages) > 1 and sum(len(lineage.gaps) for lineage in lineages.values()) == 1
    rows, doubts = [], []
    for index, lineage in lineages.items():
        name, times = names[index], time[fates.masks[:, index]]
        rows += [(name, *row) for row in lineage.rows()]
        findings = [] if loop else lineage.findings(passed, named, is_odd)
        if fates.unguided_ends is not None and not findings:
            findings += lineage.merged(fates.unguided_ends, passed)
        if trend := markers.common_trend(forest.time, lineage.cells):
            findings.append(_Finding("brightness", trend, 0, 1))
        findings += lineage.of_cycle(fates.ends[:, index])
        for kind, evidence, *stretch in findings:
            start, end = np.clip(stretch, times.min(), times.max()).tolist()
            doubts.append((kind, _MESSAGES[kind].format(evidence), name, start, end))

    columns = [
        "lineage",
        "start",
        "end",
        "n_cells",
        "n_bridging",
        "n_expected",
        "n_rival",
        "rising",
        "falling",
    ]
    tables = {
        "links": pd.DataFrame(rows, columns=columns).rename(index=str),
        "rejected_ends": rejected_ends(forest, fates.ends.argmax(axis=0), share, names, markers),
    }
    # Where there is no trajectory at all, there is no more to say.
    return Evidence(tables, [] if fates.doubt else doubts)


def _runs(flags: Mask) -> Ints:
    """Give a row for each run of flags: its first position, and the one past its last."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
