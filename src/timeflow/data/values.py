"""Find the log-normalised values of genes, and their counts, wherever scanpy's steps left them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.data.checksums import Inputs
from timeflow.data.inputs import dense, entry, expression
from timeflow.data.provenance import in_memory
from timeflow.numerics.arrays import Ints
from timeflow.numerics.counts import are_counts, log_normalised, recovered_counts, totals, unscaled
from timeflow.panel.matching import MAX_PANEL, find_markers

CountsChoice: TypeAlias = str | Literal[False] | None
_CELLS_GLANCED_AT = 100


@dataclass(frozen=True)
class Expression:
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


def read_expression(adata: AnnData, layer: str | None = None, use_raw: bool | None = None) -> Expression:
    """Read what the user named. For genes, the default is ``raw``, or else ``X`` before it was scaled."""
    if use_raw and layer is not None:
        raise ValueError("use_raw=True and layer= name different values. Give one of them.")
    if use_raw and adata.raw is None:
        raise ValueError("adata.raw is empty. Leave out use_raw=.")
    if use_raw or (use_raw is None and layer is None and _has_raw_genes(adata)):
        return _described(in_memory(adata.raw.X), adata.raw.var, from_raw=True)
    stored = _described(expression(adata, layer), adata.var, layer=layer)
    if layer is not None or not stored.is_wide or (glance := _glance(stored.matrix)).min() >= 0:
        return stored
    # sc.pp.scale leaves these. If values were also regressed out, undoing it gives residuals.
    if {"mean", "std"} <= set(adata.var):
        if unscaled(glance, adata.var["mean"].to_numpy(), adata.var["std"].to_numpy()).min() >= 0:
            return Expression(stored.matrix, adata.var, form="z-scores")
        return _counts_layer(adata) or stored
    return stored


def read_counts(
    adata: AnnData, source: Expression, counts: CountsChoice, names: pd.Index
) -> Expression | None:
    """Read the layer of `counts`. By default find or recover those of the genes with these `names`."""
    if counts:
        matrix = expression(adata, counts)
        if not are_counts(_glance(matrix)) or adata.n_vars <= MAX_PANEL:
            raise ValueError(
                f"layers[{counts!r}] must hold whole counts, of more than {MAX_PANEL} genes so that they "
                "give each cell's depth. Name another layer, or leave out counts=."
            )
        return Expression(matrix, adata.var, counts, form="counts")
    if counts is not None or not source.is_wide:
        return None
    if source.form == "counts":
        return source
    if names.isin(adata.var_names).all() and (layer := _counts_layer(adata)):
        return layer
    recovered = recovered_counts(source.values(), adata.uns.get("log1p", {}).get("base") or np.e)
    return None if recovered is None else Expression(recovered, source.var, form="counts")


def _has_raw_genes(adata: AnnData) -> bool:
    """Pass over a panel's ``raw``, which may be untransformed, and one whose genes were renamed since."""
    if adata.raw is None or len(names := adata.raw.var_names) <= MAX_PANEL:
        return False
    return names.equals(adata.var_names) or (names.is_unique and bool(adata.var_names.isin(names).all()))


def _counts_layer(adata: AnnData) -> Expression | None:
    if keys.COUNTS not in adata.layers:
        return None
    layer = _described(expression(adata, keys.COUNTS), adata.var, layer=keys.COUNTS)
    return layer if layer.form == "counts" else None


def _described(
    matrix: Any, var: pd.DataFrame, layer: str | None = None, from_raw: bool = False
) -> Expression:
    counted = len(var) > MAX_PANEL and are_counts(_glance(matrix))
    return Expression(matrix, var, layer, from_raw, "counts" if counted else "values")


def _glance(matrix: Any) -> np.ndarray:
    return dense(matrix[:: max(1, matrix.shape[0] // _CELLS_GLANCED_AT)])
