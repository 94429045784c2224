"""Neighbour graphs in scanpy's layout."""

from typing import Any

from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.access.components import SCANPY_PCS
from timeflow.access.inputs import Source, entry
from timeflow.access.records import find_record, require_fresh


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
    # scanpy notes no input where it took the components by default. Our own graphs have a record.
    named = "use_rep" in params or "layer" in params or params.get("n_pcs") == 0
    by_default = not named and find_record(adata, neighbors_key) is None
    if by_default and adata.n_vars > SCANPY_PCS and keys.PCA in adata.obsm:
        params = {**params, "use_rep": keys.PCA}
    return distances, Source.from_uns(params)


def graph_entry(slots: keys.Keys, n_neighbors: int, source: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    """Give the entries and the ``params`` by which scanpy knows a graph."""
    params = {"n_neighbors": n_neighbors, "method": "gauss", "metric": "euclidean"} | source.to_uns()
    return {"connectivities_key": slots.connectivities, "distances_key": slots.distances}, params
