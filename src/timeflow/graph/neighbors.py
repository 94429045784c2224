"""The neighbour graph of a set of cells, and the bridges to its parts that no root can reach."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from timeflow.graph.graph import EdgeCost, Graph, edge_lengths
from timeflow.graph.index import Index
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.rows import Distinct
from timeflow.numerics.threads import over_rows

_TINY = np.finfo(np.float32).tiny
_EDGES_PER_BRIDGE = 5
_POINTS_COMPARED = 30_000


@dataclass(frozen=True)
class CellGraph:
    """Distinct cells as `points`, and the distances from each to the neighbours that it lists."""

    points: Floats
    distinct: Distinct
    distances: sparse.csr_array

    def spacing(self) -> Floats:
        """Give each point's mean distance to its neighbours, or the greatest of these if it has none."""
        listed = np.diff(self.distances.indptr)
        means = self.distances.sum(axis=1) / np.maximum(listed, 1)
        return np.maximum(np.where(listed > 0, means, means.max()), _TINY).astype(np.float32)

    def connectivities(self, graph: Graph) -> sparse.csr_matrix:
        """Weigh each edge by ``exp(−d² / (σ σ′))``, with the :meth:`spacing` at both ends.

        This is the locally scaled kernel of Zelnik-Manor and Perona (2004).
        """
        in_spacings = EdgeCost(node_weight=self.spacing() ** -0.5, power=2)
        similarity = in_spacings.costs(graph.starts, graph.targets, graph.lengths(self.points))
        np.minimum(similarity, 16, out=similarity)  # No edge fades so far that a diffusion map falls apart.
        similarity *= -1
        return self.between_cells(graph.matrix(np.exp(similarity, out=similarity)), symmetric=True)

    def between_cells(self, matrix: sparse.csr_array, *, symmetric: bool = False) -> sparse.csr_matrix:
        """Turn a matrix over points into one over cells. Equal cells get equal rows.

        Zeros are stored as the least positive number, so that sparse operations keep their edges.
        """
        rows = matrix[self.distinct.points]
        np.maximum(rows.data, _TINY, out=rows.data)

        def rename(start: int, stop: int) -> None:  # In place, since this is when memory peaks.
            rows.indices[start:stop] = self.distinct.cells.take(rows.indices[start:stop])

        over_rows(rename, rows.nnz, chunk=200_000)
        n_cells = len(self.distinct.points)
        cells = sparse.csr_matrix((rows.data, rows.indices, rows.indptr), (n_cells, n_cells))
        if not symmetric or n_cells == len(self.points):
            return cells
        # One cell stands for each point, so the links of its equals are still one-way.
        equals = np.flatnonzero(self.distinct.cells[self.distinct.points] != np.arange(n_cells))
        links = cells[equals].tocoo()
        return cells + sparse.csr_matrix((links.data, (links.col, equals[links.row])), cells.shape)


def nearest_neighbors(values: Floats, distinct: Distinct, k: int) -> CellGraph:
    """List the `k` nearest other points of each point."""
    index = Index(values.take(distinct.cells, 0))
    found = index.link(k)
    starts = np.arange(0, found.indices.size + 1, k, dtype=np.int32)
    distances = sparse.csr_array(
        (found.distances.ravel(), found.indices.ravel(), starts), (index.n_points,) * 2
    )
    return CellGraph(index.points, distinct.reordered(index.order), distances)


def given_neighbors(values: Floats, distinct: Distinct, links: sparse.csr_matrix) -> CellGraph:
    """Take the neighbours from the stored entries of another tool's matrix, and measure them in `values`."""
    entries = links.tocoo()
    sources, targets = distinct.points[entries.row], distinct.points[entries.col]
    apart = sources != targets
    pattern = links_between(sources[apart], targets[apart], len(distinct.cells))
    points = values.take(distinct.cells, 0)
    lengths = edge_lengths(pattern.indptr, pattern.indices, points)
    return CellGraph(
        points, distinct, sparse.csr_array((lengths, pattern.indices, pattern.indptr), pattern.shape)
    )


def links_between(sources: Ints, targets: Ints, n_points: int) -> sparse.csr_array:
    """Make a boolean matrix with an entry from each source to its target."""
    ends = sources.astype(np.int32), targets.astype(np.int32)
    return sparse.csr_array((np.ones(len(sources), bool), ends), (n_points, n_points))


def bridge(graph: Graph, points: Floats, roots: Ints) -> tuple[Graph, Mask]:
    """Join each rootless component to its nearest other one until all have a root, and flag their points.

    These are Borůvka's steps towards a minimum spanning forest. Two components that both have a root are
    never joined.
    """
    component = graph.components
    unreachable = ~np.isin(component, component[roots])
    if not unreachable.any():
        return graph, unreachable
    compared = _spread_over(component)
    sources, targets = [], []
    while (rootless := ~np.isin(component, component[roots])).any():
        nearest, gap = _nearest_outside(points[compared], component[compared])
        # Each rootless component's points, from the closest to another component to the farthest.
        ranked = np.flatnonzero(rootless[compared])
        ranked = ranked[np.lexsort((gap[ranked], component[compared[ranked]]))]
        source, target = compared[ranked], compared[nearest[ranked]]
        first = np.searchsorted(component[source], component[source])
        chosen = np.arange(len(source)) - first < _EDGES_PER_BRIDGE
        chosen &= component[target] == component[target[first]]
        sources.append(source[chosen])
        targets.append(target[chosen])
        joins = links_between(component[sources[-1]], component[targets[-1]], component.max() + 1)
        component = connected_components(joins, directed=False)[1][component]
    bridges = links_between(np.concatenate(sources), np.concatenate(targets), graph.n_points)
    return Graph.undirected(graph.matrix() + bridges), unreachable


def _spread_over(component: Ints) -> Ints:
    """Choose the points to compare: all of the small components, and equal shares of the large ones."""
    shuffled = np.random.default_rng(0).permutation(len(component))
    grouped = shuffled[np.argsort(component[shuffled], kind="stable")]
    turn = np.arange(len(component)) - np.searchsorted(component[grouped], component[grouped])
    turns = np.searchsorted(np.cumsum(np.bincount(turn)), _POINTS_COMPARED) + 1
    return shuffled[np.isin(shuffled, grouped[turn < turns])]


def _nearest_outside(points: Floats, component: Ints) -> tuple[Ints, Floats]:
    """Find each point's nearest in another component, whose number must differ in some bit."""
    nearest, gap = np.zeros(len(points), np.intp), np.full(len(points), np.inf)
    for bit in range(int(component.max()).bit_length()):
        ones = (component >> bit) & 1 == 1
        for side in (ones, ~ones):
            queries, others = np.flatnonzero(side), np.flatnonzero(~side)
            found = Index(points[others]).search(points[queries], 1)
            closer = found.distances[:, 0] < gap[queries]
            nearest[queries[closer]] = others[found.indices[closer, 0]]
            gap[queries[closer]] = found.distances[closer, 0]
    return nearest, gap
