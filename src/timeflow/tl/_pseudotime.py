"""Order cells by their paths from a root."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.access.cells import FORMS, Cells, select_cells
from timeflow.access.fitted import is_current, origin_record, read_cells, recorded_source
from timeflow.access.graphs import stored_graph
from timeflow.access.inputs import Features, Source
from timeflow.access.outputs import Results, store, writable
from timeflow.core.arrays import Floats, Ints, Seed
from timeflow.core.graph.bridges import bridge
from timeflow.core.graph.cells import CellGraph, given_neighbors, nearest_neighbors
from timeflow.core.graph.graph import Graph
from timeflow.core.paths.consensus import consensus_ordering
from timeflow.core.paths.ordering import step_lengths
from timeflow.core.paths.paper import paper_ordering
from timeflow.core.paths.tree import Tree
from timeflow.core.rows import distinct_rows
from timeflow.progress import logged, logger
from timeflow.tl._auto_root import automatic_root
from timeflow.tl._density import FLOWS, density_results, fit, given_density

if TYPE_CHECKING:
    import torch

MAX_NEIGHBORS = 200
MAX_LINKS = 1_000_000_000  # Listed from both ends, they must fit 32-bit indices.


def pseudotime(
    adata: AnnData,
    root: Cells | None = None,
    *,
    method: Literal["consensus", "paper"] = "consensus",
    weights: Literal["density", "euclidean"] = "density",
    n_neighbors: int | None = None,
    neighbors_key: str | None = None,
    density_key: str | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    markers: str | Iterable[str] | None = None,
    key_added: str = keys.TIMEFLOW,
    rng: Seed = 0,
    device: "str | torch.device" = "cpu",
    copy: bool = False,
) -> AnnData | None:
    """Order cells by the length of their density-driven paths from a root.

    Parameters
    ----------
    adata
        Cells with transformed markers, or with principal components in `use_rep`.
    root
        Where time starts: a cell's name, a position, a list of either, a boolean mask, a value in
        ``obs`` such as ``{"stage": "HSC"}``, or a signature such as ``{"CD34": "high", "CD38": "low"}``.
        ``"auto"`` looks for capture times, stem markers or transcriptional diversity, and raises an
        error that lists candidates if the evidence is weak. By default ``uns["iroot"]``.
    method
        ``"consensus"`` averages many path trees through denoised cells. ``"paper"`` is the single
        tree of Liarou et al. (2025).
    weights
        ``"euclidean"`` leaves the density out.
    n_neighbors
        How many other cells each cell is linked to. By default 15 (fewer below 300 cells),
        or 5 for ``"paper"``.
    neighbors_key
        Take the links from a stored graph instead: ``"neighbors"`` is scanpy's.
    density_key
        An ``obs`` column of log densities. By default the result of :func:`density` is used, and
        computed if it is missing or if cells have been dropped since.
    layer, use_rep, markers
        The input, as in :func:`density`. By default the input that it used, or else ``X``.
    key_added
        The prefix of the slots written.
    rng
        A seed or generator for the density. Nothing else is random.
    device
        The torch device on which the density is fitted.
    copy
        Return a changed copy, instead of changing `adata`.

    Returns
    -------
    ``None``, or the copy, with:

    ``obs["timeflow_pseudotime"]``
        From 0 at the roots to 1. Equal cells get equal times.
    ``obs["timeflow_pseudotime_sd"]``
        The uncertainty on that scale. It is NaN for ``"paper"``, which has one tree.
    ``obs["timeflow_path_length"]``
        The time before scaling, in the units of the input.
    ``obs["timeflow_bridged"]``
        Whether the graph had to be bridged for the root to reach the cell.
    ``obs["timeflow_origin"]``
        The root that names the cell's trajectory. It differs only between disconnected trajectories.
    ``obsp["timeflow_distances"]``, ``obsp["timeflow_connectivities"]``
        The neighbour graph, for scanpy's ``neighbors_key="timeflow"``.
    ``obsp["timeflow_tree"]``, ``obsp["timeflow_weights"]``
        A shortest-path tree, with each step's length at [parent, child], and the edge costs behind it.
    ``uns["timeflow"]``
        The settings, the names of the ``"roots"`` and ``"n_bridged"``. With ``root="auto"``,
        ``"auto_root"`` holds the evidence and the runners-up.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000)
    >>> tf.tl.pseudotime(adata, root={"CD34": "high", "CD38": "low"})
    >>> bool(adata.obs["timeflow_pseudotime"].corr(adata.obs["true_time"]) > 0.9)
    True
    """
    _check_settings(method, weights, n_neighbors, neighbors_key, density_key)
    slots = keys.Keys(key_added)
    with logged("pseudotime") as written:
        links, graph_source = (
            (None, Source()) if neighbors_key is None else stored_graph(adata, neighbors_key)
        )
        source = Source.of(layer, use_rep, markers)
        density_slots = _density_slots(adata, slots, source)
        if source == Source():
            fitted = density_slots.density in adata.uns
            source = recorded_source(adata.uns[density_slots.density]) if fitted else graph_source
        features = read_cells(adata, source)
        automatic = isinstance(root, str) and root == "auto" and root not in adata.obs_names
        roots = None if automatic else _roots(adata, root, features, source)

        log_density: Floats | None = None
        new_density: Results = {}
        if density_key is not None:
            log_density = given_density(adata, density_key)
        elif weights == "density":
            log_density, new_density = _density(adata, density_slots, source, features, rng, device)

        cells = _cell_graph(features.values, links, n_neighbors, method)
        evidence: dict[str, Any] = {}
        if roots is None:
            roots, evidence["auto_root"] = automatic_root(adata, cells, source.layer)
        results = _order(cells, log_density, roots, method, adata.obs_names, slots)
        n_bridged = int(results["obs"][slots.bridged].sum())
        if n_bridged:
            logger.warning(
                "%s cells were not connected to the root. They were bridged, and are flagged in obs[%r].",
                f"{n_bridged:,}",
                slots.bridged,
            )
        listed = round(cells.distances.nnz / len(cells.points))
        record = (
            origin_record(source, features)
            | evidence
            | {
                "method": method,
                "weights": weights,
                "roots": adata.obs_names[roots].to_numpy(dtype=object),
                "n_bridged": n_bridged,
                "connectivities_key": slots.connectivities,
                "distances_key": slots.distances,
                "params": {"n_neighbors": listed, "method": "gauss", "metric": "euclidean"}
                | ({"use_rep": source.use_rep} if source.use_rep else {}),
            }
        )
        adata = writable(adata, copy)
        _drop_outdated_lineages(adata, slots, results["obs"][slots.pseudotime])
        written += store(adata, new_density) + store(adata, {**results, "uns": {key_added: record}})
    return adata if copy else None


def _drop_outdated_lineages(adata: AnnData, slots: keys.Keys, time: Floats) -> None:
    """Keep trends and plots from going by the branches of another ordering."""
    if slots.lineages in adata.uns and not np.array_equal(adata.obs.get(slots.pseudotime), time):
        del adata.uns[slots.lineages]
        adata.obs.drop(columns=[slots.lineage, slots.weakly_attached], errors="ignore", inplace=True)
        for key in (slots.fate_probabilities, slots.branch_masks):
            adata.obsm.pop(key, None)
        logger.warning("The lineages belonged to the former pseudotime. Run tf.tl.lineages again.")


def _check_settings(
    method: str, weights: str, n_neighbors: int | None, neighbors_key: str | None, density_key: str | None
) -> None:
    if method not in ("consensus", "paper"):
        raise ValueError(f'method must be "consensus" or "paper", not {method!r}.')
    if weights not in ("density", "euclidean"):
        raise ValueError(f'weights must be "density" or "euclidean", not {weights!r}.')
    if weights == "euclidean" and density_key is not None:
        raise ValueError('weights="euclidean" uses no density, so leave out density_key=.')
    if n_neighbors is not None and neighbors_key is not None:
        raise ValueError(
            "A stored graph has its own neighbours. Give n_neighbors= or neighbors_key=, not both."
        )
    if n_neighbors is not None and n_neighbors not in range(1, MAX_NEIGHBORS + 1):
        raise ValueError(
            f"n_neighbors must be a whole number from 1 to {MAX_NEIGHBORS}, not {n_neighbors!r}."
        )


def _roots(adata: AnnData, root: Cells | None, features: Features, source: Source) -> Ints:
    root = adata.uns.get(keys.SCANPY_ROOT) if root is None else root
    if root is None:
        raise ValueError(f"Pseudotime needs a root. Pass root= as one of:\n{FORMS}")
    return select_cells(adata, root, features.values, source.layer, "root")


def _density_slots(adata: AnnData, slots: keys.Keys, source: Source) -> keys.Keys:
    """Choose this run's own density, unless it has none and the default one is for the same input."""
    default = keys.Keys()
    if slots.density in adata.uns or default.density not in adata.uns:
        return slots
    return default if source in (Source(), recorded_source(adata.uns[default.density])) else slots


