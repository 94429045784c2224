"""The corrections of all batches, as one value that can be fitted, applied and stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from timeflow.core.arrays import Floats, Ints
from timeflow.core.batches.anchors import PopulationMoves
from timeflow.core.batches.matching import Batch, match_batches
from timeflow.core.partition import Partition
from timeflow.core.quantile_maps import Curves

PER_MARKER = ("source", "target", "low", "span", "centres", "moves")


@dataclass(frozen=True)
class Alignment:
    """Each batch's curves, as knots in batches × markers × knots, and then the moves of its populations."""

    source: Floats
    target: Floats
    by_population: PopulationMoves | None = None

    @classmethod
    def by_like_cells(
        cls, batches: list[Batch], groups: list[list[int]], goal: int | None
    ) -> tuple[Self, Floats]:
        """Align the batches within each of the linked `groups`. Also give each one's support."""
        curves: dict[int, Curves] = {}
        support = np.full(len(batches), np.inf)
        for group in groups:
            own_goal = group.index(goal) if goal in group else None
            found, support[group] = match_batches([batches[b] for b in group], goal=own_goal)
            curves |= dict(zip(group, found, strict=True))
        return cls._of([curves[b] for b in range(len(batches))]), support

    @classmethod
    def by_anchors(cls, anchors: list[Batch], goal: int | None) -> Self:
        """Align batches whose `anchors` are the same material."""
        curves, _ = match_batches(anchors, goal=goal, same_mix=True)
        moved = [own.apply(batch.cells) for own, batch in zip(curves, anchors, strict=True)]
        return replace(cls._of(curves), by_population=PopulationMoves.of(moved, goal))

    @classmethod
    def _of(cls, curves: list[Curves]) -> Self:
        return cls(np.array([own.source for own in curves]), np.array([own.target for own in curves]))

    def apply(self, cells: Floats, batch: int) -> Floats:
        """Give an aligned copy of some cells of one batch."""
        moved = Curves(self.source[batch], self.target[batch]).apply(cells)
        if self.by_population is not None:
            self.by_population.apply(moved, batch)
        return moved

    def to_arrays(self) -> dict[str, Any]:
        """Name the arrays. Those of :data:`PER_MARKER` have the markers first, so that some can be chosen."""
        arrays = {"source": self.source.swapaxes(0, 1), "target": self.target.swapaxes(0, 1)}
        if (local := self.by_population) is None:
            return arrays
        return arrays | {
            "low": local.partition.low,
            "span": local.partition.span,
            "centres": local.partition.centres.T,
            "moves": local.moves.swapaxes(0, 2),
            "populations": local.populations,
            "variance": local.variance,
        }

    @classmethod
    def from_arrays(cls, stored: Mapping[str, Any], markers: Ints | slice = slice(None)) -> Self:
        """Read what :meth:`to_arrays` gave. With some `markers`, cells find their populations by those."""
        own = {name: np.asarray(stored[name], np.float32)[markers] for name in PER_MARKER if name in stored}
        local = None
        if "moves" in own:
            local = PopulationMoves(
                Partition(own["low"], own["span"], own["centres"].T),
                np.asarray(stored["populations"], np.intp),
                float(stored["variance"]),
                own["moves"].swapaxes(0, 2),
            )
        return cls(own["source"].swapaxes(0, 1), own["target"].swapaxes(0, 1), local)
