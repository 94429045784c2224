"""Read what is followed along a pseudotime: markers, and numeric columns of ``obs``."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.access.columns import read_numbers
from timeflow.access.inputs import expression
from timeflow.access.markers import find_markers
from timeflow.access.records import require_fresh, writer_of
from timeflow.core.arrays import Floats, Ints


@dataclass(frozen=True)
class Signals:
    """What is fitted: some columns of the expression matrix, and then some ``obs`` columns."""

    names: list[str]
    columns: Ints
    matrix: Any
    scores: list[Floats]
    layer: str | None
    asked: list[int]  # positions in `names`, in the order in which the user named them

    def values(self, position: int) -> Floats:
        """Give one signal's value in each cell."""
        if position >= len(self.columns):
            return self.scores[position - len(self.columns)]
        return (
            self.matrix[:, [position]].toarray()[:, 0]
            if sparse.issparse(self.matrix)
            else self.matrix[:, position]
        )


def read_signals(
    adata: AnnData,
    markers: str | Iterable[str] | None,
    layer: str | None,
    pseudotime_key: str,
) -> Signals:
    """Read markers and numeric ``obs`` columns by name, or else all markers.

    Along a projected pseudotime, the default is the values that were placed.
    """
    projection = read_projection(adata, pseudotime_key, layer)
    layer = layer or projection.get("layer")
    if markers is None and layer is not None and layer == projection.get("layer"):
        markers = adata.var_names[adata.var_names.isin(projection["markers"])]
    if markers is None:
        columns, scores, wanted = np.arange(adata.n_vars), [], []
    else:
        wanted = [markers] if isinstance(markers, str) else list(dict.fromkeys(map(str, markers)))
        scores = [name for name in wanted if name in adata.obs and name not in adata.var_names]
        columns = find_markers([name for name in wanted if name not in scores], adata.var_names)
    require_fresh(adata, *(("obs", name) for name in scores))
    if not len(columns) and not scores:
        raise ValueError("There are no markers to fit. Name at least one.")
    matrix = expression(adata, layer) if len(columns) else None
    if matrix is not None and not np.array_equal(columns, np.arange(adata.n_vars)):
        matrix = matrix[:, columns]
    is_score = np.isin(wanted, scores) if wanted else np.zeros(len(columns), dtype=bool)
    return Signals(
        names=[*map(str, adata.var_names[columns]), *scores],
        columns=columns,
        matrix=matrix.tocsr() if sparse.issparse(matrix) else matrix,  # type: ignore[union-attr]
        scores=[read_numbers(adata, name) for name in scores],
        layer=layer,
        asked=np.argsort(np.argsort(is_score, kind="stable")).tolist(),
    )


def read_projection(adata: AnnData, pseudotime_key: str, layer: str | None) -> Mapping[str, Any]:
    """Get the record of the projection that gave a pseudotime, or an empty one.

    Without the record it is unknown which values were placed, unless the user names their `layer`.
    """
    record, slots = writer_of(adata, ("obs", pseudotime_key)), keys.Keys.of_pseudotime(pseudotime_key)
    if record is None and pseudotime_key == slots.pseudotime and slots.markers in adata.layers and not layer:
        raise ValueError(
            "These cells were projected, but the record of which values were placed is gone, as after "
            f'anndata.concat. Pass layer="{slots.markers}", or concatenate with uns_merge="same".'
        )
    return record.entry if record and record.tool == "project" else {}
