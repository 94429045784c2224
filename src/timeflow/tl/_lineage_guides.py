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
