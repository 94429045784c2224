"""Resolve the ways in which users point at cells: ``root=``, terminal states and ``keep=``."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.cytometry.gating.stored import find_gate, gate_names, in_gates
from timeflow.cytometry.units import read_channel
from timeflow.data.design import are_anchors, read_labels
from timeflow.data.values import Values
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.panel.matching import suggest
from timeflow.selection.branches import is_lineage, on_lineages
from timeflow.selection.conditions import (
    GATE,
    NOT,
    POLYGON,
    Conditions,
    Names,
    parse_conditions,
    plain_conditions,
    read_level,
    read_limits,
)
from timeflow.selection.shapes import in_polygon
from timeflow.selection.signatures import level_threshold, typical_cell

Cells: TypeAlias = str | int | Sequence[str | int] | np.ndarray | pd.Series | pd.Index | Mapping[str, Any]
FORMS = """\
  "cell_17"                          a cell's name
  17                                 a position
  ["cell_17", "cell_40"]             a list of either, or a boolean mask
  {"stage": "HSC"}                   the cells with a value in obs
  {"gate": "HSC"}                    the cells in a gate
  {"lineage": "B"}                   the cells of a lineage, from the root to its end
  {"not": {"stage": "HSC"}}          the cells that do not meet some conditions
  {"CD34": "high", "CD38": "< 500"}  levels and thresholds of markers
  "CD34 high, CD38 < 500"            any of these conditions as text"""


def select_cells(adata: AnnData, cells: Cells, points: Floats, layer: str | None, role: str) -> Ints:
    """Find the sorted positions of `cells`. A signature gives its most typical match, and anchors yield."""
    if conditions := _conditions(adata, cells):
        levels = [condition for condition in conditions if _is_level(adata, *condition)]
        others = [condition for condition in conditions if not _is_level(adata, *condition)]
        chosen = _meeting(adata, _with_thresholds(adata, others, layer), layer, role)
        if (of_study := chosen & ~are_anchors(adata)).any():
            chosen = of_study
        if levels:
            return np.array([typical_cell(adata, levels, chosen, points, layer, role)])
        return np.flatnonzero(chosen)
    return _listed(adata, cells, role)


def select_subset(adata: AnnData, cells: Cells, role: str) -> tuple[Mask, Conditions]:
    """Flag all of `cells`, and give the conditions. A level becomes the threshold that it stands for."""
    if conditions := _with_thresholds(adata, _conditions(adata, cells), None):
        return _meeting(adata, conditions, None, role), conditions
    if (
        isinstance(cells, list | tuple)
        and cells
        and isinstance(cells[0], str)
        and _conditions(adata, cells[0])
    ):
        joined = ", ".join(map(str, cells))
        raise ValueError(f"A list cannot hold conditions. For cells that meet all, pass {joined!r}.")
    return np.isin(np.arange(adata.n_obs), _listed(adata, cells, role)), []


def select_terminals(
    adata: AnnData, terminals: Any, points: Floats, layer: str | None
) -> tuple[list[str] | None, list[Ints] | None]:
    """Give the terminal states' names, if they have any, and their cells."""
    if terminals is None:
        return None, None
    if isinstance(terminals, int):
        raise TypeError(
            f"For that many lineages, pass n_lineages={terminals}. "
            f"For the cell at that position, pass [{terminals}]."
        )
    names = None
    if isinstance(terminals, Mapping) and not any(
        key == NOT or is_measured(adata, key, wanted) for key, wanted in terminals.items()
    ):
        column = next(iter(terminals), "")
        if len(terminals) == 1 and (column in adata.obs or column == GATE or is_lineage(adata, column, [])):
            labels = np.atleast_1d(terminals[column]).tolist()
            names, states = list(map(str, labels)), [{column: label} for label in labels]
        else:
            names, states = list(map(str, terminals)), list(terminals.values())
    elif isinstance(terminals, list | tuple) and pd.api.types.infer_dtype(terminals) != "boolean":
        states = list(terminals)
    else:
        states = [terminals]
    if not states:
        raise ValueError("terminals= is empty. Name at least one, or leave it out to have them found.")
    if names is None and _are_gates(adata, states):
        names = list(map(str, states))
    return names, [select_cells(adata, state, points, layer, "terminal state") for state in states]


def needs_values(adata: AnnData, cells: Cells) -> bool:
    """Tell whether `cells` are chosen by a level, a threshold or a polygon."""
    conditions = plain_conditions(_conditions(adata, cells))
    return any(is_polygon(adata, key) or is_measured(adata, key, wanted) for key, wanted in conditions)


