r"""The default ordering: the consensus of two measures of how far each cell is from the root.

One is the length of its density-driven shortest path through denoised cells (Liarou et al. 2025). An edge of
length :math:`l` costs

.. math:: \big((l + |\Delta \log p| / 2)\, e^{-(z + z') / 8}\big)^2,

so paths go in small steps, along contours of the density :math:`p`, and through crowded places. Lengths and
changes count relative to their means. The crowding :math:`z` at both ends is the z-score of the neighbours'
log density. It is never a flow's, so that no training seed decides where a gap is crossed.

The other is the hitting time of a random walk. It counts every route by the cells that it holds, so one stray
edge cannot mislead it. But it jumps at bottlenecks, so it gives only its ranks, and takes the paths' scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from timeflow.graph.graph import EdgeCost, Graph, Walk, edge_lengths
from timeflow.graph.hitting import Network
from timeflow.numerics.arrays import TINY, Floats, Ints
from timeflow.numerics.outliers import z_scores
from timeflow.numerics.threads import in_threads, side_by_side
from timeflow.ordering.paths.refinement import on_curves
from timeflow.ordering.paths.tree import Ordering, PathTree, shortest_paths, step_lengths
from timeflow.ordering.roots import BULK, find_origins
from timeflow.ordering.tree.states import StateGraph

_DENOISING = 3  # Steps of a random walk.
_RIDGE = 0.25  # With less, paths go round a dense stage. With more, they shun a rare one.
_LONG = 4  # Times the mean length. A longer edge is a stray's, and hardly conducts.


def consensus_ordering(
    graph: Graph, cells: StateGraph, spacing: Floats, log_density: Floats | None, roots: Ints, is_noise: bool
) -> Ordering:
    """Measure from the roots through a connected `graph`. Then place the cells on their lineages' curves."""
    paths = _Paths.of(graph, cells, spacing, log_density)
    found, arms = find_origins(roots, paths.network, cells), np.zeros(graph.n_points, np.int32)
    tree, lengths = paths.measure(np.concatenate(found.origins))
    parts = graph.components[[group[0] for group in found.origins]]
    for part in np.flatnonzero(np.bincount(parts) > 1):
        groups, inside = [found.origins[i] for i in np.flatnonzero(parts == part)], graph.components == part
        if len({cells.continua[group[0]] for group in groups}) == 1:
            each = np.array([paths.measure(own)[1][0] * inside for own in groups])
            joined, arm = _converging(each, groups, cells)
            lengths[:, inside], arms = joined[inside], np.where(inside & (arm > 0), arms.max() + arm, arms)
    costs = paths.cost.costs(graph.starts, graph.targets, paths.edges)
    del paths
    return Ordering(tree, costs, *on_curves(cells, lengths, arms, found, is_noise))


@dataclass(frozen=True)
class _Paths:
    """The `denoised` cells, with their densities in the last two columns, and the lengths of the `edges`."""

    network: Network
    denoised: Floats
    edges: Floats
    cost: EdgeCost

    @classmethod
    def of(cls, graph: Graph, cells: StateGraph, spacing: Floats, log_density: Floats | None) -> Self:
        densities = np.zeros((2, len(spacing)), np.float32)
        if log_density is not None:
            densities[:] = z_scores(log_density), z_scores(-np.log(spacing))
        values = np.column_stack([cells.values, *densities])
        # A cell far from all others must neither drag its neighbours along, nor link them.
        is_alone = spacing > _LONG * np.quantile(spacing, BULK)
        values[is_alone] = values[graph.targets[graph.starts[:-1][is_alone]]]
        denoised = Walk(graph).smooth(values, _DENOISING)
        level, crowding = denoised[:, -2:].T.copy()
        edges = graph.lengths(level)
        level /= 2 * edges.mean() + TINY
        edge_lengths(graph.starts, graph.targets, denoised, cells.values.shape[1], out=edges)
        edges /= edges.mean() + TINY
        if is_alone.any():
            edges[np.repeat(is_alone, graph.degrees) | is_alone[graph.targets]] += _LONG**2
        network = Network(graph, np.square(np.square(_LONG / np.maximum(edges, _LONG))), cells.states.of_cell)
        return cls(
            network, denoised, edges, EdgeCost(level, np.exp(-_RIDGE / 2 * z_scores(crowding)), power=2)
        )

    def measure(self, sources: Ints) -> tuple[PathTree, Floats]:
        """Give the tree of shortest paths, and in two rows the mean of the measures and the paths' own."""
        graph = self.network.graph
        tree, steps = side_by_side(
            lambda: shortest_paths(graph.starts, graph.targets, self.edges, sources, self.cost),
            lambda: self.network.hitting_time(sources),
        )
        length = tree.accumulate(step_lengths(tree, self.denoised, self.denoised.shape[1] - 2))
        # Each separate trajectory is ranked by itself.
        by_steps, by_length = in_threads(
            lambda x: np.argsort(x + 2 * x.max() * graph.components), (steps, length)
        )
        lengths = np.array([length, length])
        lengths[0, by_steps] = (length[by_steps] + length[by_length]) / 2
        return tree, lengths


def _converging(lengths: Floats, groups: Sequence[Ints], cells: StateGraph) -> tuple[Floats, Ints]:
    """Delay the nearer of several origins, so that time rises along each arm up to where they join.

    `lengths` are from each group to every cell. The cell with the greatest product of them lies past the
    joint. Twice an arm is the way to that cell and to the farthest origin, less the way between those two
    (the Gromov product). Also number the cells of each arm but the longest.
    """
    onward = lengths[:, [np.prod(lengths, axis=0).argmax()]]
    lacking, apart = (
        onward.max() - onward,
        lengths[:, groups[int(onward.argmax())]].mean(axis=1, keepdims=True),
    )
    # Origins with cells halfway between them lie in one wide stage, or one after the other, and have no arms.
    # Nor is a side arm most of the cells.
    centres = np.array([cells.values[group].mean(axis=0) for group in groups])
    void = cdist((centres + centres[onward.argmax()]) / 2, cells.states.centre, "sqeuclidean").min(axis=1)
    on_arm = (2 * lengths < apart - lacking) & (lacking > 0) & (2 * void > cells.states.noise**2)[:, None]
    on_arm &= 2 * (on_arm & (lengths > 0)).sum(axis=1, keepdims=True) < np.count_nonzero(lengths[0])
    return (lengths + lacking).min(axis=0), on_arm.any(axis=0) * (1 + on_arm.argmax(axis=0))
