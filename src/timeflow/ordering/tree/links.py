"""Weigh the evidence for each link of the lineages, and doubt the stretches that it does not bear out.

A lineage claims that its cells form one unbroken strand in time. To test that, the cells are clustered into
stages, and the graph's edges between stages are read as a network of conductors (Doyle and Snell 1984). The
effective conductance between two stages is the number of cells that bridge them, over all routes. A stretch
with no dip in its density gives a tenth or more of the geometric mean of their sizes.

The claim fails in two ways. A stage is hardly bridged to the one before it: the link is a guess. Or two
stages of the same time are hardly bridged by the cells of that time: there are two strands. Those are rival
routes if later cells join them again, and otherwise sister fates.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.ordering.tree.consensus import MAJORITY
from timeflow.ordering.tree.fates import Fates
from timeflow.ordering.tree.forest import Forest
from timeflow.ordering.tree.skeleton import CLEAR, PROMINENT, Skeleton, prune

_CLUSTERINGS = 5  # A stretch is doubted if most of them doubt it, so that no one border decides.
_CONTINUOUS = 0.1
_THIN, _EMPTY = 0.2, 0.06  # Shares of the cells that would bridge a continuous stretch.
_HALF_A_CELL = 0.5  # Added to the count between strands, since small stages often share no edge by chance.
_SMALLEST = 0.025  # A stage with a smaller share of its lineage's cells may be junk, and only conducts.
_SIDEWAYS, _ONWARD = 0.4, 0.75  # How far a link leads away from the root, as a share of its length.
_SPREAD = 2  # A stage's times lie within this many standard deviations.
_LISTED = 3  # Markers for each link, and ends that were passed over in each clustering.
_PEERS = 0.1  # A rejected end is compared with the cells that are about this near in time.
_LEAST_PROMINENCE = PROMINENT / 5
_UNIFORM, _FEWEST_MARKERS = 0.85, 5  # The cosine between the markers' changes and an equal change of all.

DoubtFields = tuple[str, str, str, float, float]
_MILESTONES = "tf.tl.pseudotime(milestones=)"
_MESSAGES = {
    "loop": "The cells form a loop, both sides of which lead away from the root, so one side may run "
    "backwards. {evidence} For a cycle, pass loop=True to tf.tl.pseudotime. Otherwise name the stages in "
    f"their order with {_MILESTONES}.",
    "rival route": "Two routes lead to the same cells, so one may be a short cut and the other run "
    f"backwards. {{evidence}} Name a stage of the true route with {_MILESTONES}, or remove the cells of the "
    "false one with tf.pp.gate. For a cycle, pass loop=True.",
    "sister fates": "One lineage holds cells that may be sister fates, and not stages of each other. "
    "{evidence} Name both ends with tf.tl.lineages(terminals=), or remove one with tf.pp.gate. If they are "
    f"stages, give their order with {_MILESTONES}.",
    "guessed link": "A link is a guess, so the cells after it may have another parent, or none in the "
    f"sample. {{evidence}} If they belong, name them and their parent with {_MILESTONES}. Otherwise remove "
    "them with tf.pp.gate.",
}


class Markers(NamedTuple):
    """The `levels` of the markers or genes with these `names`, as states × markers."""

    levels: Floats
    names: Sequence[str]

    def changes(self, difference: Floats) -> tuple[str, str]:
        """List those that rise most and those that fall most, with at least half the greatest change."""
        ranked = np.argsort(-np.abs(difference))[:_LISTED]
        ranked = ranked[np.abs(difference[ranked]) > np.abs(difference).max(initial=0) / 2]
        rising, falling = ([self.names[i] for i in ranked if sign * difference[i] > 0] for sign in (1, -1))
        return ", ".join(rising), ", ".join(falling)


class Evidence(NamedTuple):
    """The `tables` of links and of rejected ends, and the `doubts` that they raise."""

    tables: dict[str, pd.DataFrame]
    doubts: list[DoubtFields]


class _Finding(NamedTuple):
    """What one clustering doubts: its stages `one` and `other`, and the times from `start` to `end`."""

    kind: str
    stages: "_Stages"
    one: int
    other: int
    n_bridging: float
    start: float
    end: float
    lineages: Mask

    def message(self, markers: Markers) -> str:
        stages, pair = self.stages, [self.one, self.other]
        changes = _in_words(*markers.changes(stages.difference(markers.levels, *pair)))
        evidence = (
            "Of two groups of cells, at pseudotimes {:.2f} and {:.2f}, ".format(*stages.time[pair])
            + f"the second has {changes}. Only {self.n_bridging:.1f} cells bridge them, "
            f"where a continuous stretch would have {stages.expected[self.one, self.other]:.0f} or more."
        )
        return _MESSAGES[self.kind].format(evidence=evidence)


class _End(NamedTuple):
    """An end that is no lineage: its `size` in each state, and how it differs from its `lineage`."""

    size: Ints
    lineage: str
    pseudotime: float
    n_cells: int
    prominence: float
    distance: float
    higher: str
    lower: str


@dataclass(frozen=True)
class _Stages:
    """One clustering's stages: their mean `time`, its `sd`, and their cells' `share` on each lineage."""

    skeleton: Skeleton
    time: Floats
    sd: Floats
    share: Floats

    @classmethod
    def of(cls, skeleton: Skeleton, by_state: Floats) -> "_Stages":
        """`by_state` has the states' means of the time, of its square, and of each lineage's mask."""
        means = skeleton.populations.means(by_state)
        time = means[:, 0]
        return cls(skeleton, time, np.sqrt(np.maximum(means[:, 1] - time**2, 0)), means[:, 2:])

    @cached_property
    def on(self) -> Mask:
        """Flag each stage's lineages."""
        return self.share > MAJORITY

    @cached_property
    def is_large(self) -> Mask:
        size, is_root = self.skeleton.populations.size, self.skeleton.is_root
        return is_root | (self.on & (size[:, None] >= _SMALLEST * size @ self.share)).any(axis=1)

    @cached_property
    def links(self) -> Floats:
        """Count the edges between each two stages, in units of one cell's edges."""
        populations = self.skeleton.populations
        links = populations.edges * populations.size.sum() / populations.volume.sum()
        return links - np.diag(links.diagonal())

    @cached_property
    def expected(self) -> Floats:
        size = self.skeleton.populations.size
        return _CONTINUOUS * np.sqrt(np.outer(size, size))

    @cached_property
    def earlier(self) -> Mask:
        """Flag in each row the stages that come before that one."""
        time = np.where(self.skeleton.is_root, -1, self.time)
        return time < time[:, None]

    @cached_property
    def tree(self) -> Skeleton:
        """Follow the times: a stage's parent is the earlier one with the most links, or else the nearest."""
        populations, is_root = self.skeleton.populations, self.skeleton.is_root
        closeness = self.links + 1e-3 * populations.noise / (populations.distances + 1e-30)
        parent = np.where(self.earlier & self.is_large, closeness, -1).argmax(axis=1)
        return Skeleton(populations, np.where(is_root, np.arange(len(parent)), parent))

    @cached_property
    def bridging(self) -> Floats:
        """Count the cells that bridge each stage and its parent."""
        parent = self.tree.parent
        total = self.conductance(np.ones_like(self.earlier), np.unique(parent))
        return total[np.arange(len(total)), parent]

    def conductance(self, through: Mask, sources: Ints) -> Floats:
        """Give the effective conductance from some stages to all, by way of their rows of `through`.

        With stage i grounded, the resistance to j is entry j, j of the inverse of the graph's Laplacian.
        """
        unit = np.eye(len(through))
        passable = (through | (unit > 0))[sources]
        links = self.links * passable[:, :, None] * passable[:, None]
        # Stages that are cut off leak a little, so that there is an inverse.
        laplacians = unit * (links.sum(axis=2) + 1e-6 + 1e6 * unit[sources])[:, None] - links
        conductance = np.zeros_like(unit)
        conductance[sources] = 1 / np.linalg.inv(laplacians).diagonal(axis1=1, axis2=2)
        return np.maximum(conductance, conductance.T)

    def difference(self, levels: Floats, one: int, other: int) -> Floats:
        """Subtract the mean of the states' `levels` in `one` stage from that in the `other`."""
        populations = self.skeleton.populations
        weights = (np.eye(len(self.time))[other] - np.eye(len(self.time))[one]) / populations.size
        return (weights[populations.of_state] * populations.state_size) @ levels

    def holding(self, selections: Sequence[Ints]) -> Floats:
        """Give the share of each selection of cells, by their states, that lies in each stage."""
        of_state, n_stages = self.skeleton.populations.of_state, len(self.time)
        counts = [np.bincount(of_state[states], minlength=n_stages) / len(states) for states in selections]
        return np.reshape(counts, (-1, n_stages))

    def gaps(self, named: Floats) -> Iterator[_Finding]:
        """Find the thin links. One that leads to stages which the user has `named` is settled."""
        tree, distances = self.tree, self.skeleton.populations.distances
        depth, margin = distances[tree.is_root].min(axis=0), _SPREAD * self.sd
        held = self.bridging / self.expected[np.arange(len(depth)), tree.parent]
        for stage in np.flatnonzero(self.is_large & ~tree.is_root & (held < _THIN)).tolist():
            parent, beyond = tree.parent[stage], tree.routes[:, stage] & self.is_large
            if (named @ beyond > MAJORITY).any():
                continue
            # A later stage lies farther from the root than all before it, and a sister about as far.
            lead = (depth[beyond].max() - depth[self.earlier[stage] & self.is_large].max()) / tree.step[stage]
            in_series = (self.on[stage] >= self.on[parent]).all()
            stretch = self.time[stage] - margin[stage], np.inf
            if in_series and lead > _ONWARD:
                stretch = tuple(sorted([self.time[parent] + margin[parent], stretch[0]]))
            are_sisters = in_series and lead < _SIDEWAYS
            if are_sisters or held[stage] < _EMPTY:
                kind = "sister fates" if are_sisters else "guessed link"
                yield _Finding(kind, self, parent, stage, self.bridging[stage], *stretch, self.on[stage])

    def strands(self, named: Floats, passed: Floats) -> Iterator[_Finding]:
        """Find stages of one time that lie apart. A route is settled if it has stages to be `passed`."""
        routes, margin = self.tree.routes, _SPREAD * self.sd
        at_once = np.abs(self.time - self.time[:, None]) < self.sd + self.sd[:, None]
        bridging = self.conductance(at_once, np.flatnonzero(self.is_large))
        apart = at_once & (bridging + _HALF_A_CELL < _THIN * self.expected)
        # Strands from different roots are what the user asked for.
        apart = np.triu(apart & np.outer(self.is_large, self.is_large) & (routes @ routes.T), 1)
        if not apart.any():
            return
        ends = np.unique(np.nonzero(apart))
        before, after = self.conductance(self.earlier, ends), self.conductance(self.earlier.T, ends)
        rejoin = apart & (after > np.maximum(before, _EMPTY * self.expected))
        sides = routes[:, None] ^ routes
        # The sides of a loop are no sisters, however far they are from where they meet.
        in_loop = sides[rejoin].any(axis=0)
        sisters = apart & (self.on @ self.on.T) & ~np.outer(in_loop, in_loop)
        for one, other in zip(*np.nonzero(rejoin | sisters), strict=True):
            arms, kind = sides[one, other], "sister fates"
            if rejoin[one, other]:
                # A cycle holds most cells, and has no place that is far thinner than the rest.
                links, size = self.bridging[arms], self.skeleton.populations.size
                is_cycle = size @ arms > MAJORITY * size.sum() and links.min() > _THIN * np.median(links)
                kind = "loop" if is_cycle else "rival route"
            if ((passed @ in_loop if rejoin[one, other] else named @ arms) > MAJORITY).any():
                continue
            stretch = (self.time - margin)[arms].min(), (self.time + margin)[arms].max()
            lineages = self.on[one] | self.on[other]
            yield _Finding(kind, self, one, other, bridging[one, other], *stretch, lineages)

    def next_ends(self, ends: Ints, barred: Floats) -> tuple[Floats, Floats]:
        """Give each state's prominence as an end beside the `ends`, and its distance from their routes."""
        skeleton, populations = self.skeleton, self.skeleton.populations
        kept, junk = np.unique(populations.of_state[ends]).tolist(), populations.means(barred)
        tips = prune(skeleton, self.time, junk, kept=kept, n_tips=len(kept) + _LISTED)
        prominence = np.array([0 if stage in kept else tips.get(stage, 0) for stage in range(len(junk))])
        squared = skeleton.project(populations.distances**2)[0][:, skeleton.routes[kept].any(axis=0)]
        distance = np.sqrt(squared.min(axis=1)) / populations.noise
        return prominence[populations.of_state], distance[populations.of_state]

    def table(self, names: Sequence[str], markers: Markers) -> pd.DataFrame:
        """Give a row for each link of each lineage, in the order of time."""
        tree, order = self.tree, np.argsort(self.time)
        lineage, stage = np.nonzero((self.on.T & self.is_large & ~tree.is_root)[:, order])
        stage = order[stage]
        parent, levels = tree.parent[stage], tree.populations.means(markers.levels)
        changes = [markers.changes(difference) for difference in levels[stage] - levels[parent]]
        rising, falling = np.array(changes, object).reshape(-1, 2).T
        columns = {
            "lineage": np.array(names, object)[lineage],
            "start": self.time[parent],
            "end": self.time[stage],
            "n_cells": tree.populations.size[stage].round().astype(int),
            "n_bridging": self.bridging[stage],
            "n_expected": self.expected[stage, parent],
            "n_rival": (self.links * (self.earlier & ~tree.routes)).sum(axis=1)[stage],
            "rising": rising,
            "falling": falling,
        }
        return pd.DataFrame(columns).rename(index=str)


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
    states = forest.states
    share = states.means(fates.masks.astype(np.float32))
    by_state = np.column_stack([forest.time, states.means(time**2), share])
    clusterings = [_Stages.of(skeleton, by_state) for skeleton in forest.skeletons(_CLUSTERINGS)]

    guides = [[states.of_cell[cells] for cells in guide if len(cells)] for guide in settled]
    passed = [stage for guide in guides for stage in guide[1:-1]]
    named = [stage for guide in guides for stage in guide[1:]]
    # Weakly attached lineages have a doubt of their own.
    weak = np.flatnonzero(states.means(fates.weak * 1.0) @ fates.ends > MAJORITY)
    named += [fates.ends[:, [lineage]].argmax(axis=0) for lineage in weak]

    findings: list[_Finding] = []
    for stages in clusterings:
        findings += stages.gaps(held := stages.holding(named))
        findings += () if loop else stages.strands(held, stages.holding(passed))
    doubts: list[DoubtFields] = []
    for lineage, name in enumerate(names):
        own = time[fates.masks[:, lineage]]
        span = float(own.min(initial=1)), float(own.max(initial=0))
        doubts += _agreed([f for f in findings if f.lineages[lineage]], name, span, markers)
        doubts += _brightness(forest.time, states.size * share[:, lineage], name, span, markers)

    ends = list(_rejected_ends(forest, fates, clusterings, share, names, markers))
    doubts += [] if loop else list(_end_doubts(ends, doubts, named))
    tables = {
        "links": clusterings[0].table(names, markers),
        "rejected_ends": pd.DataFrame(ends, columns=_End._fields).drop(columns="size").rename(index=str),
    }
    # Where there is no trajectory at all, there is no more to say.
    return Evidence(tables, [] if fates.doubt else doubts)


