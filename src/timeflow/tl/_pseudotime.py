"""Order cells by their paths from a root."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from anndata import AnnData

from timeflow import keys
from timeflow.batches.comparable import require_comparable
from timeflow.cytometry.background import signal_space
from timeflow.cytometry.cleaning.step import require_clean
from timeflow.data.checksums import has_slot
from timeflow.data.ignored_genes import Ignored, cycle_doubts, space_without
from timeflow.data.records import Record, Result, Slots, find_record, is_current, merged
from timeflow.data.slots import column_names, require_cells
from timeflow.data.space import Space, graph_entry, named_source, stored_graph
from timeflow.data.values import Features, Source
from timeflow.graph.structure import has_structure
from timeflow.numerics.arrays import Floats, Ints, Seed
from timeflow.numerics.outliers import clip_outliers
from timeflow.numerics.rows import fingerprint
from timeflow.numerics.threads import one_blas_thread
from timeflow.ordering.auto_root import automatic_root
from timeflow.ordering.guides import (
    KnownLineage,
    Milestones,
    guide_slots,
    guided_times,
    on_side_arms,
    read_milestones,
    stored_slots,
    unguided_times,
)
from timeflow.ordering.paths.methods import METHODS
from timeflow.ordering.paths.results import cell_graph, order_cells, ordering_doubts
from timeflow.ordering.tree.results import checked_names
from timeflow.progress import logged
from timeflow.selection.cells import FORMS, Cells, by_names, select_cells
from timeflow.tl._density import automatic_density, chosen_density, given_density, stored_density

if TYPE_CHECKING:
    import torch

MAX_NEIGHBORS = 200
_UNGUIDED = ("has_trajectory", "density", "forest", "trajectory")


def pseudotime(
    adata: AnnData,
    root: Cells | None = None,
    *,
    milestones: Milestones | None = None,
    loop: bool = False,
    method: Literal["consensus", "paper"] = "consensus",
    weights: Literal["density", "euclidean"] = "density",
    n_neighbors: int | None = None,
    neighbors_key: str | None = None,
    density_key: str | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    markers: str | Iterable[str] | None = None,
    ignore: Ignored = None,
    gene_symbols: str | None = None,
    check_input: bool = True,
    key_added: str = keys.TIMEFLOW,
    rng: Seed = 0,
    device: "str | torch.device" = "cpu",
    copy: bool = False,
) -> AnnData | None:
    """Order cells by the length of their density-driven paths from a root.

    Parameters
    ----------
    adata
        Cells with transformed markers, or with genes. Counts are normalised by depth, and logged.
    root
        Where time starts: a cell's name, a position, a list of either, a boolean mask, a value in
        ``obs`` such as ``{"stage": "HSC"}``, or a signature such as ``{"CD34": "high", "CD38": "low"}``.
        ``"auto"`` looks for capture times, stem markers or transcriptional diversity, and raises an
        error that lists candidates if the evidence is weak. By default ``uns["iroot"]``.
    milestones
        Stages that you know a lineage to pass after the root, from early to late, each in any form that
        `root` takes. A signature names all the cells that match it. The last stage is the lineage's end.
        Give a list, or one for each lineage by name, as in
        ``{"B": ["CD10 high", "CD20 high"]}``. The times and :func:`lineages` follow them. A few of their
        cells may be wrong, and a milestone that the values contradict is doubted.
    loop
        Go once round a cycle that starts at the root. `milestones` then only set the direction.
    method
        ``"consensus"`` averages the shortest paths and a random walk through denoised cells, and refines the
        times on a smooth curve for each lineage. ``"paper"`` is the single tree of Liarou et al. (2025),
        whose edges cost their change in log density. Without a result of :func:`density`, it trains the
        default flow, which is smaller than theirs. For that, first run ``density(adata, model="paper")``.
    weights
        ``"euclidean"`` leaves the density out.
    n_neighbors
        How many other cells each cell is linked to. By default 15 (fewer below 300 cells),
        or 5 for ``"paper"``.
    neighbors_key
        Take the links from a stored graph instead: ``"neighbors"`` is scanpy's.
    density_key
        An ``obs`` column of log densities. By default the result of :func:`density` is used, and
        refused if the values have changed since. Without one, ``"consensus"`` takes the density from the
        spacing of each cell's neighbours, and trains nothing.
    layer, use_rep, n_pcs, markers
        The input, as in :func:`density`. By default that of a density which you fitted, or of the graph in
        `neighbors_key`. :func:`timeflow.get.markers` shows what steered, and what was background.
    ignore
        ``"cell cycle"`` keeps the cycle from steering, in human or mouse cells. Or list the genes of any
        programme. These, and the genes that rise with their mean, are left out of new principal components,
        from which the rest of the programme's effect is subtracted. A `use_rep` gets only the second step.
        The genes are flagged in ``var["timeflow_ignored"]``, and still get trends and tests.
    gene_symbols
        The ``var`` column in which to look up the genes of `markers`, of `ignore` and of a signature.
    check_input
        Whether to stop if a few markers dwarf the others, or if staining alone parts the samples in
        ``obs["batch"]``, ``obs["sample"]`` or the files, or if uncleaned events show beads or dead cells.
    key_added
        The prefix of the slots written.
    rng
        A seed or generator for the flow that ``"paper"`` trains. Nothing else is random.
    device
        The torch device on which that flow is trained.
    copy
        Return a changed copy, instead of changing `adata`.

    Returns
    -------
    ``None``, or the copy, with:

    ``obs["timeflow_pseudotime"]``
        From 0 at the roots to 1. Equal cells get equal times.
    ``obs["timeflow_pseudotime_sd"]``
        Its standard deviation: the time is within 1.645 of these for about 90% of cells. It is NaN for
        ``"paper"``.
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
    ``obsm["timeflow_milestones"]``, ``obsm["timeflow_unguided"]``
        The cells of each milestone, which ``uns["timeflow"]["guides"]`` describes, and the unguided times.
    ``obs["timeflow_log_density"]``, ``uns["timeflow_density"]``
        The density, if the ordering had to estimate one. A later ordering estimates its own.
    ``uns["timeflow"]``
        The settings, the model of the ``"density"``, the names of the ``"roots"``, ``"n_bridged"``, and
        ``"has_trajectory"``, which is false if the cells look like noise. With ``root="auto"``,
        ``"auto_root"`` holds the evidence and the runners-up. ``"trajectory"`` holds the model that placed
        the cells, in unguided times: the curves' ``"mean"`` between ``"edges"``, and the ``"noise"``.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000)
    >>> tf.tl.pseudotime(adata, root={"CD34": "high", "CD38": "low"})
    >>> bool(adata.obs["timeflow_pseudotime"].corr(adata.obs["true_time"]) > 0.9)
    True
    """
    require_cells(adata)
    _check_settings(method, weights, n_neighbors, neighbors_key, density_key)
    if ignore is not None and neighbors_key is not None:
        raise ValueError("A stored graph cannot forget genes. Give ignore= or neighbors_key=, not both.")
    if method == "paper" and (milestones is not None or loop):
        raise ValueError('method="paper" takes no guides. Leave it out, or milestones= and loop=.')
    slots = keys.Keys(key_added)
    with logged("pseudotime"):
        if check_input:
            require_clean(adata)
        links, source = stored_graph(adata, neighbors_key)
        if named := named_source(layer, use_rep, by_names(adata, markers, gene_symbols), n_pcs):
            source = named
        if ignore is not None:
            ignore = column_names(ignore)
            space = space_without(adata, source, ignore, gene_symbols, slots)
        elif not named and (chosen := chosen_density(adata, slots)):
            space = signal_space(adata, chosen.source, as_given=True)
        else:
            space = signal_space(adata, source)
        source, features = space.source, space.features
        root = by_names(adata, root, gene_symbols) if isinstance(root, Mapping) else root
        doubts = require_comparable(adata, features) if check_input and source.use_rep is None else []
        roots = _roots(adata, root, features, source)
        known = read_milestones(adata, milestones, gene_symbols)
        _check_milestones(known, roots, loop)

        content: dict[str, Any] = {"method": method, "weights": weights, "features": features.names}
        log_density, estimated = None, []
        ordered: Slots
        if density_key is not None:
            log_density, content["density"] = given_density(adata, density_key), "given"
        elif weights == "density" and (stored := stored_density(adata, source, features, slots)):
            log_density, content["density"] = stored

        settings = (
            f"{weights} {n_neighbors} {None if log_density is None else fingerprint(log_density[:, None])}"
        )
        is_guided = links is None and (known or loop)
        if is_guided and roots is not None and (earlier := _reusable(adata, slots, space, roots, settings)):
            ordered, n_links = (
                stored_slots(adata, earlier, without=slots.milestones),
                earlier.params["n_neighbors"],
            )
            content = {name: earlier[name] for name in _UNGUIDED if name in earlier.entry} | content
        else:
            with one_blas_thread():
                cells = cell_graph(features.values, links, n_neighbors, METHODS[method])
                content["has_trajectory"] = has_structure(cells.points)
                if roots is None:
                    roots, content["auto_root"] = automatic_root(adata, cells, source.layer)
                if weights == "density" and log_density is None:
                    content["density"] = kind = METHODS[method].density
                    estimated.append(automatic_density(kind, cells, source, features, slots, rng, device))
                    log_density = estimated[0].slots["obs"][slots.log_density]
                is_noise = not content["has_trajectory"]
                ordered, model = order_cells(
                    cells, log_density, roots, method, is_noise, adata.obs_names, slots
                )
            content, n_links = {**content, **model}, round(cells.distances.nnz / len(cells.points))
        if method == "consensus" and links is None:
            content["made_from"] = _made_from(
                settings, features.values[roots], ordered["obs"][slots.pseudotime]
            )

        if known or loop:
            flags, described = guide_slots(known, adata.obs_names, slots.milestones)
            unguided, points = unguided_times(ordered["obs"], {}, slots), clip_outliers(features.values)
            aside = on_side_arms(ordered["obsm"], slots, adata.n_obs)
            trimmed = [lineage.trimmed(points) for lineage in known]
            guided = guided_times(
                unguided,
                ordered["obsp"][slots.weights],
                points,
                aside,
                trimmed,
                roots if loop else None,
                slots,
            )
            ordered, doubts = merged(ordered, guided.slots, flags), doubts + guided.doubts
            content |= described | {"loop": loop}

        graph, params = graph_entry(slots, n_links, source)
        content |= graph | {
            "roots": adata.obs_names[roots].to_numpy(dtype=object),
            "n_bridged": int(ordered["obs"][slots.bridged].sum()),
        }
        if isinstance(root, str) and root != adata.obs_names[roots[0]]:
            content["root"] = root
        doubts += [*space.doubts, *ordering_doubts(ordered["obs"], content["has_trajectory"], slots)]
        if ignore is not None:
            content["ignored"] = ignore
        elif not loop and source.use_rep != slots.space:
            doubts += cycle_doubts(adata, ordered["obs"][slots.pseudotime], source.layer, gene_symbols)
        inputs = source.inputs(features, [density_key])
        adata = space.store(
            adata,
            *estimated,
            Result("pseudotime", key_added, inputs, ordered, content, params, doubts),
            copy=copy,
        )
    return adata if copy else None


def _made_from(settings: str, roots: Floats, time: Floats) -> str:
    return f"{settings} {fingerprint(roots)} {fingerprint(time[:, None])}"


def _reusable(adata: AnnData, slots: keys.Keys, space: Space, roots: Ints, settings: str) -> Record | None:
    """Find a stored ordering that differs from the one asked for in nothing but its guides."""
    earlier = find_record(adata, slots.prefix)
    if (
        not earlier
        or "made_from" not in earlier.entry
        or not all(has_slot(adata, s) for s in earlier.outputs)
    ):
        return None
    time = unguided_times(adata.obs, adata.obsm, slots)[slots.pseudotime].to_numpy()
    is_alike = earlier["made_from"] == _made_from(settings, space.features.values[roots], time)
    return earlier if is_alike and earlier.source == space.source and is_current(adata, earlier) else None


def _check_settings(
    method: str, weights: str, n_neighbors: int | None, neighbors_key: str | None, density_key: str | None
) -> None:
    if method not in METHODS:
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


def _check_milestones(known: list[KnownLineage], roots: Ints | None, loop: bool) -> None:
    if loop and len(known) > 1:
        raise ValueError("A loop is one lineage. Give one list of milestones, or leave out loop=.")
    checked_names([lineage.name for lineage in known if lineage.name or len(known) > 1])
    for lineage in known:
        stages = [*([] if roots is None else [roots]), *lineage.stages]
        if len({cells.tobytes() for cells in stages}) < len(stages):
            raise ValueError(
                f"The milestones {f'of {lineage.name!r} ' * bool(lineage.name)}name the same cells twice, or "
                "the root. List each stage after the root once."
            )


def _roots(adata: AnnData, root: Cells | None, features: Features, source: Source) -> Ints | None:
    """Find the roots, unless they are to be chosen on the graph."""
    if isinstance(root, str) and root == "auto" and root not in adata.obs_names:
        return None
    root = adata.uns.get(keys.SCANPY_ROOT) if root is None else root
    if root is None:
        raise ValueError(f'Pseudotime needs a root. Pass root= as "auto", or one of:\n{FORMS}')
    return select_cells(adata, root, features.values, source.layer, "root")
