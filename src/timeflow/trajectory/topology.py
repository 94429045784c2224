"""The tree of the lineages, in the one form that every tool reads and writes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import Floats, Mask

SUPPORTED = 0.8
Clade = tuple[int, ...]


class Segment(NamedTuple):
    """A stretch from `start` to `end`, on the way to `lineages`. Its `parent` is −1 at a root."""

    lineages: Clade
    start: float
    end: float
    support: float = 1.0
    parent: int = -1


@dataclass(frozen=True)
class Topology:
    """The `segments` of a tree, parents first. By default it is one lineage."""

    segments: tuple[Segment, ...] = (Segment((0,), 0.0, 1.0),)

    @classmethod
    def of_record(cls, entry: Mapping[str, Any]) -> Self:
        """Read what :meth:`record` gave."""
        table = pd.DataFrame(entry["segments"]).reindex(columns=Segment._fields[1:], fill_value=1.0)
        clades = [tuple(np.flatnonzero(row).tolist()) for row in entry["leads_to"]]
        rows = zip(clades, table.itertuples(index=False), strict=True)
        return cls(tuple(Segment(clade, *row) for clade, row in rows))

    def record(self) -> dict[str, Any]:
        """Lay the tree out for ``uns``."""
        table = pd.DataFrame(list(self), columns=Segment._fields)[["parent", "start", "end", "support"]]
        return {"segments": table.assign(resolved=self.resolved), "leads_to": self.leads_to}

    def __iter__(self) -> Iterator[Segment]:
        return iter(self.segments)

    @property
    def n_lineages(self) -> int:
        """Count the lineages."""
        return 1 + max(max(segment.lineages) for segment in self)

    @cached_property
    def leads_to(self) -> Mask:
        """Flag the lineages of each segment."""
        return np.array([np.isin(np.arange(self.n_lineages), segment.lineages) for segment in self])

    @property
    def support(self) -> Floats:
        """Give each lineage's support, which is that of its last segment."""
        tips = {segment.lineages[0]: segment.support for segment in self if len(segment.lineages) == 1}
        return np.array([tips[lineage] for lineage in range(self.n_lineages)], float)

    @property
    def resolved(self) -> list[bool]:
        """Tell for each segment whether it ends in a tip, or in a supported fork of two branches."""
        children = [[child for child in self if child.parent == index] for index in range(len(self.segments))]
        return [
            len(branches) <= 2 and all(len(b.lineages) == 1 or b.support >= SUPPORTED for b in branches)
            for branches in children
        ]