def _in_words(higher: str, lower: str) -> str:
    changes = [f"{word} {names}" for word, names in [("more", higher), ("less", lower)] if names]
    return " and ".join(changes) or "other values"


def _agreed(
    findings: list[_Finding], lineage: str, span: tuple[float, float], markers: Markers
) -> Iterator[DoubtFields]:
    """Doubt each stretch that most clusterings doubt, for the reason that most of them give."""
    stretches = np.clip(np.reshape([(f.start, f.end) for f in findings], (-1, 2)), *span)
    borders = np.unique(stretches)
    covers = (stretches[:, :1] <= borders[:-1]) & (stretches[:, 1:] >= borders[1:])
    voters = np.array([id(finding.stages) for finding in findings])
    agreed = [len(set(voters[column])) > MAJORITY * _CLUSTERINGS for column in covers.T]
    for first, last in np.flatnonzero(np.diff([False, *agreed, False])).reshape(-1, 2):
        overlap = covers[:, first:last] @ np.diff(borders)[first:last]
        ranked = [findings[index] for index in np.argsort(-overlap, kind="stable") if overlap[index]]
        votes = Counter(kind for kind, _ in dict.fromkeys((f.kind, id(f.stages)) for f in ranked))
        kind = max(votes, key=votes.__getitem__)
        message = next(finding for finding in ranked if finding.kind == kind).message(markers)
        yield kind, message, lineage, float(borders[first]), float(borders[last])


