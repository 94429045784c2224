"""What the user knows of the lineages: how it is read and stored, and how it renews the times."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.data.doubts import Doubt
from timeflow.data.records import Record, Result, Slots, find_record, merged, ordering_column
from timeflow.graph.graph import Graph
from timeflow.graph.neighbors import bridge
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.rows import fingerprint
from timeflow.ordering.milestones import Guidance, Lines, Route, contradictions, without_outliers
from timeflow.ordering.paths.refinement import from_zero, unit_scale
from timeflow.ordering.tree.forest import Guide
from timeflow.selection.cells import Cells, by_names, select_subset

Milestones: TypeAlias = Mapping[str, Sequence[Cells]] | Sequence[Cells]

MAX_MILESTONES = 100
GUIDE_DOUBTS = ("contradicted milestone", "direction of the loop", "no loop")
_NO_CELLS = np.zeros(0, np.intp)


@dataclass(frozen=True)
class KnownLineage:
    """The cells of the `stages` that a lineage passes in order, and those to `avoid`."""

    name: str  # blank if it is to be named by its markers
    stages: list[Ints]
    avoid: Ints = field(default_factory=_NO_CELLS.copy)

    @property
    def guide(self) -> Guide:
        """What the forest is told."""
        return Guide(
            self.stages[-1], np.concatenate([_NO_CELLS, *self.stages[:-1]]), self.avoid, self.stages[:-1]
        )

    def trimmed(self, points: Floats) -> Self:
        """Leave out the cells that were named by mistake."""
        return replace(self, stages=[without_outliers(cells, points) for cells in self.stages])


class Guided(NamedTuple):
    """The `slots` of an ordering that its guides change, their `doubts`, and the `lines` through them."""

    slots: Slots
    doubts: list[Doubt]
    lines: Lines | None


def read_milestones(adata: AnnData, milestones: Milestones | None, symbols: str | None) -> list[KnownLineage]:
    """Find the cells of each lineage's milestones. A signature names all that match it, and not one."""
    if milestones is None:
        return []
    lineages = dict(milestones) if isinstance(milestones, Mapping) else {"": milestones}
    if not lineages or not all(isinstance(own, list | tuple) and len(own) for own in lineages.values()):
        raise ValueError(
            "milestones= takes a list of stages from early to late, or such a list for each lineage, as in "
            '{"B": ["CD10 high", "CD20 high"]}. Put a single stage in a list too.'
        )
    if sum(map(len, lineages.values())) > MAX_MILESTONES:
        raise ValueError(
            f"There are over {MAX_MILESTONES} milestones. The outer list is the sequence of stages: put the "
            "cells of one stage in a list of their own."
        )

    def select(name: str, number: int, cells: Cells) -> Ints:
        cells = by_names(adata, cells, symbols) if isinstance(cells, Mapping) else cells
        return np.flatnonzero(select_subset(adata, cells, _called(name, number))[0])

    return [
        KnownLineage(str(name), [select(str(name), i, cells) for i, cells in enumerate(own, 1)])
        for name, own in lineages.items()
    ]


def with_terminals(
    milestones: Sequence[KnownLineage], names: Sequence[str] | None, guides: Sequence[Guide], time: Floats
) -> list[KnownLineage]:
    """Add the lineages of ``terminals=``. One that is named as in `milestones` also passes those."""
    known = list(milestones)
    for name, guide in zip(names or [""] * len(guides), guides, strict=True):
        place = next((i for i, own in enumerate(milestones) if name and own.name == name), len(known))
        passed = [*(known[place].stages if place < len(known) else []), guide.via]
        stages = [cells for cells in passed if len(cells) and not np.array_equal(cells, guide.end)]
        stages.sort(key=lambda cells: np.median(time[cells]))
        known[place : place + 1] = [KnownLineage(name, [*stages, guide.end], guide.avoid)]
    return known


