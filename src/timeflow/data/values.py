"""The one way to read a matrix: genes or a panel; counts, logs or z-scores; aligned or as measured."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.data.checksums import Inputs
from timeflow.data.design import read_labels
from timeflow.data.provenance import RNA, Steps, in_memory, record_lost, steps_done, var_channels
from timeflow.data.slots import dense, entry, require_cells, stored_matrix
from timeflow.data.value_scale import require_one_scale, require_transformed
from timeflow.numerics.arrays import Floats, Ints, inspected_rows
from timeflow.numerics.counts import (
    ROUNDING,
    are_counts,
    log_normalised,
    recovered_counts,
    renormalised,
    size_factors,
    totals,
    unlogged,
    unscaled,
)
from timeflow.panel.instruments import lacks_signs_of_cytometry
from timeflow.panel.markers import TYPE
from timeflow.panel.matching import MAX_PANEL, find_markers, listed
from timeflow.panel.value_scale import looks_like_counts
from timeflow.progress import logger

CountsChoice: TypeAlias = str | Literal[False] | None
Form: TypeAlias = Literal["values", "counts", "unlogged", "z-scores"]

MAX_FEATURES = 2_000
MIN_CELLS, MAX_CELLS = 10, 50_000_000
_CELLS_GLANCED_AT = 100
# No logarithm of a count gets this large, and none this many times as large as the usual one.
_LARGEST_LOG, _WIDEST_LOG_RATIO = 20, 10
_READ_AS = {
    "values": "values on a log scale",
    "counts": "counts, which are normalised by depth and logged",
    "unlogged": "amounts on a linear scale, which are normalised by depth and logged",
    "z-scores": "z-scores, whose scaling is undone",
}


@dataclass(frozen=True)
class Features:
    """Finite coordinates, cells × features. `values` may share memory with the AnnData: never write to it."""

    values: Floats
    names: list[str]


@dataclass(frozen=True)
class Values:
    """A `matrix` of cells × the features of `var`, from ``X``, a `layer` or ``raw``, and its `form`.

    Whatever that is, :meth:`logs` gives values on a log scale. Cells are placed by the :meth:`stored` values.
    Tests and plots take those of :meth:`read`.
    """

    adata: AnnData
    matrix: Any
    var: pd.DataFrame
    are_genes: bool
    form: Form
    layer: str | None = None
    from_raw: bool = False
    is_aligned: bool = False  # whether the differences between batches were removed
    sizes: Floats | None = None  # further size factors, by which the logs are normalised

    @classmethod
    def stored(cls, adata: AnnData, layer: str | None = None) -> Self:
        """Read ``X`` or a layer, with any scaling and alignment that it has had."""
        return cls._of(adata, stored_matrix(adata, layer), layer)._logged()

    @classmethod
    def read(
        cls, adata: AnnData, layer: str | None = None, use_raw: bool | None = None, *, measured: bool = False
    ) -> Self:
        """Read what the user named. For genes, the default is ``raw``, or else ``X`` before it was scaled.

        An alignment without anchors helps to place cells, but may have erased a real difference. So what
        compares samples asks for the `measured` values.
        """
        if use_raw and layer is not None:
            raise ValueError("use_raw=True and layer= name different values. Give one of them.")
        if use_raw and adata.raw is None:
            raise ValueError("adata.raw is empty. Leave out use_raw=.")
        from_raw = bool(use_raw or (use_raw is None and layer is None and _has_raw_genes(adata)))
        values = cls._of(
            adata, in_memory(adata.raw.X) if from_raw else stored_matrix(adata, layer), layer, from_raw
        )
        if measured and values.is_aligned and aligned_batches(adata):
            values = values._unaligned()
        return (values if layer or from_raw else values._unscaled())._logged()

    def logs(self, columns: Ints | None = None) -> Any:
        """Give some columns or all on a log scale, dense or CSR."""
        whole = columns is None or np.array_equal(columns, np.arange(len(self.var)))
        matrix, var = (self.matrix, self.var) if whole else (self.matrix[:, columns], self.var.iloc[columns])
        if self.depths is not None:
            matrix = log_normalised(matrix, self.depths)
        elif self.form == "z-scores":
            matrix = unscaled(matrix, var["mean"].to_numpy(), var["std"].to_numpy())
        if self.sizes is not None:
            return renormalised(matrix, self.sizes, self._base)
        return matrix.tocsr() if sparse.issparse(matrix) else matrix

    def of_cells(self, rows: slice) -> Self:
        """Narrow the matrix to some cells."""
        return replace(self, matrix=self.matrix[rows], sizes=None if self.sizes is None else self.sizes[rows])

    def features(self, markers: str | Iterable[str] | None, gene_symbols: str | None = None) -> Features:
        """Give some markers or all, dense and finite."""
        columns = np.arange(len(self.var)) if markers is None else self.find(markers, gene_symbols)
        return finite(dense(self.logs(columns)), list(self.var.index[columns]))

    @cached_property
    def depths(self) -> Floats | None:
        """Each cell's total, if the values have yet to be normalised."""
        return totals(self.matrix) if self.form in ("counts", "unlogged") else None

    def counts(self, layer: CountsChoice, names: pd.Index) -> Self | None:
        """Read the `layer` of counts. By default find or recover those of the genes with these `names`."""
        if layer:
            named = self._of(self.adata, stored_matrix(self.adata, layer), layer)
            if named.form != "counts":
                raise ValueError(
                    f"layers[{layer!r}] must hold the whole counts of many genes, so that they give each "
                    "cell's depth. Name another layer, or leave out counts=."
                )
            return named
        if layer is not None or not self.are_genes:
            return None
        if self.form == "counts":
            return self
        if names.isin(self.adata.var_names).all() and (found := self._counts_layer()):
            return found
        measured = self
        if self.is_aligned and aligned_batches(self.adata):
            measured = self.read(self.adata, use_raw=self.from_raw, measured=True)
        recovered = recovered_counts(measured.logs(), self._base)
        return None if recovered is None else replace(measured, matrix=recovered, form="counts")

    def amounts(self) -> sparse.csr_matrix | None:
        """Undo the log of genes that have zeros and no negative values, as those from counts have."""
        if not self.are_genes or _glance(logs := self.logs()).min() != 0:
            return None
        return unlogged(logs, self._base)

    def normalised_by(self, genes: Sequence[str]) -> Self:
        """Give each cell the same total of these genes, instead of all. A named layer of logs stays."""
        columns = np.flatnonzero(self.var.index.isin(genes))
        if not len(columns) or (self.layer and self.depths is None):
            return self
        return replace(self, sizes=size_factors(unlogged(self.logs(columns), self._base)))

    def by_spread(self) -> pd.Index:
        """Name the features, from that which varies most in a few cells."""
        return self.var.index[np.argsort(-_glance(self.logs()).std(axis=0), kind="stable")]

    def require_log_scale(self, columns: Ints | None = None) -> None:
        """Refuse a panel that still needs a transform."""
        if self.form == "values":
            sample = self.matrix[inspected_rows(self.adata.n_obs)]
            sample = sample[:, slice(MAX_FEATURES) if columns is None else columns[:MAX_FEATURES]]
            require_transformed(self.adata, dense(sample), self.layer)

    def inputs(self, names: Sequence[str], obs: Sequence[str] = (), obsm: Sequence[str] = ()) -> Inputs:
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
            labels = labels.astype(str).where(~self.var.index.isin(set(wanted) - set(labels)), self.var.index)
        return find_markers(wanted, labels)

    @classmethod
    def _of(cls, adata: AnnData, matrix: Any, layer: str | None, from_raw: bool = False) -> Self:
        var, glance, steps = adata.raw.var if from_raw else adata.var, _glance(matrix), steps_done(adata)
        genes = holds_genes(adata, glance)
        if "align_genes" in steps:
            # Offsets make a matrix dense, and its zeros negative. So they show in a raw that was set since.
            aligned = not sparse.issparse(matrix) and (not from_raw or glance.min() < 0)
        else:
            aligned = "align" in steps and not from_raw
        form = _form(adata, glance) if genes else "values"
        return cls(
            adata, matrix, var, genes, form, layer, from_raw, aligned and not layer and form == "values"
        )

    def _logged(self) -> Self:
        place = "raw" if self.from_raw else f"layers[{self.layer!r}]" if self.layer else "X"
        kind, state = "genes" if self.are_genes else "markers", "aligned " * self.is_aligned
        logger.info("%s is read as %d %s%s: %s.", place, len(self.var), state, kind, _READ_AS[self.form])
        return self

    @property
    def _base(self) -> float:
        """The base of the logs: scanpy's, unless they are our own."""
        return (self.depths is None and self.adata.uns.get("log1p", {}).get("base")) or np.e

    def _unscaled(self) -> Self:
        """``sc.pp.scale`` notes each gene's mean and std. If values were also regressed out, those fail."""
        if not self.are_genes or not is_scaled(self.var) or (glance := _glance(self.matrix)).min() >= 0:
            return self
        restored = unscaled(glance, self.var["mean"].to_numpy(), self.var["std"].to_numpy())
        return replace(self, form="z-scores") if restored.min() >= 0 else self._counts_layer() or self

    def _counts_layer(self) -> Self | None:
        if keys.COUNTS not in self.adata.layers:
            return None
        layer = self._of(self.adata, stored_matrix(self.adata, keys.COUNTS), keys.COUNTS)
        return layer if layer.form == "counts" else None

    def _unaligned(self) -> Self:
        """Undo the alignment, but not a scaling that followed it."""
        adata, steps = self.adata, steps_done(self.adata)
        step = steps.get("align_genes") or steps["align"]
        if (needed := step["batch_key"] if "offsets" in step else keys.UNALIGNED) not in (
            adata.obs if "offsets" in step else adata.layers
        ):
            logger.warning(
                "adata has lost %r, so the aligned values stand in for the measured ones. The alignment may "
                "have erased or made differences between samples.",
                needed,
            )
            return self
        low, width = (0, 1) if step["after_scale"] or self.from_raw else _scaling(adata, steps)
        if "offsets" not in step:
            matrix = (dense(stored_matrix(adata, keys.UNALIGNED)) - low) / width
            return replace(self, matrix=matrix, is_aligned=False)
        table = pd.DataFrame(step["offsets"], step["markers"], step["batches"])
        batches = read_labels(adata, step["batch_key"])
        table = table[~table.index.duplicated()].reindex(self.var.index, columns=[*batches.categories, None])
        matrix = (table.fillna(0).to_numpy(np.float32).T / width)[batches.codes] + self.matrix
        matrix[np.abs(matrix) < ROUNDING] = 0
        return replace(self, matrix=matrix, is_aligned=False)


