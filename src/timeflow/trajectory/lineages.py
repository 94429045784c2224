"""Read lineages from ``obsm``, be they TimeFlow's, Palantir's or CellRank's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.records import find_record, require_fresh
from timeflow.data.slots import entry
from timeflow.numerics.arrays import Floats, Mask
from timeflow.panel.matching import suggest
from timeflow.trajectory.topology import Topology

_MAX_STEPS, _CELLS_PER_STEP = 50, 20
_FEWEST_CELLS = 5
_SHARE_OF_USUAL = 0.8
_TREE = {"terminals", "segments", "leads_to"}
LineageChoice: TypeAlias = str | Sequence[str] | Literal[False] | None


def branch_cells(time: Floats, probability: Floats) -> Mask:
    """Keep cells whose `probability` of the fate is at least 80% of what is usual by their `time`.

    What is usual is the mean probability among cells that have this fate, Σp² / Σp, and it never
    falls. So early, undecided cells are on every branch, and a large lineage with a trace of
    probability for a small one is not on the small one's. Cells without a finite time are left out.
    """
    timed = np.isfinite(time)
    n_steps = np.clip(timed.sum() // _CELLS_PER_STEP, 1, _MAX_STEPS)
    edges = np.linspace(time[timed].min(), time[timed].max(), n_steps + 1)
    step = np.searchsorted(edges[1:-1], time)
    probability = probability * timed
    usual = np.bincount(step, probability**2) / np.maximum(np.bincount(step, probability), 1e-300)
    # A stray cell must not set the bar for all later ones.
    usual[np.bincount(step) < _FEWEST_CELLS] = 0
    return (probability > 0) & (probability >= _SHARE_OF_USUAL * np.maximum.accumulate(usual)[step])


@dataclass(frozen=True)
class Lineage:
    """The cells on the way to a fate, and each cell's probability of it. All cells as one have no name."""

    name: str
    cells: Mask
    probability: Floats
    tree: "Tree | None" = None


@dataclass(frozen=True)
class Tree:
    """All the `lineages` of a `topology`, chosen or not, in its order."""

    topology: Topology
    lineages: list[Lineage]

    @classmethod
    def of(cls, lineages: list[Lineage]) -> "Tree":
        """Give the tree that some lineages are on. Without one, they share nothing."""
        return lineages[0].tree or cls(Topology.apart(len(lineages)), lineages)

    def place_of(self, lineage: Lineage) -> int:
        """Find a lineage's number, however its name was spelled."""
        return next(i for i, own in enumerate(self.lineages) if own.cells is lineage.cells)


def read_lineages(
    adata: AnnData, pseudotime_key: str, chosen: LineageChoice = None, fate_key: str | None = None
) -> list[Lineage]:
    """Read the `chosen` lineages: by default, all that have cells.

    If there are no fates, or `chosen` is False, all cells form one lineage.
    Only cells with a finite pseudotime are on a lineage.
    """
    time = read_pseudotime(adata, pseudotime_key)
    timed = np.isfinite(time)
    if not (tables := lineage_tables(adata, pseudotime_key, chosen, fate_key)):
        if chosen is None or chosen is False:
            return [Lineage("", timed, np.ones(adata.n_obs))]
        raise KeyError("adata has no lineages. Run tf.tl.lineages, or name an obsm entry with fate_key=.")

    fate_key = tables[0]
    require_fresh(adata, ("obsm", fate_key))
    fates, masks, *_ = *(_read_table(adata, key) for key in tables), pd.DataFrame()
    names = fates.columns if chosen is None else np.atleast_1d(np.array(chosen, object))
    if names.ndim > 1 or not all(map(np.isscalar, names)):
        raise ValueError("lineages= takes a flat list of names. Only tf.tl.drivers takes groups of them.")
    topology, columns = read_topology(adata, pseudotime_key, fate_key)

    @cache
    def read(column: str) -> Lineage:
        probability = fates[column].to_numpy(dtype=np.float64, na_value=0)
        if probability.min() < -1e-6 or probability.max() > 1 + 1e-3:
            raise ValueError(
                f"obsm[{fate_key!r}] has values outside [0, 1]. Name fate probabilities or masks."
            )
        on_branch = masks[column].to_numpy(dtype=bool) if column in masks else branch_cells(time, probability)
        return Lineage(column, on_branch & timed & (probability > 0), probability)

    tree = Tree(topology, list(map(read, columns))) if topology and set(columns) == set(fates) else None
    lineages = []
    for name in dict.fromkeys(map(str, names)):
        column = name if name in fates else keys.storable(name)
        if column not in fates:
            raise KeyError(f"obsm[{fate_key!r}] has no lineage {name!r}. {suggest(name, fates.columns)}")
        if read(column).cells.any():
            lineages.append(replace(read(column), name=name, tree=tree))
        elif chosen is not None:
            raise ValueError(f"The lineage {name!r} has no cells. Choose the others with lineages=.")
    if not lineages:
        raise ValueError(
            "There are no lineages with cells to use. Name at least one, or pass lineages=False."
        )
    return lineages


def read_topology(adata: AnnData, pseudotime_key: str, fate_key: str) -> tuple[Topology | None, list[str]]:
    """Read the tree of some fates and its lineages' names, if they have one in this pseudotime."""
    record = find_record(adata, keys.Keys(fate_key.removesuffix("_fate_probabilities")).lineages)
    if not record or not record.entry.keys() >= _TREE:
        return None, []
    if ("obsm", fate_key) not in record.outputs or pseudotime_key not in record.inputs.obs:
        return None, []
    return Topology.of_record(record.entry), list(map(str, record["terminals"].index))


def lineage_tables(
    adata: AnnData, pseudotime_key: str, chosen: LineageChoice, fate_key: str | None
) -> list[str]:
    """Name the ``obsm`` entries with the fates and, if there are any, their masks.

    Without `fate_key`, the fates are those of the tool that wrote the pseudotime, or else TimeFlow's.
    """
    usual = [tool.fate_probabilities for tool in (keys.Keys.of_pseudotime(pseudotime_key), keys.Keys())]
    fate_key = fate_key or next((key for key in usual if key in adata.obsm), None)
    if chosen is False or fate_key is None:
        return []
    masks = keys.Keys(fate_key.removesuffix("_fate_probabilities")).branch_masks
    return [fate_key, masks] if masks in adata.obsm else [fate_key]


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
        states = adata.obs.get(key.replace("lineages_", "term_states_")) if "lineages_" in key else None
        if names is None and states is not None:  # In a file, CellRank's lose them.
            names = states.astype("category").cat.categories
        values = np.asarray(table)
        table = pd.DataFrame(values, columns=names if np.shape(names) == values.shape[1:] else None)
    return table.rename(columns=str)