def read_conditions(adata: AnnData, text: str) -> Conditions:
    """Read text such as ``B cells, CD45 > 1000, CD3 low``, or nothing if it is not understood."""
    flags = [key for key, dtype in adata.obs.dtypes.items() if pd.api.types.is_bool_dtype(dtype)]
    return parse_conditions(text, Names(list(adata.var_names), adata.obs.columns, gate_names(adata), flags))


def _conditions(adata: AnnData, cells: Cells) -> Conditions:
    if isinstance(cells, Mapping):
        return [(key, _left_out(adata, wanted) if key == NOT else wanted) for key, wanted in cells.items()]
    if isinstance(cells, str) and not adata.obs_names.isin([cells]).any():
        return read_conditions(adata, cells)
    if isinstance(cells, list | tuple) and cells and _are_gates(adata, cells):
        return [(GATE, cells)]
    return []


def _left_out(adata: AnnData, cells: Cells) -> Conditions:
    if conditions := _conditions(adata, cells):
        return conditions
    raise ValueError(
        '"not" takes gates or conditions, as in {"not": "CD3 high"} or {"not": {"stage": "HSC"}}, and these '
        "are neither. To leave out single cells, give a mask of the others."
    )


def _with_thresholds(adata: AnnData, conditions: Conditions, layer: str | None) -> Conditions:
    """Replace each level with the threshold that it stands for."""

    def resolved(key: str, wanted: Any) -> Any:
        if key == NOT:
            return _with_thresholds(adata, wanted, layer)
        return level_threshold(adata, key, wanted, layer) if _is_level(adata, key, wanted) else wanted

    return [(key, resolved(key, wanted)) for key, wanted in conditions]


def _meeting(adata: AnnData, conditions: Conditions, layer: str | None, role: str) -> Mask:
    """Flag the cells that meet all conditions, of which none is a level."""
    chosen, met = np.ones(adata.n_obs, bool), []
    for key, wanted in conditions:
        meets = meeting(adata, key, wanted, layer)
        chosen &= meets
        met.append(f"{meets.sum():,} meet '{worded([(key, wanted)])}'")
    if not chosen.any():
        raise ValueError(
            f"The {role} holds no cells. Of the {adata.n_obs:,} cells, {' and '.join(met)}. "
            "Each must meet all, and thresholds are in the instrument's units, as on the axes of tf.pl.cells."
        )
    return chosen


def meeting(adata: AnnData, key: str, wanted: Any, layer: str | None, *, to_go: bool = False) -> Mask:
    """Flag the cells that meet one threshold, or have one of some gates, lineages or labels.

    A cell without a value or a label meets no condition on it, so it is never among those that are `to_go`.
    Nor is a cell that other lineages pass too.
    """
    if key == NOT:
        parts = [meeting(adata, name, own, layer, to_go=not to_go) for name, own in wanted]
        return ~np.logical_and.reduce(parts)
    if is_polygon(adata, key):
        return in_polygon(adata, wanted, layer)
    if is_measured(adata, key, wanted):
        readings = read_channel(adata, key, layer)
        return np.logical_and.reduce([readings.within(limit) for limit in read_limits(wanted)])
    labels = _as_list(wanted)
    if is_gate(adata, key, wanted):
        return in_gates(adata, labels)
    if is_lineage(adata, key, labels):
        return on_lineages(adata, key, labels, only=to_go)
    if key not in adata.obs:
        raise KeyError(
            f'{key!r} is not in obs, and {wanted!r} is not a marker level, "high" or "low", or a threshold '
            f'such as "< 500". {suggest(key, adata.obs.columns)}'
        )
    column = adata.obs[key]
    typed = pd.to_numeric(pd.Series(labels), errors="coerce") if column.dtype.kind in "iuf" else labels
    equal = column.isin(typed).to_numpy()
    if column[equal].nunique() == len(labels):
        return equal
    # As text, 0 finds "0", and a label that is not there gets an error.
    return read_labels(adata, key, labels).codes >= 0


def is_gate(adata: AnnData, key: str, wanted: Any) -> bool:
    """Tell gates from the labels in a column that is named ``gate``."""
    return key == GATE and (key not in adata.obs or _are_gates(adata, _as_list(wanted)))


