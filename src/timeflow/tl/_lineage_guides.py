"""Read what the user says of the lineages: where each ends, and what it passes and avoids."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow.access.expression import by_names
from timeflow.access.markers import suggest
from timeflow.access.selection import Cells, select_cells, select_terminals
from timeflow.core.arrays import Floats, Ints
from timeflow.core.lineages.fates import Guide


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
