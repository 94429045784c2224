"""Read lineages from ``obsm``, be they TimeFlow's, Palantir's or CellRank's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.columns import read_pseudotime
from timeflow.access.inputs import entry
from timeflow.access.markers import suggest
from timeflow.core.arrays import Floats, Mask
from timeflow.core.branch_cells import branch_cells

LineageChoice: TypeAlias = str | Sequence[str] | Literal[False] | None


@dataclass(frozen=True)
class Lineage:
    """The cells on the way to a fate, and each cell's probability of it. All cells as one have no name."""

    name: str
    cells: Mask
    probability: Floats


def read_lineages(
    adata: AnnData, pseudotime_key: str, chosen: LineageChoice = None, fate_key: str | None = None
) -> list[Lineage]:
    """Read the `chosen` lineages: by default, all that have cells.

    If there are no fates, or `chosen` is False, all cells form one lineage.
    Without `fate_key`, the fates are those of the tool that wrote the pseudotime, or else TimeFlow's.
    Only cells with a finite pseudotime are on a lineage.
    """
    time = read_pseudotime(adata, pseudotime_key)
    timed = np.isfinite(time)
    if fate_key is None:
        tools = (keys.Keys.of_pseudotime(pseudotime_key), keys.Keys())
        fate_key = next(
            (tool.fate_probabilities for tool in tools if tool.fate_probabilities in adata.obsm), None
        )
    if chosen is False or (chosen is None and fate_key is None):
        return [Lineage("", timed, np.ones(adata.n_obs))]
    if fate_key is None:
        raise KeyError("adata has no lineages. Run tf.tl.lineages, or name an obsm entry with fate_key=.")

    fates = _read_table(adata, fate_key)
    masks_key = keys.Keys(fate_key.removesuffix("_fate_probabilities")).branch_masks
    masks = _read_table(adata, masks_key) if masks_key in adata.obsm else pd.DataFrame()
    names = fates.columns if chosen is None else [chosen] if isinstance(chosen, str) else chosen
    lineages = []
    for name in dict.fromkeys(map(str, names)):
        column = name if name in fates else keys.storable(name)
        if column not in fates:
            raise KeyError(f"obsm[{fate_key!r}] has no lineage {name!r}. {suggest(name, fates.columns)}")
        probability = fates[column].to_numpy(dtype=np.float64, na_value=0)
        if probability.min() < -1e-6 or probability.max() > 1 + 1e-3:
            raise ValueError(
                f"obsm[{fate_key!r}] has values outside [0, 1]. Name fate probabilities or masks."
            )
        on_branch = masks[column].to_numpy(dtype=bool) if column in masks else branch_cells(time, probability)
        cells = on_branch & timed & (probability > 0)
        if cells.any():
            lineages.append(Lineage(name, cells, probability))
        elif chosen is not None:
            raise ValueError(f"The lineage {name!r} has no cells. Choose the others with lineages=.")
    if not lineages:
        raise ValueError(
            "There are no lineages with cells to use. Name at least one, or pass lineages=False."
        )
    return lineages


def projected_weights(obsm: Mapping[str, Any], slots: keys.Keys) -> dict[str, Floats]:
    """Weigh cells for each of TimeFlow's lineages, be it empty: by their probability, if on its branch."""
    if slots.fate_probabilities not in obsm:
        return {}
    fates, masks = obsm[slots.fate_probabilities], obsm[slots.branch_masks]
    return {str(name): np.where(masks[name], fates[name], 0) for name in fates}


def _read_table(adata: AnnData, key: str) -> pd.DataFrame:
    table = entry(adata.obsm, key, "obsm")
    if not isinstance(table, pd.DataFrame):
        # CellRank's arrays carry their names, and Palantir puts those of its arrays in uns.
        names = getattr(table, "names", adata.uns.get(f"{key}_columns"))
        table = pd.DataFrame(np.asarray(table), columns=names)
    return table.rename(columns=str)