def is_polygon(adata: AnnData, key: str) -> bool:
    """Tell a polygon from the labels in a column of that name."""
    return key == POLYGON and key not in adata.obs


def _as_list(wanted: Any) -> list[Any]:
    return list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]


def _are_gates(adata: AnnData, names: Sequence[Any]) -> bool:
    return all(isinstance(name, str) and find_gate(name, gate_names(adata)) for name in names)


def is_measured(adata: AnnData, key: str, wanted: Any) -> bool:
    """Tell a level or a threshold from a label, which may look like either."""
    holds_labels = key in adata.obs and adata.obs[key].dtype.kind not in "iuf"
    return isinstance(wanted, str) and not holds_labels and bool(read_level(wanted) or read_limits(wanted))


def _is_level(adata: AnnData, key: str, wanted: Any) -> bool:
    return is_measured(adata, key, wanted) and read_level(wanted) is not None


def worded(conditions: Conditions) -> str:
    """Write conditions as a user would type them."""

    def words(key: str, wanted: Any) -> str:
        if key == NOT:
            return f"{NOT} ({text})" if "," in (text := worded(wanted)) else f"{NOT} {text}"
        if key == POLYGON:
            return f"{POLYGON}({wanted})"
        limits = ", ".join(f"{key} {limit}" for limit in read_limits(wanted))
        return limits or f"{key}={' or '.join(map(str, _as_list(wanted)))}"

    return ", ".join(words(*condition) for condition in conditions)


def _listed(adata: AnnData, cells: Cells, role: str) -> Ints:
    if pd.api.types.is_list_like(cells) and pd.api.types.infer_dtype(cells) == "boolean":
        positions = np.flatnonzero(_mask(adata, cells, role))
    else:
        items = _as_list(cells)
        # Looking names up in obs_names itself would first hash them all.
        named = np.flatnonzero(adata.obs_names.isin([item for item in items if isinstance(item, str)]))
        by_name = pd.Series(named, adata.obs_names[named])
        positions = np.array([_position(adata, item, by_name, role) for item in items], dtype=np.intp)
    if len(positions) == adata.n_obs > 2 and positions.max() <= 1:
        raise ValueError(f"The {role} looks like a mask of 0 and 1. Convert it with .astype(bool).")
    if len(positions) == 0:
        raise ValueError(f"The {role} holds no cells. Give one of:\n{FORMS}")
    return np.unique(positions)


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
            raise KeyError(f"The {role} {cell!r} is not the name of a cell. {_other_readings(adata, cell)}")
        position = by_name[cell]
        if not isinstance(position, int | np.integer):
            raise ValueError(f"Several cells are named {cell!r}. Run adata.obs_names_make_unique() first.")
        return int(position)
    if isinstance(cell, bool) or not isinstance(cell, int | np.integer):
        raise TypeError(f"The {role} cannot be {cell!r}. Give one of:\n{FORMS}")
    if not 0 <= cell < adata.n_obs:
        raise ValueError(f"The {role} position {cell} is outside 0 to {adata.n_obs - 1}. Give one within.")
    return int(cell)


def _other_readings(adata: AnnData, text: str) -> str:
    labels = adata.obs.select_dtypes(exclude="number")
    if columns := [key for key in labels if (labels[key] == text).any()]:
        return f"For the cells with that label, pass {{{columns[0]!r}: {text!r}}}."
    if gate_names(adata):
        return f"It is no gate, and no condition such as 'CD45 > 1000'. {suggest(text, gate_names(adata))}"
    return (
        f"Names look like {adata.obs_names[0]!r}. For markers, pass {{'CD34': 'high'}}, or text such as "
        "'CD45 > 1000, CD3 low'."
    )


def by_names(adata: AnnData, wanted: Any, gene_symbols: str | None) -> Any:
    """Replace gene symbols with the genes' names: in a list of markers, or in conditions on their levels."""
    if gene_symbols is None or wanted is None:
        return wanted
    genes = Values.read(adata)

    def name(symbol: str) -> str:
        return symbol if symbol in adata.obs else str(genes.var.index[genes.find(symbol, gene_symbols)[0]])

    if not isinstance(wanted, Mapping):
        return [name(symbol) for symbol in ([wanted] if isinstance(wanted, str) else wanted)]
    return {
        name(key) if isinstance(value, str) and (read_level(value) or read_limits(value)) else key: (
            by_names(adata, value, gene_symbols) if isinstance(value, Mapping) else value
        )
        for key, value in wanted.items()
    }
