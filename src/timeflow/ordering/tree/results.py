"""Read the user's guides for a tree, and lay its lineages out in the slots of an AnnData."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import entr

from timeflow import keys
from timeflow.data.checksums import Inputs
from timeflow.data.records import Result, Slots
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.ordering.tree.consensus import resolved
from timeflow.ordering.tree.fates import Fates, Guide
from timeflow.panel.matching import suggest
from timeflow.selection.cells import Cells, by_names, select_cells, select_terminals

MAX_LINEAGES = 50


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
                raise KeyError(f"{option}= names {name!r}, which terminals= does not. {suggest(name, names)}")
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
    cells: pd.Index,
    time: Floats,
    slots: keys.Keys,
    fates: Fates,
    tips: Sequence[Ints],
    names: Sequence[str],
    params: Mapping[str, Any],
) -> Result:
    """`tips` are the cells in which each lineage ends."""
    names = checked_names(names)
    by_cell = lineage_slots(cells, slots, fates.probabilities, fates.masks, fates.weak, names)
    last = [own[np.argsort(time[own])[len(own) // 2]] for own in tips]
    terminals = pd.DataFrame(
        {
            "cell": cells[last].to_numpy(dtype=object),
            "pseudotime": time[last],
            "n_cells": by_cell["obs"][slots.lineage].value_counts()[names].to_numpy(),
            "weakly_attached": [fates.weak[own].mean() > 0.5 for own in tips],
            "support": fates.support,
        },
        index=names,
    )
    segments = pd.DataFrame(
        [(-1 if s.parent is None else s.parent, s.start, s.end, s.support) for s in fates.segments],
        columns=["parent", "start", "end", "support"],
    ).assign(resolved=resolved(fates.segments))
    leads_to = np.array([np.isin(np.arange(len(names)), s.lineages) for s in fates.segments])
    content = {"terminals": terminals, "segments": segments, "leads_to": leads_to}
    given = {name: value for name, value in params.items() if value}
    return Result("lineages", slots.lineages, Inputs(obs=[slots.pseudotime]), by_cell, content, given)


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
