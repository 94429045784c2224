"""The tree of the lineages, in the one form that every tool reads and writes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import Floats, Ints, Mask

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
        """Read what :meth:`record` gave. The first release measured no support, which is then NaN."""
        table = pd.DataFrame(entry["segments"]).reindex(columns=Segment._fields[1:])
        clades = [tuple(np.flatnonzero(row).tolist()) for row in entry["leads_to"]]
        rows = zip(clades, table.itertuples(index=False), strict=True)
        return cls(tuple(Segment(clade, *row) for clade, row in rows))

    @classmethod
    def apart(cls, n_lineages: int) -> Self:
        """Give lineages that share nothing."""
        return cls(tuple(Segment((lineage,), 0.0, 1.0) for lineage in range(n_lineages)))

    def record(self) -> dict[str, Any]:
        """Lay the tree out for ``uns``."""
        table = pd.DataFrame(list(self), columns=Segment._fields)[["parent", "start", "end", "support"]]
        table = (
            table.drop(columns="support")
            if table["support"].isna().all()
            else table.assign(resolved=self.resolved)
        )
        return {"segments": table, "leads_to": self.leads_to.copy()}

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

    @property
    def lineages(self) -> list[int]:
        """List the lineages that have segments, which after :meth:`spanning` need not be all."""
        return sorted({lineage for segment in self for lineage in segment.lineages})

    def span(self, lineage: int | None = None) -> tuple[float, float]:
        """Give the first and the last time of a lineage, or of all."""
        own = [segment for segment in self if lineage is None or lineage in segment.lineages]
        return min(segment.start for segment in own), max(segment.end for segment in own)

    def segments_at(self, lineage: int, time: Floats) -> Ints:
        """Find the segment that a lineage is on at each time. Its first and last go on for ever."""
        route = np.flatnonzero(self.leads_to[:, lineage])
        return route[np.searchsorted([self.segments[index].end for index in route[:-1]], time)]

    def retimed(self, clock: Callable[[Floats], Floats]) -> Self:
        """Bring the times onto another scale, by a rising function."""
        ends = clock(np.array([(segment.start, segment.end) for segment in self])).tolist()
        return type(self)(tuple(own._replace(start=a, end=b) for own, (a, b) in zip(self, ends, strict=True)))

    def spanning(self, time: Floats, weights: Floats) -> Self:
        """Cut or stretch the tree to the cells that have `weights`, cells × lineages.

        Lineages without cells go, with the forks that they made. So does a shared stretch of no length.
        """
        times = {lineage: time[own > 0] for lineage, own in enumerate(weights.T) if own.any()}
        spans = {lineage: (float(own.min()), float(own.max())) for lineage, own in times.items()}
        clades = [tuple(lineage for lineage in segment.lineages if lineage in spans) for segment in self]
        kept: list[Segment] = []
        last_kept = {-1: -1}
        for index, (segment, clade) in enumerate(zip(self, clades, strict=True)):
            parent = last_kept[index] = last_kept[segment.parent]
            if not clade or clade in clades[index + 1 :]:
                continue
            start = min(spans[lineage][0] for lineage in clade) if parent < 0 else kept[parent].end
            last = max(spans[lineage][1] for lineage in clade)
            end = min(segment.end, last) if len(clade) > 1 else max(start, last)
            if end > start or len(clade) == 1:
                last_kept[index] = len(kept)
                kept.append(Segment(clade, start, end, segment.support, parent))
        return type(self)(tuple(kept))

    def share_out(self, time: Floats, weights: Floats) -> tuple[Ints, Ints, Floats]:
        """List each cell once for each segment that it is on: its row, the segment, and its weight there."""
        parts = []
        for index, segment in enumerate(self):
            weight = weights @ np.isin(np.arange(weights.shape[1]), segment.lineages).astype(weights.dtype)
            inside = (time > segment.start) | (segment.parent < 0)
            inside &= (time <= segment.end) | (len(segment.lineages) == 1)
            rows = np.flatnonzero(inside & (weight > 0))
            parts.append((rows, np.full(len(rows), index), weight[rows]))
        rows, segments, shares = map(np.concatenate, zip(*parts, strict=True))
        return rows, segments, shares
