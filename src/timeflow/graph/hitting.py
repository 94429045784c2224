"""How long a random walk takes to reach some points."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from timeflow.graph.graph import Graph
from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.numerics.threads import kernel, over_rows

_TOLERANCE = 0.01  # The ranks have long settled by then.


@dataclass(frozen=True)
class Network:
    """A `graph` whose edges have `conductances` of up to 1, and some small `clusters` of its points."""

    graph: Graph
    conductances: Floats
    clusters: Ints

    def hitting_time(self, targets: Ints) -> Floats:
        """Give each point's mean number of steps to the first of the `targets`, or 0 if it can reach none.

        The walk picks one of its point's edges, and crosses it with the chance of its conductance. With the
        degrees d and the Laplacian L of all but the targets, the answer solves ``L h = d`` (Doyle and Snell
        1984). Conjugate gradients alone would carry news one edge further in each round, so each round also
        solves the same problem for the clusters.
        """
        graph, clusters = self.graph, self.clusters
        free = np.isin(graph.components, graph.components[targets])
        free[targets] = False
        edges = graph.starts, graph.targets, self.conductances, free
        diagonal, coarse = np.full(len(free), TINY), np.zeros((clusters.max() + 1,) * 2)
        _coarsen(*edges, clusters, diagonal, coarse)
        coarse = np.linalg.inv(coarse + np.diag(coarse.diagonal() == 0))

        def laplacian(steps: Floats) -> Floats:
            over_rows(_currents, len(steps), *edges, steps, currents := np.zeros(len(steps)))
            return currents

        def guess(residual: Floats) -> Floats:
            return residual / diagonal + free * (coarse @ np.bincount(clusters, residual))[clusters]

        operator, preconditioner = (
            LinearOperator((len(free),) * 2, f, dtype=float) for f in (laplacian, guess)
        )
        return cg(operator, graph.degrees * free.astype(float), rtol=_TOLERANCE, M=preconditioner)[0]


@kernel
def _currents(
    start: int,
    stop: int,
    starts: Ints,
    targets: Ints,
    conductances: Floats,
    free: Mask,
    steps: Floats,
    currents: Floats,
) -> None:
    """Sum differences, which keep their digits however large the steps are."""
    for point in range(start, stop):
        total = 0.0
        for edge in range(np.uint64(starts[point]), np.uint64(starts[point + 1])):
            total += conductances[edge] * (steps[point] - steps[np.uint64(targets[edge])])
        currents[point] = total * free[point]


@kernel
def _coarsen(
    starts: Ints,
    targets: Ints,
    conductances: Floats,
    free: Mask,
    clusters: Ints,
    diagonal: Floats,
    coarse: Floats,
) -> None:
    """Fill in the Laplacian's `diagonal`, and its sums over the clusters."""
    for point in range(len(free)):
        if free[point]:
            own = clusters[point]
            for edge in range(np.uint64(starts[point]), np.uint64(starts[point + 1])):
                target = np.uint64(targets[edge])
                diagonal[point] += conductances[edge]
                coarse[own, clusters[target]] -= conductances[edge] * free[target]
            coarse[own, own] += diagonal[point]
