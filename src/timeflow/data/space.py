"""Choose the space in which cells are compared: a panel as it is, and genes by their principal components."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.data.doubts import Doubt
from timeflow.data.records import Result, Slots, find_record, require_fresh, store, writable, write
from timeflow.data.slots import entry, require_cells
from timeflow.data.values import MAX_FEATURES, Features, Source, Values, finite, read_cells
from timeflow.numerics.arrays import Mask
from timeflow.numerics.pca import signal_rank
from timeflow.panel.matching import MAX_PANEL
from timeflow.progress import logger

SCANPY_PCS = 50  # scanpy computes this many, and uses them if there are more features than this.
VARIABLE_GENES = 2_000


@dataclass(frozen=True)
class Space:
    """The coordinates of the cells, and scanpy's `slots` if its components had to be computed for them."""

    source: Source
    features: Features
    slots: Slots = field(default_factory=dict)
    doubts: list[Doubt] = field(default_factory=list)

    def store(self, adata: AnnData, *results: Result, copy: bool) -> AnnData:
        """Store results of these coordinates. New components stay, as after ``sc.pp.neighbors``."""
        adata = writable(adata, copy)
        write(adata, self.slots)
        return store(adata, *results, copy=False)


def named_source(
    layer: str | None, use_rep: str | None, markers: str | Iterable[str] | None, n_pcs: int | None
) -> Source | None:
    """Check a tool's arguments. None if they name no input. As in scanpy, ``n_pcs=0`` means ``X``."""
    if n_pcs is not None and (not isinstance(n_pcs, int | np.integer) or n_pcs < 0):
        raise ValueError(f"n_pcs must be a whole number, or 0 for no components, not {n_pcs!r}.")
    if n_pcs and (layer is not None or markers is not None or use_rep == "X"):
        raise ValueError('n_pcs= takes principal components, so leave out layer=, markers= and use_rep="X".')
    if layer is None and use_rep is None and markers is None and n_pcs is None:
        return None
    return Source.of(layer, use_rep or (keys.PCA if n_pcs else None), markers, n_pcs)


def read_space(adata: AnnData, source: Source | None) -> Space:
    """Read the `source`. By default that is ``X`` for a panel.

    For genes it is the space of scanpy's neighbour graph, or else the components that carry signal.
    """
    require_cells(adata)
    stored, source = keys.PCA in adata.obsm, source or default_source(adata)
    if source is not None and (stored or source.use_rep != keys.PCA or not source.n_pcs):
        source = source.steering(adata)
        logger.info(
            "Cells are compared in %s.",
            f"obsm[{source.use_rep!r}]" if source.use_rep else source.layer or "X",
        )
        return Space(source, read_cells(adata, source))

    if not stored:
        logger.warning("There are no principal components in obsm[%r], so scanpy computes them.", keys.PCA)
    holder = adata if stored else with_components(adata, source.n_pcs if source else None)
    source = source or Source(use_rep=keys.PCA, n_pcs=n_with_signal(holder))
    logger.info("Cells are compared in %s principal components.", source.n_pcs)
    slots = {"obsm": holder.obsm, "varm": holder.varm, "uns": holder.uns}
    return Space(source, read_cells(holder, source), {} if stored else slots)


def default_source(adata: AnnData) -> Source | None:
    """Give None for the principal components that carry signal."""
    # Few genes look like a panel once they are logged, but scanpy's steps show that they are none.
    by_scanpy = keys.FILES not in adata.uns and (
        "log1p" in adata.uns or (adata.n_vars > SCANPY_PCS and keys.PCA in adata.obsm)
    )
    if adata.n_vars <= MAX_PANEL and not by_scanpy:
        return Source()
    if keys.SCANPY_GRAPH in adata.uns and find_record(adata, keys.SCANPY_GRAPH) is None:
        graph = _graph_source(adata, keys.SCANPY_GRAPH)
        # A graph outlives its embedding, and one on components then looks like one on X.
        on_x = adata.uns[keys.SCANPY_GRAPH].get("params", {}).get("use_rep") == "X" or graph.layer
        is_there = graph.use_rep in adata.obsm or (on_x and adata.n_vars <= MAX_FEATURES)
        if is_there and (graph.use_rep != keys.PCA or graph.n_pcs):
            return graph
    reduced = adata.n_vars > (SCANPY_PCS if keys.PCA in adata.obsm else MAX_PANEL)
    return None if reduced else Source()


