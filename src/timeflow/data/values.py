"""Find the log-normalised values of genes, and their counts, wherever scanpy's steps left them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.data.checksums import Inputs
from timeflow.data.provenance import in_memory
from timeflow.data.slots import dense, entry, require_cells, stored_matrix
from timeflow.data.value_scale import require_one_scale, require_transformed
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.counts import are_counts, log_normalised, recovered_counts, totals, unscaled
from timeflow.panel.markers import TYPE
from timeflow.panel.matching import MAX_PANEL, find_markers, listed
from timeflow.progress import logger

CountsChoice: TypeAlias = str | Literal[False] | None
_CELLS_GLANCED_AT = 100
MAX_FEATURES = 2_000
MIN_CELLS = 10
MAX_CELLS = 50_000_000


@dataclass(frozen=True)
class Values:
    """A stored `matrix` of cells × the features of `var`, from ``X``, a `layer` or ``raw``."""

    matrix: Any
    var: pd.DataFrame
    layer: str | None = None
    from_raw: bool = False
    form: Literal["values", "counts", "z-scores"] = "values"

    @property
    def is_wide(self) -> bool:
        """Whether these are genes, and no panel."""
        return len(self.var) > MAX_PANEL

    def inputs(self, names: Sequence[str], obs: Sequence[str], obsm: Sequence[str]) -> Inputs:
        """Name what a result was computed from. Nothing changes ``raw``, so it is not watched."""
        return Inputs(obs=obs, obsm=obsm) if self.from_raw else Inputs(self.layer or "", names, obs, obsm)

    def labels(self, gene_symbols: str | None) -> pd.Index:
        """Give the names that users go by. A gene without a symbol keeps its name."""
        if gene_symbols is None:
            return self.var.index
        symbols = pd.Index(entry(self.var, gene_symbols, "var"))
        return symbols.astype(str).where(symbols.notna(), self.var.index)

    def find(self, markers: str | Iterable[str], gene_symbols: str | None = None) -> Ints:
        """Find some features by their labels or, failing that, by their names."""
        labels, wanted = self.labels(gene_symbols), [markers] if isinstance(markers, str) else list(markers)
        if gene_symbols is not None:
            labels = labels.where(~self.var.index.isin(set(wanted) - set(labels)), self.var.index)
        return find_markers(wanted, labels)

    def values(self, columns: Ints | None = None) -> Any:
        """Give some columns or all, dense or CSR. Counts and z-scores become log-normalised values."""
        whole = columns is None or np.array_equal(columns, np.arange(len(self.var)))
        matrix, var = (self.matrix, self.var) if whole else (self.matrix[:, columns], self.var.iloc[columns])
        if self.form == "counts":
            return log_normalised(matrix, totals(self.matrix))
        if self.form == "z-scores":
            return unscaled(matrix, var["mean"].to_numpy(), var["std"].to_numpy())
        return matrix.tocsr() if sparse.issparse(matrix) else matrix


def read_expression(adata: AnnData, layer: str | None = None, use_raw: bool | None = None) -> Values:
    """Read what the user named. For genes, the default is ``raw``, or else ``X`` before it was scaled."""
    if use_raw and layer is not None:
        raise ValueError("use_raw=True and layer= name different values. Give one of them.")
    if use_raw and adata.raw is None:
        raise ValueError("adata.raw is empty. Leave out use_raw=.")
    if use_raw or (use_raw is None and layer is None and _has_raw_genes(adata)):
        return _described(in_memory(adata.raw.X), adata.raw.var, from_raw=True)
    stored = _described(stored_matrix(adata, layer), adata.var, layer=layer)
    if layer is not None or not stored.is_wide or (glance := _glance(stored.matrix)).min() >= 0:
        return stored
    # sc.pp.scale leaves these. If values were also regressed out, undoing it gives residuals.
    if {"mean", "std"} <= set(adata.var):
        if unscaled(glance, adata.var["mean"].to_numpy(), adata.var["std"].to_numpy()).min() >= 0:
            return Values(stored.matrix, adata.var, form="z-scores")
        return _counts_layer(adata) or stored
    return stored


def read_counts(adata: AnnData, source: Values, counts: CountsChoice, names: pd.Index) -> Values | None:
    """Read the layer of `counts`. By default find or recover those of the genes with these `names`."""
    if counts:
        matrix = stored_matrix(adata, counts)
        if not are_counts(_glance(matrix)) or adata.n_vars <= MAX_PANEL:
            raise ValueError(
                f"layers[{counts!r}] must hold whole counts, of more than {MAX_PANEL} genes so that they "
                "give each cell's depth. Name another layer, or leave out counts=."
            )
        return Values(matrix, adata.var, counts, form="counts")
    if counts is not None or not source.is_wide:
        return None
    if source.form == "counts":
        return source
    if names.isin(adata.var_names).all() and (layer := _counts_layer(adata)):
        return layer
    recovered = recovered_counts(source.values(), adata.uns.get("log1p", {}).get("base") or np.e)
    return None if recovered is None else Values(recovered, source.var, form="counts")


def _has_raw_genes(adata: AnnData) -> bool:
    """Pass over a panel's ``raw``, which may be untransformed, and one whose genes were renamed since."""
    if adata.raw is None or len(names := adata.raw.var_names) <= MAX_PANEL:
        return False
    return names.equals(adata.var_names) or (names.is_unique and bool(adata.var_names.isin(names).all()))


def _counts_layer(adata: AnnData) -> Values | None:
    if keys.COUNTS not in adata.layers:
        return None
    layer = _described(stored_matrix(adata, keys.COUNTS), adata.var, layer=keys.COUNTS)
    return layer if layer.form == "counts" else None


def _described(matrix: Any, var: pd.DataFrame, layer: str | None = None, from_raw: bool = False) -> Values:
    counted = len(var) > MAX_PANEL and are_counts(_glance(matrix))
    return Values(matrix, var, layer, from_raw, "counts" if counted else "values")


def _glance(matrix: Any) -> np.ndarray:
    return dense(matrix[:: max(1, matrix.shape[0] // _CELLS_GLANCED_AT)])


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


def marker_roles(adata: AnnData) -> list[str]:
    """Read each marker's role. Without a column of roles, all are markers of type."""
    roles = list(map(str, adata.var.get(keys.ROLE, [])))
    # Other tools' columns of this name hold other things.
    return roles if TYPE in roles else [TYPE] * adata.n_vars


def marker_values(adata: AnnData, markers: str | Iterable[str], layer: str | None = None) -> Features:
    """Read some markers, by the names that users type."""
    columns = find_markers(markers, adata.var_names)
    values = dense(stored_matrix(adata, layer)[:, columns])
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
        features = finite(dense(stored_matrix(adata, source.layer)), list(adata.var_names))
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