def holds_genes(adata: AnnData, glance: Floats) -> bool:
    """Tell genes from a panel, by some rows of their values. Genes are many, or else RNA's counts."""
    files = adata.uns.get(keys.FILES, {}).get("files")
    if glance.shape[1] > MAX_PANEL:
        return files is None or not files["format"].astype(str).str.startswith("FCS").any()
    if not glance.size or not looks_like_counts(glance):
        return False
    if files is not None:
        return bool((files["instrument"] == RNA).all())
    return not record_lost(adata) and lacks_signs_of_cytometry(var_channels(adata))


def aligned_batches(adata: AnnData) -> str | None:
    """Name the column of batches that were aligned without anchors, and so differ in the measured values."""
    steps = steps_done(adata)
    step = steps.get("align_genes") or steps.get("align")
    return None if step is None or "moves" in step else str(step["batch_key"])


def _form(adata: AnnData, glance: Floats) -> Form:
    if are_counts(glance):
        return "counts"
    # A table of other amounts has a verdict of its own, in the record of its file.
    if keys.FILES in adata.uns or not glance.min() >= 0 or not glance.any():
        return "values"
    too_large = glance.max() > max(_LARGEST_LOG, _WIDEST_LOG_RATIO * np.median(glance[glance > 0]))
    sums = glance.sum(axis=1)
    normalised = len(sums) > 1 and np.allclose(sums, sums[0], rtol=ROUNDING) and np.ptp(glance, axis=0).any()
    return "unlogged" if too_large or normalised else "values"