def n_with_signal(adata: AnnData) -> int:
    """Go by what ``sc.pp.pca`` noted of the stored components. Without that, all count."""
    n_stored, noted = adata.obsm[keys.PCA].shape[1], adata.uns.get("pca", {})
    if len(noted.get("variance_ratio", ())) != n_stored:
        return n_stored
    n_genes = np.any(adata.varm["PCs"], axis=1).sum() if "PCs" in adata.varm else adata.n_vars
    return signal_rank(np.asarray(noted["variance_ratio"]), adata.n_obs, int(n_genes))


def with_components(adata: AnnData, n_pcs: int | None, among: Mask | None = None) -> AnnData:
    """Run scanpy's PCA beside `adata`, on its highly variable genes, or on those of them `among` some."""
    import scanpy as sc

    values = Values.stored(adata)
    values.require_log_scale()
    matrix = values.logs()
    finite((np.ones(adata.n_obs, np.float32) @ matrix)[None], list(adata.var_names))
    if matrix.min() == matrix.max():
        raise ValueError("No gene varies in adata.X, so the cells cannot be ordered. Check the matrix.")
    holder = AnnData(matrix)
    if "highly_variable" in adata.var:
        holder.var["highly_variable"] = adata.var["highly_variable"].to_numpy()
    elif adata.n_vars > VARIABLE_GENES and matrix.min() >= 0:
        sc.pp.highly_variable_genes(holder, n_top_genes=VARIABLE_GENES)
    if among is not None:
        holder.var["highly_variable"] = among & holder.var.get("highly_variable", True)
    n_genes = holder.var["highly_variable"].sum() if "highly_variable" in holder.var else adata.n_vars
    if n_genes < 2:
        raise ValueError("Fewer than two genes are left to steer. Flag more in var['highly_variable'].")
    sc.pp.pca(holder, n_comps=min(max(n_pcs or 0, SCANPY_PCS), adata.n_obs - 1, n_genes - 1))
    return AnnData(
        obs=holder.obs, var=holder.var, obsm=holder.obsm, varm=holder.varm, uns={"pca": holder.uns["pca"]}
    )


def stored_graph(adata: AnnData, neighbors_key: str | None) -> tuple[sparse.csr_matrix | None, Source | None]:
    """Read a graph's distances, and the input that it was built on as far as that is recorded."""
    if neighbors_key is None:
        return None, None
    if neighbors_key not in adata.uns:
        raise KeyError(
            f"adata.uns has no graph {neighbors_key!r}. Run sc.pp.neighbors, or leave out neighbors_key=."
        )
    require_fresh(adata, ("uns", neighbors_key))
    record = adata.uns[neighbors_key]
    distances = sparse.csr_matrix(entry(adata.obsp, record.get("distances_key", "distances"), "obsp"))
    params = record.get("params", {})
    # Equal cells leave a few rows short. Subsetting leaves many.
    if distances.nnz < max(1, 0.95 * adata.n_obs * (params.get("n_neighbors", 0) - 1)):
        raise ValueError(
            f"The graph {neighbors_key!r} is stale: many neighbours are missing, as after subsetting. "
            "Run sc.pp.neighbors again, or leave out neighbors_key=."
        )
    return distances, _graph_source(adata, neighbors_key)


def _graph_source(adata: AnnData, key: str) -> Source:
    params = adata.uns[key].get("params", {})
    # scanpy notes no input where it took the components by default. Our own graphs have a record.
    named = "use_rep" in params or "layer" in params or params.get("n_pcs") == 0
    if not named and find_record(adata, key) is None and adata.n_vars > SCANPY_PCS and keys.PCA in adata.obsm:
        params = {**params, "use_rep": keys.PCA}
    return Source.from_uns(params)


def graph_entry(slots: keys.Keys, n_neighbors: int, source: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    """Give the entries and the ``params`` by which scanpy knows a graph."""
    params = {"n_neighbors": n_neighbors, "method": "gauss", "metric": "euclidean"} | source.to_uns()
    return {"connectivities_key": slots.connectivities, "distances_key": slots.distances}, params