def _brightness(
    time: Floats, weights: Floats, lineage: str, span: tuple[float, float], markers: Markers
) -> Iterator[DoubtFields]:
    """Doubt a lineage along which all markers move one way, as they do with a cell's size or depth."""
    if len(markers.names) < _FEWEST_MARKERS or not weights.any():
        return
    slopes = (weights * (time - np.average(time, weights=weights))) @ markers.levels
    # Square roots keep a few abundant genes from outweighing the rest.
    slopes = np.sign(slopes) * np.sqrt(np.abs(slopes))
    if abs(slopes.mean()) > _UNIFORM * np.sqrt(np.mean(slopes**2)):
        message = (
            f"Nearly all markers {'rise' if slopes.mean() > 0 else 'fall'} together, so pseudotime may only "
            "follow the cells' brightness, size or sequencing depth. Check that against scatter or total "
            "counts. If it does, keep cells of like size with tf.pp.gate, or order by the markers= that tell "
            "stages apart."
        )
        yield "brightness", message, lineage, *span


def _rejected_ends(
    forest: Forest,
    fates: Fates,
    clusterings: list[_Stages],
    share: Floats,
    names: list[str],
    markers: Markers,
) -> Iterator[_End]:
    """Find the ends that the trees would take next. `share` is that of each state's cells on each lineage."""
    states, ends = forest.states, fates.ends.argmax(axis=0)
    labels = np.array([stages.skeleton.populations.of_state for stages in clusterings])
    prominences, distances = zip(
        *(stages.next_ends(ends, forest.barred) for stages in clusterings), strict=True
    )
    prominence, distance = np.mean(prominences, axis=0), np.median(distances, axis=0)
    while prominence[state := prominence.argmax()] > _LEAST_PROMINENCE:
        together = labels == labels[:, [state]]
        size = states.size * (together.mean(axis=0) > MAJORITY)
        lineage, time = (size @ share).argmax(), float(np.average(forest.time, weights=size))
        nearness = np.exp(-(((forest.time - time) / _PEERS) ** 2))
        peers = (states.size - size) * share[:, lineage] * nearness + 1e-30
        changes = markers.changes((size / size.sum() - peers / peers.sum()) @ markers.levels)
        name = names[lineage] if size @ share[:, lineage] > MAJORITY * size.sum() else ""
        yield _End(size, name, time, size.sum(), prominence[state], distance[state], *changes)
        prominence[together.any(axis=0)] = 0


def _end_doubts(ends: list[_End], stretches: list[DoubtFields], named: list[Ints]) -> Iterator[DoubtFields]:
    """Doubt the prominent ends that lie clearly off the tree, unless a stretch or a guide has them."""
    for end in ends:
        is_named = any(np.mean(end.size[states] > 0) > MAJORITY for states in named)
        is_doubted = any(name == end.lineage and a <= end.pseudotime <= b for *_, name, a, b in stretches)
        if (
            end.lineage
            and not (is_named or is_doubted)
            and end.prominence > PROMINENT / 2
            and end.distance > CLEAR
        ):
            message = (
                f"{end.n_cells:,} cells at pseudotime {end.pseudotime:.2f} nearly became a lineage of their "
                f"own. They have {_in_words(end.higher, end.lower)} than the others of {end.lineage!r}. If "
                "they are a fate, name all the ends with tf.tl.lineages(terminals=)."
            )
            yield "rejected end", message, end.lineage, np.nan, np.nan
