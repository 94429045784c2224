"""Read the user's guides for a tree, and lay its lineages out in the slots of an AnnData."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import entr, pdtr

from timeflow import keys
from timeflow.data.captures import stated_captures
from timeflow.data.checksums import Inputs
from timeflow.data.design import read_labels
from timeflow.data.doubts import Doubt
from timeflow.data.records import Result, Slots
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.ordering.tree.fates import Fates
from timeflow.ordering.tree.forest import Guide
from timeflow.ordering.tree.links import Evidence
from timeflow.panel.matching import suggest
from timeflow.progress import logger
from timeflow.selection.cells import Cells, by_names, select_cells, select_terminals
from timeflow.trajectory.topology import SUPPORTED

MAX_LINEAGES = 50
_ONE_SOURCE, _MOST_OF_A_SOURCE = 0.9, 2 / 3  # Of a lineage's cells, and of all cells.
_UNLIKELY = 0.05


def check_count(n_lineages: int | None, terminals: object) -> None:
    """Refuse a number of lineages that cannot be meant."""
    if n_lineages is not None and terminals is not None:
        raise ValueError("Each terminal state gets one lineage. Give terminals= or n_lineages=, not both.")
    if n_lineages is not None and n_lineages not in range(1, MAX_LINEAGES + 1):
        raise ValueError(f"n_lineages must be a whole number from 1 to {MAX_LINEAGES}, not {n_lineages!r}.")


def require_count(n_lineages: int | None, n_found: int) -> None:
    """Refuse to go on with fewer lineages than the user asked for."""
    if n_lineages and n_found < n_lineages:
        raise ValueError(
            f"These cells have only {n_found} distinct ends, not n_lineages={n_lineages}. "
            "Ask for fewer, or name the terminal states."
        )


def read_guides(
    adata: AnnData,
    terminals: Any,
    via: Mapping[str, Cells] | None,
    avoid: Mapping[str, Cells] | None,
    points: Floats,
    layer: str | None,
    gene_symbols: str | None,
) -> tuple[list[str] | None, list[Guide]]:
    """Give the lineages' names, if they have any, and a guide for each terminal state."""

    def by_name(cells: Any) -> Any:
        return by_names(adata, cells, gene_symbols) if isinstance(cells, Mapping) else cells

    terminals = list(map(by_name, terminals)) if isinstance(terminals, list) else by_name(terminals)
    names, ends = select_terminals(adata, terminals, points, layer)

    def by_lineage(option: str, cells: Mapping[str, Cells] | None) -> list[Ints]:
        chosen: list[Ints] = [np.zeros(0, np.intp)] * len(ends or ())
        if cells is None:
            return chosen
        if not names or not isinstance(cells, Mapping):
            raise ValueError(
                f"{option}= goes by the lineages' names, so give both as mappings: "
                f'terminals={{"B": ...}}, {option}={{"B": ...}}.'
            )
        for name, these in by_name(cells).items():
            if name not in names:
                raise KeyError(
                    f"{option}= names {name!r}, which terminals= does not, and nor do the milestones. "
                    + suggest(name, names)
                )
            chosen[names.index(name)] = select_cells(adata, these, points, layer, f"{option}= of {name!r}")
        return chosen

    guides = list(map(Guide, ends or (), by_lineage("via", via), by_lineage("avoid", avoid)))
    for name, guide in zip(names or (), guides, strict=False):
        if np.isin(guide.avoid, np.r_[guide.end, guide.via]).any():
            raise ValueError(f"Lineage {name!r} must both reach and avoid the same cells. Narrow avoid=.")
    return names, guides


def checked_names(names: Sequence[str]) -> list[str]:
    """Make the lineages' names fit to be stored."""
    stored = [keys.storable(name) for name in names]
    if len({*stored, keys.SHARED, ""}) != len(stored) + 2:
        raise ValueError(
            f"Lineages need different names, other than {keys.SHARED!r} and '', but they are {stored}."
        )
    return stored


