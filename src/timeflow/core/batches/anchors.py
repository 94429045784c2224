"""Remove what one curve for each marker leaves between anchor samples, population by population.

As in CytoNorm (Van Gassen et al. 2020), the anchors are clustered, and each population's quantiles in each
batch are carried to a common goal. Here a correction is kept only as far as it exceeds its sampling error,
and a cell between populations gets a blend of theirs, so that no trajectory is torn at a cluster's edge.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from timeflow.core.arrays import Floats, Ints
from timeflow.core.cohort.staining import CELLS_PER_POPULATION, N_POPULATIONS, floors, garrote, sampled
from timeflow.core.partition import N_KNOTS, Partition
from timeflow.core.quantile_maps import Quantiles, SortedCells
from timeflow.core.threads import in_threads, kernel

_MOST_POPULATIONS = 10  # The small ones of the matching are merged to CytoNorm's usual number.
_POOL_CELLS = 40_000
_FEWEST_IN_POPULATION = 20
_CHANCE = 1.0  # The mean square of differences in quantiles, over their sampling variance.
_FAINT = 0.01  # Populations with less than this share of the nearest one's weight are left out of a blend.
_CHUNK = 16_384


@dataclass(frozen=True)
class PopulationMoves:
    """How far each population's cells move at the partition's knots: batches × populations × markers × knots.

    Each centre of the `partition` belongs to one of the `populations`. A cell weighs them by a Gaussian
    kernel of the given `variance`.
    """

    partition: Partition
    populations: Ints
    variance: float
    moves: Floats

    @classmethod
    def of(cls, anchors: list[Floats], goal: int | None = None) -> Self:
        """Fit the anchors of each batch to those of batch `goal`, or else to their average."""
        pool = np.concatenate(anchors)
        pool = pool[sampled(pool, _POOL_CELLS)]
        partition = Partition.of(pool, min(N_POPULATIONS, len(pool) // CELLS_PER_POPULATION))
        tree = linkage(partition.centres, "average") if len(partition.centres) > 1 else None
        populations = np.zeros(1, int) if tree is None else fcluster(tree, _MOST_POPULATIONS, "maxclust") - 1
        offsets = (pool - partition.low) / partition.span - partition.centres[partition.assign(pool)]

        found, floored = [], []
        for cells in anchors:
            ranked = SortedCells(cells)
            found.append(ranked.quantiles(populations[partition.assign(cells)], populations.max() + 1))
            floored.append(~np.isnan(floors(ranked)))
        wanted = _average(found) if goal is None else found[goal]
        moves = np.stack([_moves(own, wanted, partition.knots) for own in found])
        moves[..., 0] *= ~np.array(floored)[:, None]
        return cls(partition, populations, max(float(np.mean(offsets**2)), 1e-6), moves)

    def apply(self, cells: Floats, batch: int) -> None:
        """Move a batch's float32 cells in place."""
        low, span = self.partition.low, self.partition.span
        moves = np.ascontiguousarray(self.moves[batch])

        def move(start: int) -> None:
            chunk = cells[start : start + _CHUNK]
            closeness = self.partition.closeness(chunk) / np.float32(self.variance)
            _blend(chunk, closeness, self.populations, low, (N_KNOTS - 1) / span, moves)

        in_threads(move, range(0, len(cells), _CHUNK))


def _average(found: list[Quantiles]) -> Quantiles:
    counts = np.array([own.counts * (own.counts >= _FEWEST_IN_POPULATION) for own in found])
    shares = (counts > 0) / np.maximum((counts > 0).sum(axis=0), 1)
    values = np.einsum("bp,bmpq->mpq", shares, np.array([own.values for own in found]))
    return Quantiles(values, counts.sum(axis=0))


def _moves(own: Quantiles, wanted: Quantiles, knots: Floats) -> Floats:
    gaps = wanted.values - own.values
    evidence = (gaps**2).sum(axis=2) / np.maximum(own.sampling_variance(wanted).sum(axis=2), 1e-30)
    enough = np.minimum(own.counts, wanted.counts) >= _FEWEST_IN_POPULATION
    gaps *= (garrote(evidence, _CHANCE) * enough)[..., None]
    moves = np.empty((len(own.counts), *knots.shape), np.float32)
    for population, marker in np.ndindex(moves.shape[:2]):
        moves[population, marker] = np.interp(
            knots[marker], own.values[marker, population], gaps[marker, population]
        )
    return moves


@kernel
def _blend(
    cells: Floats, closeness: Floats, populations: Ints, low: Floats, per_unit: Floats, moves: Floats
) -> None:
    n_populations, n_markers, n_knots = moves.shape
    weights, places = np.empty(n_populations, np.float32), np.empty(n_markers, np.float32)
    for row in range(len(cells)):
        nearest = closeness[row].max()
        weights[:] = 0
        for centre, population in enumerate(populations):
            if closeness[row, centre] - nearest > np.log(_FAINT):
                weights[population] += np.exp(closeness[row, centre] - nearest) - _FAINT
        weights /= weights.sum()
        for j in range(n_markers):
            places[j] = min(max((cells[row, j] - low[j]) * per_unit[j], 0), n_knots - 1)
        for population in range(n_populations):
            if weights[population] > 0:
                for j in range(n_markers):
                    knot = min(int(places[j]), n_knots - 2)
                    below, above = moves[population, j, knot], moves[population, j, knot + 1]
                    cells[row, j] += weights[population] * (below + (places[j] - knot) * (above - below))