def _density(
    adata: AnnData,
    slots: keys.Keys,
    source: Source,
    features: Features,
    rng: Seed,
    device: "str | torch.device",
) -> tuple[Floats, Results]:
    """Read the stored density if it is current, or fit one and also give the slots to write."""
    model = FLOWS[0]
    if slots.density in adata.uns and slots.log_density in adata.obs:
        record = adata.uns[slots.density]
        if is_current(record, features):
            return given_density(adata, slots.log_density), {}
        model = record["model"]
        if record["n_cells"] == adata.n_obs or model not in FLOWS:
            raise ValueError(
                f"The density in obs[{slots.log_density!r}] is stale: it belongs to other cells, markers or "
                "values. Run tf.tl.density again on this input, or pass another key_added=."
            )
    log_density, record = fit(features, model, None, np.random.default_rng(rng), device)
    return log_density, density_results(slots, log_density, record, source, features)


def _cell_graph(values: Floats, links: sparse.csr_matrix | None, k: int | None, method: str) -> CellGraph:
    distinct = distinct_rows(values)
    if links is not None:
        return given_neighbors(values, distinct, links)
    n_points = len(distinct.cells)
    if k is None:
        k = 5 if method == "paper" else int(np.clip(n_points // 20, 4, 15))
    if k >= n_points:
        raise ValueError(
            f"{n_points} distinct cells are too few for n_neighbors={k}. Choose a smaller number."
        )
    if k * n_points > MAX_LINKS:
        raise ValueError(f"The graph would have over {MAX_LINKS:,} links. Choose a smaller n_neighbors.")
    return nearest_neighbors(values, distinct, int(k))


def _order(
    cells: CellGraph, log_density: Floats | None, roots: Ints, method: str, names: pd.Index, slots: keys.Keys
) -> Results:
    point_of = cells.distinct.points
    root_points = np.unique(point_of[roots])
    if len(root_points) == len(cells.points):
        raise ValueError("Every cell is a root, so there is nothing to order. Choose fewer roots.")
    if log_density is not None:
        log_density = np.bincount(point_of, log_density) / np.bincount(point_of)
    neighbors = Graph.undirected(cells.distances)
    graph, bridged = bridge(neighbors, cells.points, root_points)
    if method == "paper":
        ordering = paper_ordering(graph, cells.points, log_density, root_points)
    else:
        ordering = consensus_ordering(graph, cells.points, cells.spacing(), log_density, root_points)

    component = graph.components[point_of]
    first_roots = roots[np.unique(component[roots], return_index=True)[1]]
    obs: dict[str, Any] = {
        slots.pseudotime: ordering.time[point_of],
        slots.pseudotime_sd: ordering.sd[point_of],
        slots.path_length: ordering.length[point_of],
        slots.bridged: bridged[point_of],
        slots.origin: pd.Categorical(names[first_roots])[component],
    }
    obsp = {
        slots.connectivities: cells.connectivities(neighbors),
        slots.distances: cells.between_cells(cells.distances),
        slots.weights: cells.between_cells(graph.matrix(ordering.costs), symmetric=True),
        slots.tree: _tree_matrix(cells, ordering.tree),
    }
    return {"obs": obs, "obsp": obsp}


def _tree_matrix(cells: CellGraph, tree: Tree) -> sparse.csr_matrix:
    has_parent = tree.parents != np.arange(len(tree.parents))
    entries = step_lengths(tree, cells.points)[has_parent], tree.parents[has_parent]
    to_parent = sparse.csr_array((*entries, np.r_[0, np.cumsum(has_parent)]), (len(has_parent),) * 2)
    return cells.between_cells(to_parent).T.tocsr()
