"""What a reference knows about each of its cells, and what new cells inherit from their neighbours."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import entr

from timeflow import keys
from timeflow.access.checksums import Inputs
from timeflow.access.columns import read_numbers, read_stages
from timeflow.access.records import find_record
from timeflow.access.results import Result
from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.cohort.atlas import average

_FLAGS, _LABELS = ("bridged", "weakly_attached"), ("origin", "lineage")
_TREE_TABLES = ("terminals", "segments")


@dataclass(frozen=True)
class Landmarks:
    """The results of the reference's cells. Columns go by the names of their slots, without the prefix."""

    time: Floats
    sd: Floats
    length: Floats
    flags: dict[str, Mask]
    labels: dict[str, dict[str, Any]]  # "names" and "codes"
    lineages: list[str]
    fates: Floats  # cells × lineages
    masks: Mask
    tree: dict[str, Any] | None  # as in the lineages' `uns`, with its tables as columns

    @classmethod
    def of(cls, adata: AnnData, slots: keys.Keys, rows: Ints) -> Self:
        """Read what ``pseudotime`` and, if it ran, ``lineages`` wrote for some cells."""
        present = [name for name in _FLAGS + _LABELS if getattr(slots, name) in adata.obs]
        labels = {name: read_stages(adata, getattr(slots, name)) for name in present if name in _LABELS}
        none = pd.DataFrame(index=adata.obs_names)
        fates = adata.obsm.get(slots.fate_probabilities, none)
        masks = adata.obsm.get(slots.branch_masks, none)
        tree = find_record(adata, slots.lineages)
        return cls(
            time=read_numbers(adata, slots.pseudotime)[rows],
            sd=read_numbers(adata, slots.pseudotime_sd)[rows],
            length=read_numbers(adata, slots.path_length)[rows],
            flags={n: adata.obs[getattr(slots, n)].to_numpy(bool)[rows] for n in present if n in _FLAGS},
            labels={n: {"names": list(c.categories), "codes": c.codes[rows]} for n, c in labels.items()},
            lineages=list(map(str, fates.columns)),
            fates=fates.to_numpy(np.float32)[rows],
            masks=masks[fates.columns].to_numpy(bool)[rows],
            tree={"leads_to": tree["leads_to"]} | {name: tree[name].to_dict("list") for name in _TREE_TABLES}
            if tree
            else None,
        )

    def inherit(
        self, neighbors: Ints, unplaced: Mask, slots: keys.Keys, names: pd.Index
    ) -> tuple[dict[str, Any], list[Result]]:
        """Give the ordering's columns, and any lineages.

        The neighbours' numbers are averaged, and they vote on the rest. `unplaced` cells get nothing.
        """
        # The paper's single tree has no uncertainty of its own.
        square = self.time**2 + np.nan_to_num(self.sd) ** 2
        numbers = average(neighbors, np.column_stack([self.time, square, self.length]))
        numbers[unplaced] = np.nan
        time, square, length = numbers.T
        obs = {
            slots.pseudotime: time.clip(0, 1),
            slots.pseudotime_sd: np.sqrt(np.maximum(square - time**2, 0)),
            slots.path_length: length.copy(),
        }
        for name, flag in self.flags.items():
            obs[getattr(slots, name)] = (average(neighbors, flag.astype(np.float32)) >= 0.5) & ~unplaced
        for name, label in self.labels.items():
            codes = np.where(unplaced, -1, _commonest(label["codes"][neighbors.T]))
            obs[getattr(slots, name)] = pd.Categorical.from_codes(codes, label["names"])
        if not self.lineages:
            return obs, []
        fates, masks = np.hsplit(average(neighbors, np.hstack([self.fates, self.masks])), 2)
        fates[unplaced], masks[unplaced] = np.nan, 0
        tables = {slots.fate_probabilities: fates, slots.branch_masks: masks >= 0.5}
        obsm = {key: pd.DataFrame(table, names, self.lineages) for key, table in tables.items()}
        own = {key: obs.pop(key) for key in (slots.lineage, slots.weakly_attached) if key in obs}
        own[slots.fate_entropy] = entr(fates).sum(axis=1)
        tree = self._tree_record(own[slots.lineage]) if self.tree else {}
        inputs = Inputs(obs=[slots.pseudotime])
        return obs, [Result("lineages", slots.lineages, inputs, {"obs": own, "obsm": obsm}, tree)]

    def _tree_record(self, lineage: pd.Categorical) -> dict[str, Any]:
        """Give the reference's tree, with the new cells' numbers."""
        assert self.tree is not None
        record = deepcopy(self.tree) | {name: pd.DataFrame(self.tree[name]) for name in _TREE_TABLES}
        sizes = lineage.value_counts().reindex(self.lineages, fill_value=0).to_numpy()
        return record | {"terminals": record["terminals"].set_axis(self.lineages).assign(n_cells=sizes)}


def _commonest(codes: Ints) -> Ints:
    """Take the commonest code in each column, and of equals the first."""
    winners = codes[0].copy()
    disputed = np.flatnonzero((codes != winners).any(axis=0))
    codes = codes[:, disputed]
    votes = np.stack([(codes == row).sum(axis=0, dtype=np.int8) for row in codes])
    winners[disputed] = codes[votes.argmax(axis=0), np.arange(len(disputed))]
    return winners