def stored_slots(adata: AnnData, ordering: Record, without: str = "") -> dict[str, dict[str, Any]]:
    """Give the slots of a stored ordering, with the times that it had before any guides."""
    slots = keys.Keys(ordering.name)
    kept: dict[str, dict[str, Any]] = defaultdict(dict)
    left_out = (slots.unguided, keys.checksums(ordering.name), without)
    for place in sorted({place for place, _ in ordering.outputs} - {"uns"}):
        for key, values in getattr(adata, place).items():  # In their order, which a saved table shows.
            if (place, key) in ordering.outputs and key not in left_out:
                kept[place][key] = values
    kept["obs"] |= {key: own.to_numpy() for key, own in unguided_times(adata.obs, adata.obsm, slots).items()}
    return kept


def renewed_ordering(adata: AnnData, ordering: Record, guided: Guided, by_terminals: bool) -> Result:
    """Give the stored ordering again, with other times."""
    earlier = [doubt for doubt in ordering.doubts if doubt.kind not in GUIDE_DOUBTS]
    content = {name: value for name, value in ordering.entry.items() if name != "doubts"}
    content["renewed"], doubts = by_terminals, earlier + guided.doubts
    slots = merged(stored_slots(adata, ordering), guided.slots)
    return Result(ordering.tool, ordering.name, ordering.inputs, slots, content, ordering.params, doubts)


def guide_slots(known: Sequence[KnownLineage], cells: pd.Index, key: str) -> tuple[Slots, dict[str, Any]]:
    """Give a column of flags for each stage, which follows its cells, and a table that describes those."""
    rows = [
        (index, lineage.name, step, members)
        for index, lineage in enumerate(known)
        for step, members in enumerate([lineage.avoid, *lineage.stages])
        if len(members)
    ]
    if not rows:
        return {}, {}
    flags = {str(i): np.isin(np.arange(len(cells)), row[-1]) for i, row in enumerate(rows)}
    table = pd.DataFrame([row[:-1] for row in rows], list(flags), ["number", "lineage", "step"])
    return {"obsm": {key: pd.DataFrame(flags, cells)}}, {"guides": table}


def stored_guides(adata: AnnData, record: Record | None, key: str) -> list[KnownLineage]:
    """Read what :func:`guide_slots` laid out."""
    if record is None or "guides" not in record.entry:
        return []
    known = []
    for _, own in record["guides"].groupby("number"):
        cells = {step: np.flatnonzero(adata.obsm[key][column]) for column, step in own["step"].items()}
        avoid = cells.pop(0, _NO_CELLS)
        known.append(KnownLineage(str(own["lineage"].iloc[0]), list(cells.values()), avoid))
    return known


def pooled_guides(parts: Sequence[AnnData], name: str, key: str) -> list[KnownLineage]:
    """Join the guides in ``uns[name]`` of samples that are to be concatenated, by lineage and stage."""
    pooled: dict[str | int, KnownLineage] = {}
    for part, first in zip(parts, np.cumsum([0, *(part.n_obs for part in parts)]), strict=False):
        for number, own in enumerate(stored_guides(part, find_record(part, name), key)):
            known = pooled.get(own.name or number, KnownLineage(own.name, [_NO_CELLS] * len(own.stages)))
            if len(known.stages) != len(own.stages):
                raise ValueError(
                    f"The samples were given different stages for {own.name!r}. Order them in one AnnData."
                )
            stages = [np.r_[old, new + first] for old, new in zip(known.stages, own.stages, strict=True)]
            pooled[own.name or number] = KnownLineage(own.name, stages, np.r_[known.avoid, own.avoid + first])
    return list(pooled.values())


def unguided_times(obs: Mapping[str, Any], obsm: Mapping[str, Any], slots: keys.Keys) -> pd.DataFrame:
    """Give the time, its standard deviation and the path length, as they are without any guides."""
    columns = [slots.pseudotime, slots.pseudotime_sd, slots.path_length]
    stored = (
        obsm[slots.unguided] if slots.unguided in obsm else np.column_stack([obs[key] for key in columns])
    )
    return pd.DataFrame(stored, columns=columns)


def on_side_arms(obsm: Mapping[str, Any], slots: keys.Keys, n_cells: int) -> Mask:
    """Flag the cells that converge on the trajectory from other roots than its farthest."""
    return obsm[slots.states][:, 1] > 0 if slots.states in obsm else np.zeros(n_cells, bool)


