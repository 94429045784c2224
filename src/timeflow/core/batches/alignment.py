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

    def of_markers(self, columns: Ints) -> Self:
        """Keep some markers. Cells then find their populations by these alone."""
        local = self.by_population
        if local is not None:
            whole = local.partition
            partition = Partition(whole.low[columns], whole.span[columns], whole.centres[:, columns])
            local = replace(local, partition=partition, moves=local.moves[:, :, columns])
        return type(self)(self.source[:, columns], self.target[:, columns], local)

    def to_arrays(self) -> dict[str, Any]:
        """Name the arrays that :meth:`from_arrays` reads."""
        arrays = {"source": self.source, "target": self.target}
        if (local := self.by_population) is None:
            return arrays
        return arrays | {
            "low": local.partition.low,
            "span": local.partition.span,
            "centres": local.partition.centres,
            "populations": local.populations,
            "variance": local.variance,
            "moves": local.moves,
        }

    @classmethod
    def from_arrays(cls, stored: Mapping[str, Any]) -> Self:
        """Read what :meth:`to_arrays` gave, also after its arrays have become lists."""
        local = None
        if "moves" in stored:
            low, span, centres, moves = (
                np.asarray(stored[name], np.float32) for name in ("low", "span", "centres", "moves")
            )
            populations = np.asarray(stored["populations"], np.intp)
            local = PopulationMoves(
                Partition(low, span, centres), populations, float(stored["variance"]), moves
            )
        return cls(np.asarray(stored["source"], float), np.asarray(stored["target"], float), local)
