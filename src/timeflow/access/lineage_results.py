"""Lay lineages out in the slots of an AnnData, be they a snapshot's or a time course's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

from timeflow import keys
from timeflow.access.checksums import Inputs
from timeflow.access.results import Result, Slots
from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.lineages.branching import resolved
from timeflow.core.lineages.fates import Fates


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