def guided_times(
    unguided: pd.DataFrame,
    links: sparse.csr_matrix,
    points: Floats,
    aside: Mask,
    known: Sequence[KnownLineage],
    loop: Ints | None,
    slots: keys.Keys,
) -> Guided:
    """Give the slots that change if the times follow the `known` lineages, or go once round a cycle.

    For a cycle, `loop` holds all the cells of the root.
    """
    time, sd, length = unguided.to_numpy().T
    roots = np.flatnonzero(time == 0)
    stage = without_outliers(roots[~aside[roots]], points)
    doubts: list[Doubt] = []
    obsm, lines = {}, None
    if known or loop is not None:
        graph = Graph(links.indptr, links.indices)
        guidance = Guidance(bridge(graph, points, stage[:1])[0], points, aside)
        routes = [Route([_start(graph, stage, own.stages[0]), *own.stages], own.avoid) for own in known]
        if loop is not None:
            routes, doubts = _round_loop(guidance, stage, length, known[0].stages if known else [])
        guided, lines = guidance.follow(length, routes)
        if loop is not None and len(roots) < len(loop):
            # A large root lies on both sides of where the paths start, and all of it comes first.
            guided[loop] -= np.ptp(guided) * (guided[loop] > (guided.min() + guided.max()) / 2)
            roots = np.array([guided.argmin()])
        length, time, sd = from_zero(guided, sd * unit_scale(length)[1], roots)
        obsm = {slots.unguided: unguided.to_numpy()}
        doubts += _contradicted(known, routes, unguided[slots.pseudotime], time) if loop is None else []
    obs: dict[str, Any] = dict(zip(unguided, (time, sd, length), strict=True))
    obs[slots.ordering] = ordering_column(fingerprint(time[:, None]), len(time))
    return Guided({"obs": obs, "obsm": obsm}, doubts, lines)


def _start(graph: Graph, roots: Ints, stage: Ints) -> Ints:
    """Of separate trajectories, take the roots of the one that holds a stage, unless those are strays."""
    parts = graph.components[roots]
    own = roots[parts == np.bincount(graph.components[stage]).argmax()]
    return own if 2 * len(own) * len(np.unique(parts)) >= len(roots) else roots


def _round_loop(
    guidance: Guidance, roots: Ints, length: Floats, stages: list[Ints]
) -> tuple[list[Route], list[Doubt]]:
    """Go round in the direction in which the milestones come in order, and the first one early."""
    waypoints, is_closed = guidance.round_loop(roots)
    route = Route([roots, *waypoints, roots], _NO_CELLS)
    if stages:
        time = guidance.follow(length, [route])[0]
        places = [np.median(time[cells]) for cells in stages]
        if places[0] > (places[-1] if len(stages) > 1 else (time.min() + time.max()) / 2):
            route.milestones.reverse()
    if not is_closed:
        message = (
            "These cells form no clear loop through the root, so the times may jump. Leave out loop=, or "
            "choose the markers of the cycle with markers=."
        )
        return [route], [Doubt(GUIDE_DOUBTS[2], message)]
    message = (
        "Nothing tells which way the cells go round the loop, so the times may run backwards. Name a stage "
        "that comes soon after the root with milestones=."
    )
    return [route], [] if stages else [Doubt(GUIDE_DOUBTS[1], message)]


def _contradicted(
    known: Sequence[KnownLineage], routes: Sequence[Route], unguided: pd.Series, time: Floats
) -> Iterator[Doubt]:
    for lineage, route in zip(known, routes, strict=True):
        for step in sorted({*contradictions(route, unguided.to_numpy()), *contradictions(route, time)}):
            start, end = sorted(
                float(np.median(time[cells])) for cells in route.milestones[step - 1 : step + 1]
            )
            outcome = "could not be made to" if step in contradictions(route, time) else "now"
            message = (
                f"By their values alone, the cells of {_called(lineage.name, step)} come before those of "
                f"{f'milestone {step - 1}' if step > 1 else 'the root'}. The times {outcome} follow your "
                "order. Check it, and which cells each milestone names. A list of cells is one milestone "
                "only inside the outer list, and via= and terminals= count as milestones."
            )
            yield Doubt(GUIDE_DOUBTS[0], message, keys.storable(lineage.name), start, end)


def _called(name: str, number: int) -> str:
    return f"milestone {number} of {name!r}" if name else f"milestone {number}"
