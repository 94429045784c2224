"""Find the lineages of ordered cells, and each cell's place on them."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.graph.graph import Graph
from timeflow.core.graph.walk import Walk
from timeflow.core.lineages.attachment import attach
from timeflow.core.lineages.branching import Branching, Segment, find_branching
from timeflow.core.lineages.states import States, find_states
from timeflow.core.outliers import clip_outliers
from timeflow.core.paths.roots import without_strays

_SMOOTHING = 3
_SOFTNESS = 0.02  # A step back by about this much pseudotime is still likely.
_ROOT_REACH = 1.5  # States this near the root, in units of the noise, are undecided.


@dataclass(frozen=True)
class Fates:
    """Cells × lineages `probabilities` and `masks`, the `weak` cells, and the tree over the `states`."""

    probabilities: Floats
    masks: Mask
    weak: Mask
    states: States
    tips: list[int]
    segments: list[Segment]


def find_fates(
    graph: Graph, values: Floats, time: Floats, origin: Ints, roots: Ints, terminals: list[Ints] | None
) -> Fates:
    """Find lineages that end at the groups of cells in `terminals`, or else wherever the data end."""
    walk, roots = Walk(graph), without_strays(roots, graph)
    states = find_states(graph, walk, clip_outliers(values))
    state_time = states.means(time)
    state_origin = np.zeros(len(state_time), np.intp)
    state_origin[states.of_cell] = origin
    root_states = np.unique(states.of_cell[roots])
    state_origin[states.of_cell[roots]] = origin[roots]
    attachment = attach(states, state_time, state_origin, root_states)
    wanted = _terminal_states(states, state_time, terminals) if terminals else None
    tree = find_branching(states, attachment.links, state_time, wanted)

    on_lineage = _state_masks(tree, states, state_time, root_states)
    absorbed = _absorption(attachment.links, state_time, tree.tips, states.size)
    by_state = np.column_stack([absorbed, on_lineage, attachment.weak]).astype(np.float32)
    # Averaging over neighbours puts the borders between cells, not between states.
    by_cell = walk.average(by_state[states.of_cell], _SMOOTHING)
    probabilities, votes = np.split(by_cell[:, :-1], 2, axis=1)
    masks = np.where((votes > 0.5).any(axis=1, keepdims=True), votes > 0.5, on_lineage[states.of_cell])
    for lineage, cells in enumerate(terminals or ()):
        probabilities[cells] = masks[cells] = np.arange(len(tree.tips)) == lineage
    probabilities = probabilities / probabilities.sum(axis=1, keepdims=True, dtype=np.float64)
    return Fates(probabilities, masks, by_cell[:, -1] > 0.5, states, tree.tips, tree.segments)


def _terminal_states(states: States, time: Floats, terminals: list[Ints]) -> list[int]:
    """Take the latest state that each group of cells has a real part in."""
    tips = []
    for cells in terminals:
        counts = np.bincount(states.of_cell[cells], minlength=len(time))
        held = np.flatnonzero(
            (counts >= 0.3 * counts.max()) & (counts / states.size >= 0.5 * (counts / states.size).max())
        )
        tips.append(int(held[time[held].argmax()] if len(held) else counts.argmax()))
    if len(set(tips)) < len(tips):
        raise ValueError("Two of the terminal states are too alike to tell apart. Name only one of them.")
    return tips


def _state_masks(tree: Branching, states: States, time: Floats, roots: Ints) -> Mask:
    """Tell for each state which lineages it lies on."""
    leads_to = np.zeros((len(tree.segments) + 1, len(tree.tips)), bool)
    for index, segment in enumerate(tree.segments):
        leads_to[index, list(segment.lineages)] = True
    masks = leads_to[tree.segment_of]
    # The cloud around a root spans some pseudotime, which must not make a part of it look committed.
    for root in roots:
        around = (states.separation[root] <= _ROOT_REACH) & (time <= time[root] + 0.1)
        for index, segment in enumerate(tree.segments):
            if segment.parent is None and (leads_to[index] & masks[root]).any():
                masks[around] = leads_to[index]
    return masks


def _absorption(links: Floats, time: Floats, tips: list[int], size: Ints) -> Floats:
    """Give the chance that a walk from each state, which seldom steps back in time, ends at each tip."""
    steps = links * (expit((time - time[:, None]) / _SOFTNESS) + 1e-3)
    steps[tips] = 0
    # A trace of loss keeps the system solvable where no tip can be reached.
    steps /= (1 + 1e-12) * np.maximum(steps.sum(axis=1, keepdims=True), 1e-300)
    ends = np.linalg.solve(np.eye(len(time)) - steps, np.eye(len(time))[:, tips]).clip(0)
    # Such states get the mean fate, which says nothing about them.
    ends[ends.sum(axis=1) < 1e-9] = size @ ends
    return ends / ends.sum(axis=1, keepdims=True)