def _scaling(adata: AnnData, steps: Steps) -> tuple[Floats | int, Floats | int]:
    """Give what ``tf.pp.scale`` or ``sc.pp.scale`` subtracted from ``X``, and what it divided by."""
    if "scale" in steps:
        ends = pd.DataFrame({end: steps["scale"][end] for end in ("low", "high")}, steps["scale"]["markers"])
        low, high = ends.reindex(adata.var_names).fillna({"low": 0, "high": 1}).to_numpy(np.float32).T
        return low, np.where(high > low, high - low, 1)
    if is_scaled(adata.var):
        return adata.var["mean"].to_numpy(np.float32), adata.var["std"].to_numpy(np.float32)
    return 0, 1


def is_scaled(var: pd.DataFrame) -> bool:
    """Tell whether ``sc.pp.scale`` has left its columns."""
    return {"mean", "std"} <= set(var)


def _has_raw_genes(adata: AnnData) -> bool:
    """Pass over a panel's ``raw``, which may be untransformed, and one whose genes were renamed since."""
    if adata.raw is None or len(names := adata.raw.var_names) <= MAX_PANEL:
        return False
    return names.equals(adata.var_names) or (names.is_unique and bool(adata.var_names.isin(names).all()))


def _glance(matrix: Any) -> Floats:
    return dense(matrix[:: max(1, matrix.shape[0] // _CELLS_GLANCED_AT)])


@dataclass(frozen=True)
class Source:
    """Where in an AnnData the coordinates of the cells are."""

    layer: str | None = None
    use_rep: str | None = None
    markers: tuple[str, ...] | None = None
    n_pcs: int | None = None  # the first columns of `use_rep`
    background: tuple[str, ...] = ()  # what `markers` would include, if it held a signal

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

    def inputs(self, features: Features, obs: Sequence[str | None] = ()) -> Inputs:
        """Name the coordinates that a tool read here, and those of the `obs` columns that it was given."""
        columns = [key for key in obs if key]
        if self.use_rep is not None:
            return Inputs(obs=columns, obsm=[self.use_rep])
        return Inputs(self.layer or "", features.names, columns)

    def to_uns(self) -> dict[str, Any]:
        """Write the fields that are set, in types that h5ad can hold."""
        markers = None if self.markers is None else list(self.markers)
        fields = {"layer": self.layer, "use_rep": self.use_rep, "markers": markers, "n_pcs": self.n_pcs}
        fields["background"] = list(self.background) or None
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def from_uns(cls, stored: Mapping[str, Any]) -> Self:
        """Read what :meth:`to_uns` wrote."""
        named = cls.of(stored.get("layer"), stored.get("use_rep"), stored.get("markers"), stored.get("n_pcs"))
        return replace(named, background=tuple(map(str, stored.get("background", ()))))


def marker_roles(adata: AnnData) -> list[str]:
    """Read each marker's role. Without a column of roles, all are markers of type."""
    roles = list(map(str, adata.var.get(keys.ROLE, [])))
    # Other tools' columns of this name hold other things.
    return roles if TYPE in roles else [TYPE] * adata.n_vars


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
    values = Values.stored(adata, source.layer)
    features = values.features(source.markers)
    if values.form == "values":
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
