"""Resolve the ways in which users point at cells: ``root=``, and terminal states."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.access.columns import read_stages
from timeflow.access.inputs import marker_values
from timeflow.access.markers import suggest
from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.signature import typical_match

Cells: TypeAlias = str | int | Sequence[str | int] | np.ndarray | pd.Series | pd.Index | Mapping[str, Any]

FORMS = """\
  "cell_17"                          a cell's name
  17                                 a position
  ["cell_17", "cell_40"]             a list of either, or a boolean mask
  {"stage": "HSC"}                   the cells with a value in obs
  {"CD34": "high", "CD38": "low"}    a marker signature"""
_LEVELS = {"high": "high", "hi": "high", "+": "high", "low": "low", "lo": "low", "-": "low"}


def select_cells(adata: AnnData, cells: Cells, points: Floats, layer: str | None, role: str) -> Ints:
    """Find the sorted positions of `cells`. A signature gives its most typical match in `points`."""
    if isinstance(cells, Mapping):
        positions = _matching(adata, cells, points, layer)
    elif pd.api.types.is_list_like(cells) and pd.api.types.infer_dtype(cells) == "boolean":
        positions = np.flatnonzero(_mask(adata, cells, role))
    else:
        items = list(cells) if pd.api.types.is_list_like(cells) else [cells]  # type: ignore[arg-type]
        # Looking names up in obs_names itself would first hash them all.
        named = np.flatnonzero(adata.obs_names.isin([item for item in items if isinstance(item, str)]))
        by_name = pd.Series(named, adata.obs_names[named])
        positions = np.array([_position(adata, item, by_name, role) for item in items], dtype=np.intp)
    if len(positions) == adata.n_obs > 2 and positions.max() <= 1:
        raise ValueError(f"The {role} looks like a mask of 0 and 1. Convert it with .astype(bool).")
    if len(positions) == 0:
        raise ValueError(f"The {role} holds no cells. Give one of:\n{FORMS}")
    return np.unique(positions)


def select_terminals(
    adata: AnnData, terminals: Any, points: Floats, layer: str | None
) -> tuple[list[str] | None, list[Ints] | None]:
    """Give the terminal states' names, if they have any, and their cells."""
    if terminals is None:
        return None, None
    if isinstance(terminals, int):
        raise TypeError(
            f"The number of lineages cannot be set. For the cell at that position, pass [{terminals}]."
        )
    names = None
    if (
        isinstance(terminals, Mapping)
        and len(terminals) == 1
        and (column := next(iter(terminals))) in adata.obs
    ):
        labels = np.atleast_1d(terminals[column]).tolist()
        names, states = list(map(str, labels)), [{column: label} for label in labels]
    elif isinstance(terminals, Mapping) and not _is_signature(terminals):
        names, states = list(map(str, terminals)), list(terminals.values())
    elif isinstance(terminals, list | tuple) and pd.api.types.infer_dtype(terminals) != "boolean":
        states = list(terminals)
    else:
        states = [terminals]
    if not states:
        raise ValueError("terminals= is empty. Name at least one, or leave it out to have them found.")
    return names, [select_cells(adata, state, points, layer, "terminal state") for state in states]


def _is_signature(conditions: Mapping[str, Any]) -> bool:
    """Tell whether a mapping gives a level for some marker."""
    return any(isinstance(level, str) and level.lower() in _LEVELS for level in conditions.values())


def _mask(adata: AnnData, flags: Any, role: str) -> Mask:
    if len(flags) != adata.n_obs:
        raise ValueError(f"The {role} mask has {len(flags):,} values, but there are {adata.n_obs:,} cells.")
    flags = pd.Series(flags, dtype="boolean")
    if not flags.index.equals(adata.obs_names) and flags.index.isin(adata.obs_names).all():
        flags = flags.reindex(adata.obs_names)
    return flags.to_numpy(dtype=bool, na_value=False)


def _position(adata: AnnData, cell: object, by_name: pd.Series, role: str) -> int:
    if isinstance(cell, str):
        if cell not in by_name:
            labels = adata.obs.select_dtypes(exclude="number")
            columns = [key for key in labels if (labels[key] == cell).any()]
            cure = (
                f"For the cells with that label, pass {{{columns[0]!r}: {cell!r}}}."
                if columns
                else f"Names look like {adata.obs_names[0]!r}. For markers, pass {{'CD34': 'high'}}."
            )
            raise KeyError(f"The {role} {cell!r} is not the name of a cell. {cure}")
        position = by_name[cell]
        if not isinstance(position, int | np.integer):
            raise ValueError(f"Several cells are named {cell!r}. Run adata.obs_names_make_unique() first.")
        return int(position)
    if isinstance(cell, bool) or not isinstance(cell, int | np.integer):
        raise TypeError(f"The {role} cannot be {cell!r}. Give one of:\n{FORMS}")
    if not 0 <= cell < adata.n_obs:
        raise ValueError(f"The {role} position {cell} is outside 0 to {adata.n_obs - 1}. Give one within.")
    return int(cell)


def _matching(adata: AnnData, conditions: Mapping[str, Any], points: Floats, layer: str | None) -> Ints:
    chosen = np.full(adata.n_obs, bool(conditions))
    high: dict[str, bool] = {}
    for key, wanted in conditions.items():
        level = _LEVELS.get(wanted.lower()) if isinstance(wanted, str) else None
        labelled = key in adata.obs and not pd.api.types.is_float_dtype(adata.obs[key])
        if level and not labelled:
            high[key] = level == "high"
        elif key in adata.obs:
            labels = list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]
            equal = adata.obs[key].isin(labels).to_numpy()
            # As text, "0" finds 0, and a label that is not there gets an error.
            chosen &= (
                equal if equal.any() and len(labels) == 1 else read_stages(adata, key, labels).codes >= 0
            )
        else:
            raise KeyError(
                f'{key!r} is not in obs, and {wanted!r} is not a marker level, "high" or "low". '
                f"{suggest(key, adata.obs.columns)}"
            )
    positions = np.flatnonzero(chosen)
    if not high or len(positions) == 0:
        return positions
    markers = marker_values(adata, list(high), layer)
    if flat := [
        name for name, span in zip(markers.names, np.ptp(markers.values, axis=0), strict=True) if not span
    ]:
        raise ValueError(f"{flat} are the same in all cells, so none is high or low. Name other markers.")
    return positions[[typical_match(markers.values[chosen], np.array(list(high.values())), points[chosen])]]
