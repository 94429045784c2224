"""What marks the start of a trajectory: stem markers, scores of stemness, and strays among the roots."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from timeflow.graph.graph import Graph, Walk
from timeflow.graph.hitting import Network
from timeflow.graph.index import Index
from timeflow.graph.neighbors import links_between
from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.numerics.groups import group_means, renumbered
from timeflow.ordering.tree.states import StateGraph, States
from timeflow.selection.levels import POSITIVE

BULK = 0.95  # Of the cells. A root that is more than the rest is large.
_MIN_POPULATION = 10  # Fewer roots were picked one by one.
_NEARLY_ALL = 0.9
_NEIGHBORS, _REACH = 5, 2.0  # Roots are of one group within this many times their usual spacing.
_FEWEST, _RAREST = 5, 0.02  # A smaller group is made of strays,
_SPARSEST = 0.1  # and so is one that is this much more diluted by other cells than the largest.
_CORE = 0.75  # Paths start at the roots whose density is this share of their group's mean.

_RIVAL, _ELSEWHERE = 0.9, 4.0
_DIVERSE = 1.2
_EXPLAINED = 0.1
# Each marker with its usual spellings, as protein and as gene.
PLURIPOTENT = {"OCT4": ("OCT3/4", "POU5F1"), "NANOG": (), "TRA-1-60": (), "SSEA-4": ()}
STEM = {
    "CD34": (),
    "CD117": ("c-Kit", "KIT"),
    "CD133": ("PROM1",),
    "CD150": ("SLAMF1",),
    "Sca-1": ("LY6A",),
    "CD90": ("THY1",),
    "CD201": ("EPCR", "PROCR"),
}
LEADING = ("CD34", "CD117", "CD133")  # The others are also on mature cells, so they only refine.
COMMITTED = {
    "CD38": (),
    "CD16/32": (),
    "CD19": (),
    "CD3": ("CD3E",),
    "CD11b": ("ITGAM",),
    "CD14": (),
    "CD123": ("IL3RA",),
    "FceR1": ("FceR1a", "FceRI"),
    "CD235a": ("GYPA", "Ter-119"),
}
ENDOTHELIAL = {"CD73": ("NT5E",), "CD144": ("CDH5", "VE-cadherin"), "CD309": ("FLK1", "KDR", "VEGFR2")}


class Roots(NamedTuple):
    """The cells that were `given`, the groups of `origins` at which paths start, and those `at_zero` time."""

    given: Ints
    origins: list[Ints]
    at_zero: Ints


def find_origins(roots: Ints, network: Network, cells: StateGraph) -> Roots:
    """Part the roots into groups that lie apart.

    A large root is ordered within itself, from the state that a random walk takes longest to leave it from.
    """
    graph, states = network.graph, cells.states
    cores = without_strays(roots, graph, cells.values)
    held, state = np.unique(states.of_cell[cores], return_inverse=True)
    linked = ((cells.edges > 0) | (states.separation < 2))[np.ix_(held, held)]
    group = connected_components(linked)[1][state] * graph.n_points + graph.components[cores]
    groups = [cores[group == label] for label in np.unique(group)]
    # A cell or two beside a real group were named by mistake, unless they were picked for cells of their own.
    main = max(groups, key=len)
    ties = graph.components if len(roots) >= _MIN_POPULATION else cells.continua
    groups = [own for own in groups if len(own) > min(2, len(main) / 2 - 1) or ties[own[0]] != ties[main[0]]]
    if len(roots) < max((1 - BULK) * graph.n_points, _MIN_POPULATION):
        return Roots(roots, groups, roots)
    outside = np.flatnonzero((cells.count(roots) < states.size / 2)[states.of_cell])
    stay = states.means(network.hitting_time(outside))[states.of_cell]
    groups = [own[stay[own] == stay[own].max()] for own in groups]
    return Roots(roots, groups, np.concatenate(groups))


def without_strays(roots: Ints, graph: Graph, points: Floats) -> Ints:
    """Keep the core of each real group of roots, however small that is beside the others.

    A root's density is the chance that a short random walk from it ends on a root.
    """
    if len(roots) < _MIN_POPULATION:
        return roots
    parts, part, n_roots = np.unique(graph.components[roots], return_inverse=True, return_counts=True)
    main = n_roots.argmax()
    is_island = n_roots[main] >= _NEARLY_ALL * np.sum(graph.components == parts[main])

    group = renumbered(_groups(points[roots]) * len(parts) + part)
    size = np.bincount(group)
    density = Walk(graph).average(np.bincount(roots, minlength=graph.n_points).astype(float), 8)[roots]
    usual = group_means(density, group)
    real = (size >= max(_FEWEST, _RAREST * len(roots))) & (usual >= _SPARSEST * usual[size.argmax()])
    kept = real[group]
    # A part of the graph keeps even a lone root, unless the population is an island from which it descends.
    kept |= ~np.isin(part, part[kept]) & ((part == main) | ~is_island)
    return roots[kept & (density >= _CORE * usual[group])]


def _groups(points: Floats) -> Ints:
    index = Index(points)
    found = index.link(_NEIGHBORS)
    one, slot = np.nonzero(found.distances <= _REACH * np.median(found.distances))
    links = links_between(index.order[one], index.order[found.indices[one, slot]], len(points))
    return connected_components(links, directed=False)[1].astype(np.intp)


@dataclass(frozen=True)
class Evidence:
    """A `score` for each state, higher for the earlier, its `basis`, and any reason to `doubt` it."""

    basis: str
    score: Floats
    doubt: str | None = None
    high: tuple[str, ...] = ()
    low: tuple[str, ...] = ()
    """The markers that tell the earliest cells within the best states."""

    @property
    def best(self) -> Mask:
        """Flag the states that score nearly as well as any."""
        return self.score >= _RIVAL * self.score.max()


def from_captures(states: States, capture: Ints, key: str) -> Evidence:
    """Score the states by how early their cells were captured."""
    first = states.means(capture == 0)
    # Among the purest states, the start is the one least like the later cells.
    later = np.average(states.centre, axis=0, weights=states.size * (1 - first) + TINY)
    remoteness = np.linalg.norm(states.centre - later, axis=1)
    score = first + 0.05 * remoteness / max(remoteness.max(), TINY)
    # The share of the variance that the states explain, less what as many random groups would.
    share, spare = np.mean(capture == 0), max(len(capture) - len(first), 1)
    mixed = 1 - (states.size @ (first * (1 - first))) / (share * (1 - share) * spare) < _EXPLAINED
    doubt = "cells of the first capture are mixed with later ones" if mixed else None
    return Evidence(f"the earliest capture time in obs[{key!r}]", score, doubt)


def agrees(evidence: Evidence, states: States, capture: Ints) -> bool:
    """Tell whether the best states have their share of the first capture."""
    best = evidence.best[states.of_cell]
    return bool(np.mean(capture[best] == 0) >= 0.5 * np.mean(capture == 0))


def from_diversity(states: States, genes_detected: Floats) -> Evidence:
    """Score the states by the number of genes that their cells express, which falls as cells mature."""
    score = states.means(genes_detected)
    flat = score.max() < _DIVERSE * np.median(genes_detected)
    doubt = (
        "no population expresses clearly more genes than the rest"
        if flat
        else _rival_state(states, score - score.min())
    )
    return Evidence("the number of genes detected", score, doubt)


def from_shape(states: States, n_ends: int) -> Evidence:
    """Rank the far ends of the data first. They are candidates only: a shape has no direction."""
    score = np.zeros(len(states.size))
    distance = np.linalg.norm(states.centre - np.average(states.centre, axis=0, weights=states.size), axis=1)
    for rank in range(n_ends):
        end = int((distance * ~states.doublets).argmax())
        score[end] = max(score[end], n_ends - rank)
        distance = np.minimum(distance, states.separation[end] * states.noise)
    doubt = "there are no capture times, known stem markers or gene counts to tell the start from the end"
    return Evidence("the ends of the data", score, doubt)


def runners_up(states: States, score: Floats, count: int) -> list[int]:
    """List the best states, leaving out those that lie right beside a better one."""
    chosen: list[int] = []
    for state in np.argsort(-score, kind="stable"):
        if len(chosen) < count and (states.separation[state][chosen] > 1.5).all():
            chosen.append(int(state))
    return chosen


def _rival_state(states: States, score: Floats) -> str | None:
    """Give a reason for doubt if a distant state scores nearly as well as the best."""
    rivals = (score >= _RIVAL * score.max()) & (states.separation[score.argmax()] > _ELSEWHERE)
    return "two populations far apart match about equally well" if rivals.any() else None


def from_markers(states: States, markers: dict[str, Floats]) -> Evidence | None:
    """Score the states by stem markers. `markers` holds those of the known ones that the panel has."""
    level = {name: _level(states, values) for name, values in markers.items()}
    leading = [name for name in PLURIPOTENT if name in level and level[name].max() >= POSITIVE]
    leading = leading or [name for name in LEADING if name in level]
    if not leading:
        return None

    def shares(names: list[str]) -> Floats:
        # As a share of each marker's own range, so that a bright dye does not outvote a dim one.
        rows = [(level[name] - level[name].min()) / max(np.ptp(level[name]), POSITIVE) for name in names]
        return np.reshape(rows, (len(names), len(states.size)))

    score = shares(leading).mean(axis=0)
    refining = [name for name in STEM if name in level and name not in LEADING]
    against = [name for name in COMMITTED if name in level]
    score += (score >= 0.7 * score.max()) * (
        1 + 0.25 * shares(refining).sum(axis=0) - 0.5 * shares(against).sum(axis=0)
    )
    best = int(score.argmax())
    basis = f"high {', '.join(leading + refining)}" + (f" and low {', '.join(against)}" if against else "")
    if max(level[name][best] for name in leading) < POSITIVE:
        return Evidence(basis, score, f"no population is clearly positive for {' or '.join(leading)}")
    if vascular := [name for name in ENDOTHELIAL if name in level and level[name][best] >= POSITIVE / 2]:
        return Evidence(basis, score, f"the best match is also high in {vascular[0]}, as endothelium is")
    positive = tuple(name for name in leading + refining if level[name][best] >= POSITIVE)
    return Evidence(basis, score, _rival_state(states, score), high=positive, low=tuple(against))


def _level(states: States, values: Floats) -> Floats:
    """Give each state's mean above the usual level, in standard deviations within states."""
    means = states.means(values)
    return (means - np.quantile(means, 0.25)) / max((values - means[states.of_cell]).std(), TINY)