def lineage_result(
    adata: AnnData,
    time: Floats,
    slots: keys.Keys,
    fates: Fates,
    tips: Sequence[Ints],
    names: Sequence[str],
    params: Mapping[str, Any],
) -> Result:
    """`tips` are the cells in which each lineage ends."""
    cells, names = adata.obs_names, checked_names(names)
    by_cell = lineage_slots(cells, slots, fates.probabilities, fates.masks, fates.weak, names)
    last = [own[np.argsort(time[own])[len(own) // 2]] for own in tips]
    terminals = pd.DataFrame(
        {
            "cell": cells[last].to_numpy(dtype=object),
            "pseudotime": time[last],
            "n_cells": by_cell["obs"][slots.lineage].value_counts()[names].to_numpy(),
            "weakly_attached": [fates.weak[own].mean() > 0.5 for own in tips],
            "support": fates.topology.support,
        },
        index=names,
    )
    content = {"terminals": terminals, **fates.topology.record()}
    given = {name: value for name, value in params.items() if value}
    doubts = [
        *_tree_doubts(fates, terminals),
        *_sample_doubts(adata, by_cell["obs"][slots.lineage]),
        *_transient_doubts(adata, by_cell["obs"][slots.lineage], time),
    ]
    return Result("lineages", slots.lineages, Inputs(obs=[slots.pseudotime]), by_cell, content, given, doubts)


def with_evidence(result: Result, slots: keys.Keys, fates: Fates, time: Floats, evidence: Evidence) -> Result:
    """Add the evidence for the links, and flag the cells of each doubted stretch."""
    doubts = [*result.doubts, *(Doubt(*fields) for fields in evidence.doubts)]
    masks, doubted = result.slots["obsm"][slots.branch_masks], fates.weak | bool(fates.doubt)
    for doubt in doubts:
        if doubt.lineage:
            doubted |= masks[doubt.lineage].to_numpy() & (time >= doubt.start) & (time <= doubt.end)
    by_cell = {**result.slots, "obs": {**result.slots["obs"], slots.doubted: doubted}}
    return replace(result, slots=by_cell, content={**result.content, **evidence.tables}, doubts=doubts)


def _tree_doubts(fates: Fates, terminals: pd.DataFrame) -> Iterator[Doubt]:
    if fates.doubt:
        yield Doubt("no trajectory", f"These cells {fates.doubt}, so no lineage has any support.")
        return
    for segment, is_resolved in zip(fates.topology, fates.topology.resolved, strict=True):
        names, stretch = [terminals.index[i] for i in segment.lineages], (segment.start, segment.end)
        if not is_resolved:
            logger.info("The data do not settle in which order these lineages part: %s.", ", ".join(names))
        if len(names) > 1:
            continue
        lineage = terminals.loc[name := names[0]]
        if lineage["support"] < SUPPORTED:
            message = (
                f"The lineage {name!r} has a support of only {lineage['support']:.2f}, so another sample may "
                "not show it. Naming it keeps it, but adds no support. If you named it, check its guides."
            )
            yield Doubt("low support", message, name, *stretch)
        if lineage["weakly_attached"]:
            message = (
                f"Hardly any cells lie between the root and {name!r}. Its precursors were not sampled, so "
                "its pseudotime is no sign of maturity."
            )
            yield Doubt("weakly attached", message, name, *stretch)


def _sample_doubts(adata: AnnData, lineages: pd.Categorical) -> Iterator[Doubt]:
    """Find lineages that lie in one sample of several, which together hold far more cells."""
    if keys.SAMPLE not in adata.obs:
        return
    cells = pd.DataFrame({"lineage": lineages, "sample": read_labels(adata, keys.SAMPLE)})
    counts = cells.groupby(["lineage", "sample"], observed=True).size().unstack(fill_value=0)
    shares = counts.sum() / counts.sum().sum()
    for name, own in counts.drop(index=keys.SHARED, errors="ignore").iterrows():
        if own.max() >= _ONE_SOURCE * own.sum() and shares[sample := own.idxmax()] <= _MOST_OF_A_SOURCE:
            message = (
                f"The lineage {name!r} comes almost wholly from one sample, {sample}. Unless that was sorted "
                "or treated to hold it, check its staining."
            )
            yield Doubt("one sample", message, str(name))


def _transient_doubts(adata: AnnData, lineages: pd.Categorical, time: Floats) -> Iterator[Doubt]:
    """Find branches that the cells of a time course have left again by its last capture."""
    for key, captures in islice(stated_captures(adata), 1):
        sizes = np.bincount(captures)
        for name in lineages.categories.drop(keys.SHARED, errors="ignore"):
            counts = np.bincount(captures, own := lineages == name)
            peak = (counts / sizes).argmax()
            # Had it kept half of its greatest share, so few cells would be unlikely.
            if pdtr(counts[-1], counts[peak] / sizes[peak] * sizes[-1] / 2) < _UNLIKELY:
                message = (
                    f"The branch {name!r} holds {counts[peak] / sizes[peak]:.0%} of the cells at one time in "
                    f"obs[{key!r}], and {counts[-1] / sizes[-1]:.0%} at the last. It may be a transient "
                    "state, and no fate. If cells pass through it, name it in tf.tl.pseudotime(milestones=)."
                )
                yield Doubt("transient state", message, str(name), time[own].min(), time[own].max())


def lineage_slots(
    cells: pd.Index, slots: keys.Keys, probabilities: Floats, masks: Mask, weak: Mask, names: list[str]
) -> Slots:
    """Label each cell with its one lineage, as shared, or not at all."""
    n_lineages = masks.sum(axis=1)
    codes = np.select([n_lineages == 1, n_lineages > 1], [masks.argmax(axis=1), len(names)], default=-1)
    labels = pd.Categorical.from_codes(codes, [*names, keys.SHARED] if (n_lineages > 1).any() else names)
    tables = {slots.fate_probabilities: probabilities, slots.branch_masks: masks}
    return {
        "obs": {
            slots.lineage: labels,
            slots.weakly_attached: weak,
            slots.fate_entropy: entr(probabilities).sum(axis=1),
        },
        "obsm": {key: pd.DataFrame(table, cells, names) for key, table in tables.items()},
    }
