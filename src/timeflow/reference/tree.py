"""The tree that a reference keeps, be it of a snapshot or of a time course."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from timeflow.numerics.arrays import Mask
from timeflow.trajectory.topology import Topology


@dataclass(frozen=True)
class KeptTree:
    """A `topology`, and the columns of the table of its `terminals`."""

    topology: Topology
    terminals: dict[str, list[Any]]

    @classmethod
    def of(cls, entry: Mapping[str, Any] | None) -> Self | None:
        """Read the lineages' entry of ``uns``, or that of a file."""
        return (
            cls(Topology.of_record(entry), pd.DataFrame(entry["terminals"]).to_dict("list"))
            if entry
            else None
        )

    @property
    def segments(self) -> dict[str, list[Any]]:
        """The segments as a file has them."""
        return self.topology.record()["segments"].to_dict("list")

    @property
    def leads_to(self) -> Mask:
        """The lineages of each segment."""
        return self.topology.leads_to

    def record(self, names: Sequence[str], lineage: pd.Categorical) -> dict[str, Any]:
        """Lay the tree out for ``uns``, with the numbers of the new cells in each `lineage`."""
        sizes = lineage.value_counts().reindex(names, fill_value=0).to_numpy()
        return {
            "terminals": pd.DataFrame(self.terminals, names).assign(n_cells=sizes),
            **self.topology.record(),
        }
