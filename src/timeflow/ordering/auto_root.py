"""Choose a root from the evidence at hand, or say why none can be chosen."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.data.captures import stated_captures
from timeflow.data.slots import dense, stored_matrix
from timeflow.graph.graph import Graph, Walk
from timeflow.graph.neighbors import CellGraph, bridge
from timeflow.numerics.arrays import Floats, Ints
from timeflow.ordering import roots
from timeflow.ordering.tree.states import States, find_states
from timeflow.panel.markers import marker_names
from timeflow.panel.matching import matching_markers
from timeflow.progress import logger
from timeflow.selection.levels import FEWEST_CELLS, match_signature, most_typical

_MIN_GENES = 1_000
_CANDIDATES = 5


def automatic_root(adata: AnnData, cells: CellGraph, layer: str | None) -> tuple[Ints, dict[str, Any]]:
    """Give the root's position, and the evidence and candidates to store."""
    graph, _ = bridge(Graph.undirected(cells.distances), cells.points, np.array([0]))
    states = find_states(Walk(graph), cells.points)
    rows = cells.distinct.cells
    matrix = stored_matrix(adata, layer)[rows] if adata.n_vars and (layer or adata.X is not None) else None

    markers = {} if matrix is None else _known_markers(list(adata.var_names), matrix)
    captures = {key: capture[rows] for key, capture in stated_captures(adata)}

    doubted = []
    for evidence in _evidence(states, markers, captures, matrix):
        if evidence.doubt is None:
            break
        doubted.append(evidence)
    else:
        evidence = doubted[0]

    ranked = roots.runners_up(states, evidence.score, _CANDIDATES)
    chosen = rows[[most_typical(np.flatnonzero(states.of_cell == state), cells.points) for state in ranked]]
    if evidence.doubt is None:
        chosen[0] = rows[_earliest(evidence, states, markers, captures, cells.points)]
    candidates = pd.DataFrame(
        {"cell": adata.obs_names[chosen].to_numpy(dtype=object), "score": evidence.score[ranked]}
    )
    if matrix is not None:
        levels = np.nan_to_num(states.means(matrix))
        candidates["markers"] = marker_names(levels[ranked], np.median(levels, axis=0), list(adata.var_names))
    if evidence.doubt is not None:
        reasons = "; ".join(str(weak.doubt) for weak in doubted[: max(1, len(doubted) - 1)])
        raise ValueError(
            f"The evidence for a root is too weak: {reasons}. Name the root yourself. "
            f"The candidates, by {evidence.basis}, are:\n{candidates.round(2).to_string(index=False)}"
        )
    logger.info("The root is %s, by %s.", candidates["cell"][0], evidence.basis)
    return chosen[:1], {"evidence": evidence.basis, "candidates": candidates}


def _earliest(
    evidence: roots.Evidence,
    states: States,
    markers: dict[str, Floats],
    captures: dict[str, Ints],
    points: Floats,
) -> int:
    """Choose a cell. A state is too coarse for that: it mixes captures, and stem cells with progenitors."""
    among = evidence.best[states.of_cell] if evidence.high else states.of_cell == evidence.score.argmax()
    for capture in captures.values():
        if np.sum(first := among & (capture == 0)) >= min(FEWEST_CELLS, among.sum() / 2):
            among = first
    if not evidence.high:
        return most_typical(np.flatnonzero(among), points)
    names = evidence.high + evidence.low
    values = np.column_stack([markers[name] for name in names])
    return match_signature(values, np.isin(names, evidence.high), np.zeros(len(names)), points, among).cell


def _evidence(
    states: States, markers: dict[str, Floats], captures: dict[str, Ints], matrix: Any
) -> Iterator[roots.Evidence]:
    """Yield what there is, from the most trusted kind to the least."""
    by_markers = roots.from_markers(states, markers)
    for key, capture in captures.items():
        # A column of days may be mere batches, so it yields to markers that it does not contradict.
        if not by_markers or by_markers.doubt or not roots.agrees(by_markers, states, capture):
            yield roots.from_captures(states, capture, key)
    if by_markers:
        yield by_markers
    if matrix is not None and matrix.shape[1] >= _MIN_GENES and matrix.min() == 0:
        yield roots.from_diversity(states, np.asarray((matrix > 0).sum(axis=1), float).ravel())
    yield roots.from_shape(states, _CANDIDATES)


def _known_markers(panel: list[str], matrix: Any) -> dict[str, Floats]:
    known = roots.PLURIPOTENT | roots.STEM | roots.COMMITTED | roots.ENDOTHELIAL
    found = {}
    for name, aliases in known.items():
        for spelling in (name, *aliases):
            if len(columns := matching_markers(spelling, panel)) == 1:
                found[name] = np.nan_to_num(dense(matrix[:, columns])[:, 0])
                break
    return found
