"""Resolve ``layer=``, ``use_rep=`` and ``markers=`` to dense arrays, for all tools."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.data.provenance import in_memory
from timeflow.data.value_scale import require_one_scale, require_transformed
from timeflow.numerics.arrays import Floats
from timeflow.panel.markers import TYPE
from timeflow.panel.matching import find_markers, listed, suggest
from timeflow.progress import logger

MAX_FEATURES = 2_000
MIN_CELLS = 10
MAX_CELLS = 50_000_000


@dataclass(frozen=True)
class Source:
    """Where in an AnnData the coordinates of the cells are."""

    layer: str | None = None
    use_rep: str | None = None
    markers: tuple[str, ...] | None = None
    n_pcs: int | None = None  # the first columns of `use_rep`

    @classmethod
    def of(
        cls,
        layer: str | None,
        use_rep: str | None,
        markers: str | Iterable[str] | None,
        n_pcs: int | None = None,
    ) -> Self:
        """Check a tool's arguments."""
        use_rep = None if use_rep == "X" else use_rep
        if use_rep is not None and (layer is not None or markers is not None):
            raise ValueError("use_rep= replaces the expression values, so leave out layer= and markers=.")
        if isinstance(markers, str):
            markers = [markers]
        return cls(
            layer,
            use_rep,
            None if markers is None else tuple(map(str, markers)),
            int(n_pcs) if use_rep and n_pcs else None,
        )

    def steering(self, adata: AnnData) -> Self:
        """Choose the markers of type, unless markers or an embedding were asked for."""
        require_cells(adata)
        steers = np.array(marker_roles(adata)) == TYPE
        if self.markers is not None or self.use_rep is not None or steers.all():
            return self
        logger.info("By their roles, these do not steer: %s.", listed(list(adata.var_names[~steers])))
        return replace(self, markers=tuple(map(str, adata.var_names[steers])))

    def to_uns(self) -> dict[str, Any]:
        """Write the fields that are set, in types that h5ad can hold."""
        markers = None if self.markers is None else list(self.markers)
        fields = {"layer": self.layer, "use_rep": self.use_rep, "markers": markers, "n_pcs": self.n_pcs}
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def from_uns(cls, stored: Mapping[str, Any]) -> Self:
        """Read what :meth:`to_uns` wrote."""
        return cls.of(stored.get("layer"), stored.get("use_rep"), stored.get("markers"), stored.get("n_pcs"))


@dataclass(frozen=True)
class Features:
    """Finite coordinates, cells × features. `values` may share memory with the AnnData: never write to it."""

    values: Floats
    names: list[str]


def require_cells(adata: AnnData) -> None:
    """Refuse an empty AnnData, or a table in its place."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"adata is a {type(adata).__name__}. Use tf.read or anndata.AnnData(table).")
    if adata.n_obs == 0:
        raise ValueError("adata has no cells. Check the filter or gate that made it.")


def entry(slots: Mapping[str, Any] | pd.DataFrame, key: str, where: str) -> Any:
    """Look up ``adata.<where>[key]``, or raise an error that lists what is there."""
    if key not in slots:
        raise KeyError(f"adata.{where} has no {key!r}. {suggest(key, slots.keys())}")
    return slots[key]


def expression(adata: AnnData, layer: str | None = None) -> Any:
    """Get ``X`` or a layer as an array or a sparse matrix in memory."""
    matrix = adata.X if layer is None else entry(adata.layers, layer, "layers")
    if matrix is None:
        raise ValueError("adata.X is empty. Choose the values with layer= or use_rep=.")
    return in_memory(matrix)


def dense(matrix: Any) -> Floats:
    """Make a row-major float32 array, without a copy if it is one already."""
    return np.ascontiguousarray(matrix.toarray() if sparse.issparse(matrix) else matrix, dtype=np.float32)


def marker_roles(adata: AnnData) -> list[str]:
    """Read each marker's role. Without a column of roles, all are markers of type."""
    roles = list(map(str, adata.var.get(keys.ROLE, [])))
    # Other tools' columns of this name hold other things.
    return roles if TYPE in roles else [TYPE] * adata.n_vars


def marker_values(adata: AnnData, markers: str | Iterable[str], layer: str | None = None) -> Features:
    """Read some markers, by the names that users type."""
    columns = find_markers(markers, adata.var_names)
    values = dense(expression(adata, layer)[:, columns])
    return finite(values, list(adata.var_names[columns]))


def read_features(adata: AnnData, source: Source) -> Features:
    """Read the coordinates in which distances between cells are measured."""
    require_cells(adata)
    if source.use_rep is not None:
        matrix = entry(adata.obsm, source.use_rep, "obsm")
        if source.n_pcs is not None:
            if source.n_pcs > matrix.shape[1]:
                raise ValueError(
                    f"obsm[{source.use_rep!r}] has {matrix.shape[1]} columns, and {source.n_pcs} are needed. "
                    "Run sc.pp.pca with more, or lower n_pcs=."
                )
            matrix = getattr(matrix, "iloc", matrix)[:, : source.n_pcs]
        _require_width(matrix.shape[1])
        return finite(dense(in_memory(matrix)), [f"{source.use_rep}[{i}]" for i in range(matrix.shape[1])])
    _require_width(adata.n_vars if source.markers is None else len(source.markers))
    if source.markers is None:
        features = finite(dense(expression(adata, source.layer)), list(adata.var_names))
    else:
        features = marker_values(adata, source.markers, source.layer)
    require_transformed(adata, features.values, source.layer)
    require_one_scale(adata, features.values)
    return features


def read_cells(adata: AnnData, source: Source) -> Features:
    """Read coordinates that a density or a graph can be built on."""
    require_cells(adata)
    if adata.n_obs > MAX_CELLS:
        raise ValueError(
            f"{adata.n_obs:,} cells are more than the limit of {MAX_CELLS:,}. "
            "Order a sample of them, make it a tf.Reference, and project the rest onto it."
        )
    if adata.n_obs < MIN_CELLS:
        raise ValueError(f"{adata.n_obs} cells are too few. Give at least {MIN_CELLS}.")
    features = read_features(adata, source)
    # The first rows nearly always settle this.
    if all(
        len(pd.DataFrame(rows).drop_duplicates()) < MIN_CELLS
        for rows in (features.values[:100], features.values)
    ):
        raise ValueError(
            f"The values hardly vary: fewer than {MIN_CELLS} cells differ. Choose markers that vary."
        )
    return features


def _require_width(n_features: int) -> None:
    if n_features == 0:
        raise ValueError("There are no markers to use. Name at least one.")
    if n_features > MAX_FEATURES:
        raise ValueError(
            f"{n_features:,} features are more than the limit of {MAX_FEATURES:,}. "
            'Run sc.pp.pca and pass use_rep="X_pca", or choose some with markers=.'
        )


def finite(values: Floats, names: list[str]) -> Features:
    """Refuse NaN and infinite values."""
    known = np.isfinite(values)
    if not known.all():
        bad = [names[i] for i in np.flatnonzero(~known.all(axis=0))]
        raise ValueError(
            f"{np.sum(~known.all(axis=1)):,} cells have NaN or infinite values, in {bad[:10]}. "
            "Drop those cells or markers, or fill the values in."
        )
    return Features(values, names)


def column_names(names: str | Sequence[str] | None) -> list[str]:
    """List one name, several or none."""
    return [names] if isinstance(names, str) else [] if names is None else list(map(str, names))
