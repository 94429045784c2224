"""Split an ordering into lineages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.cytometry.background import above_noise
from timeflow.data.design import read_labels
from timeflow.data.doubts import doubt_table
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.records import Record, Result, merged, read_current, read_record, store
from timeflow.data.slots import entry
from timeflow.data.values import Features, Source, Values, read_features
from timeflow.graph.graph import Graph
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.outliers import clip_outliers
from timeflow.ordering.guides import (
    KnownLineage,
    guide_slots,
    guided_times,
    on_side_arms,
    renewed_ordering,
    stored_guides,
    unguided_times,
    with_terminals,
)
from timeflow.ordering.milestones import Lines
from timeflow.ordering.roots import without_strays
from timeflow.ordering.tree.fates import Fates, Verdict, find_lineages, of_loop
from timeflow.ordering.tree.forest import Forest
from timeflow.ordering.tree.links import Markers, weigh_links
from timeflow.ordering.tree.results import (
    check_count,
    checked_names,
    lineage_result,
    read_guides,
    require_count,
    with_evidence,
)
from timeflow.ordering.tree.states import StateGraph, States
from timeflow.panel.markers import marker_names
from timeflow.panel.matching import suggest
from timeflow.progress import logged
from timeflow.selection.cells import Cells

MAX_GROUPS = 200
_CLUSTERED = 0.2  # Cohen's kappa between the labels of neighbours, up to which agreement is called slight.


def lineages(
    adata: AnnData,
    terminals: Mapping[str, Cells] | Sequence[Cells] | Cells | None = None,
    *,
    n_lineages: int | None = None,
    groups: str | None = None,
    via: Mapping[str, Cells] | None = None,
    avoid: Mapping[str, Cells] | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    key_added: str = keys.TIMEFLOW,
    copy: bool = False,
) -> AnnData | None:
    """Find the terminal states, the tree that leads to them, and each cell's fate.

    Trees are grown on 30 resamples of the cells, and the result is what most of them agree on. The share
    that has a branch is its support. The same call always gives the same result.

    With `terminals`, `via` or `avoid`, the times follow these too, unless they are of ``method="paper"``.
    Each call replaces the guides of the last one, and the milestones stay.

    Parameters
    ----------
    adata
        Cells that :func:`pseudotime` has ordered. The lineages of its ``milestones=`` keep their names, and
        other branches are still found.
    terminals
        The terminal states, if you know them, each in any form that ``root=`` takes: a list of them, or a
        mapping from their names, such as ``{"B": {"CD20": "high"}, "Mono": "cell_9"}``.
        ``{"stage": ["B", "Mono"]}`` gives one for each label. By default they are found.
    n_lineages
        Find this many lineages, the most prominent ones, instead of as many as the data support. The cells
        on a branch that is left out get no lineage.
    groups
        An ``obs`` column of clusters, such as ``"leiden"``, in which the lineages then end.
    via, avoid
        Cells that a lineage must pass, or must not pass, by its name in `terminals` or the milestones:
        ``via={"B": {"stage": "Pre-B"}}``.
    use_raw
        Name the lineages after the genes in ``raw``. As in scanpy, that is the default if there is one.
    gene_symbols
        The ``var`` column in which to look up the genes of conditions, and by which lineages are named.
    key_added
        The prefix of the slots written, and of the ordering that is split.
    copy
        Return a changed copy, instead of changing `adata`.

    Returns
    -------
    ``None``, or the copy, with:

    ``obs["timeflow_lineage"]``
        The lineage, by default named after its markers, or ``"shared"`` before the cell's last branch
        point. It is missing for cells on the way to none of the terminal states.
    ``obs["timeflow_weakly_attached"]``
        Whether the cell is in a population that hardly touches the root's descendants. Such a
        population gets lineages of its own, and its pseudotime says little about its maturity.
    ``obs["timeflow_doubted"]``
        Whether the cell lies on a stretch that :func:`timeflow.get.doubts` lists.
    ``obs["timeflow_fate_entropy"]``
        The entropy of the cell's fates: 0 if it is committed, and log *n* if *n* are equally open.
    ``obsm["timeflow_fate_probabilities"]``
        Cells × lineages. Rows sum to 1.
    ``obsm["timeflow_branch_masks"]``
        Cells × lineages: whether the cell lies on the way to that terminal state.
    ``uns["timeflow_lineages"]``
        The lineages and the tree, each branch with its ``support`` from 0 to 1. Read them with
        :func:`timeflow.get.lineages` and :func:`timeflow.get.tree`, and the evidence for each link with
        :func:`timeflow.get.links`.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(5_000, n_lineages=2)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> adata.obsm["timeflow_fate_probabilities"].shape
    (5000, 2)
    """
    check_count(n_lineages, terminals)
    slots = keys.Keys(key_added)
    with logged("lineages"):
        ordering = read_current(adata, slots.prefix, "pseudotime")
        features = read_features(adata, ordering.source)
        graph, values = _stored_graph(adata, slots), clip_outliers(features.values)
        guides = _read_guides(
            adata, ordering, features, values, (terminals, via, avoid), n_lineages, gene_symbols
        )
        time, is_loop = guides.time, bool(ordering.entry.get("loop"))
        clusters = None if groups is None else _read_groups(adata, groups, graph)
        forest, verdict = _forest(adata, ordering, graph, values, clusters)
        known, grown_on = [own.guide for own in guides.known], forest.time
        if verdict and not (is_loop or known or n_lineages):
            forest.time = forest.states.means(time)
            verdict = verdict.retimed(grown_on, forest.time)
        elif is_loop:
            forest.time = forest.states.means(time)
            verdict, known = of_loop(forest.time), []
        else:
            verdict = find_lineages(
                forest,
                n_lineages=n_lineages,
                groups=clusters,
                guides=known,
                guided_time=time,
                others=terminals is None,
                is_noise=not ordering.entry.get("has_trajectory", True),
            )
        fates = Fates.of(forest.cells, verdict, known, guides.lines)
        require_count(n_lineages, fates.topology.n_lineages)

        levels, markers = _levels(adata, ordering.source, features, forest.states, use_raw, gene_symbols)
        levels, positive, markers = above_noise(adata, ordering.source.layer, levels, markers)
        names = [own.name for own in guides.known] + [""] * (fates.topology.n_lineages - len(guides.known))
        if not all(names):
            first = levels[forest.states.of_cell[time.argmin()]]
            found = marker_names(fates.ends.T @ levels, first, markers, positive)
            names = [name or by_markers for name, by_markers in zip(names, found, strict=True)]
        tips = [np.flatnonzero(forest.states.of_cell == tip) for tip in fates.ends.argmax(axis=0)]
        result = lineage_result(
            adata, time, slots, fates, tips, names, {"n_lineages": n_lineages, "groups": groups}
        )
        flags, described = guide_slots(guides.given, adata.obs_names, slots.guides)
        result = replace(result, slots=merged(result.slots, flags), content={**result.content, **described})

        settled = [[np.flatnonzero(time == 0), own.avoid, *own.stages] for own in guides.known]
        evidence = weigh_links(
            forest, fates, time, checked_names(names), Markers(levels, markers), settled, loop=is_loop
        )
        adata = store(adata, *guides.renewed, with_evidence(result, slots, fates, time, evidence), copy=copy)
    return adata if copy else None


class _Guides(NamedTuple):
    """The lineages that this call was `given`, all that are `known`, and the `time` that they give."""

    given: list[KnownLineage]
    known: list[KnownLineage]
    time: Floats
    lines: Lines | None = None
    renewed: Sequence[Result] = ()  # the ordering, if its times change


def _read_guides(
    adata: AnnData,
    ordering: Record,
    features: Features,
    values: Floats,
    options: tuple[Any, Any, Any],
    n_lineages: int | None,
    symbols: str | None,
) -> _Guides:
    """Join the milestones with the `options`, which are ``terminals=``, ``via=`` and ``avoid=``."""
    slots, (terminals, via, avoid) = keys.Keys(ordering.name), options
    time = read_pseudotime(adata, slots.pseudotime)
    if ordering.entry.get("loop"):
        if n_lineages or any(option is not None for option in options):
            raise ValueError("A loop is one lineage. Leave out the guides, or order the cells without loop=.")
        return _Guides([], stored_guides(adata, ordering, slots.milestones), time)
    milestones = [own.trimmed(values) for own in stored_guides(adata, ordering, slots.milestones)]
    if milestones and n_lineages:
        raise ValueError(
            "The milestones set the lineages. Leave out n_lineages=, or name ends with terminals=."
        )
    if terminals is None and milestones and (via or avoid):
        terminals = {own.name: own.stages[-1] for own in milestones}
    names, guides = read_guides(adata, terminals, via, avoid, features.values, ordering.source.layer, symbols)
    given, known = (with_terminals(earlier, names, guides, time) for earlier in ([], milestones))

    is_outdated = bool(guides or ordering.entry.get("renewed"))
    if ordering["method"] == "paper" or not (known or is_outdated):
        return _Guides(given, known, time)
    unguided, links = (
        unguided_times(adata.obs, adata.obsm, slots),
        sparse.csr_matrix(adata.obsp[slots.weights]),
    )
    guided = guided_times(
        unguided, links, values, on_side_arms(adata.obsm, slots, adata.n_obs), known, None, slots
    )
    renewed = [renewed_ordering(adata, ordering, guided, bool(guides))] if is_outdated else []
    # Ends alone tell too little of the way for straight lines to overrule the trees.
    lines = guided.lines if milestones or not guided.lines else guided.lines._replace(trusted=0)
    return _Guides(given, known, guided.slots["obs"][slots.pseudotime], lines, renewed)


def rename_lineages(adata: AnnData, names: Mapping[str, str], *, key: str = keys.TIMEFLOW) -> None:
    """Rename lineages in all the slots of :func:`lineages`. Trends and comparisons must be made again.

    Parameters
    ----------
    adata
        Cells with lineages.
    names
        The new name for each lineage that is to change. A slash is stored as ``_``.
    key
        The prefix of the slots.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000, n_lineages=1)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> (found,) = adata.obsm["timeflow_fate_probabilities"]
    >>> tf.tl.rename_lineages(adata, {found: "Neutrophil"})
    >>> list(adata.obs["timeflow_lineage"].cat.categories)
    ['Neutrophil']
    """
    slots = keys.Keys(key)
    record = read_record(adata, slots.lineages, "lineages")
    old = list(record["terminals"].index)
    for name in names:
        if name not in old:
            raise KeyError(f"There is no lineage {name!r}. {suggest(name, old)}")
    new = dict(zip(old, checked_names([names.get(name, name) for name in old]), strict=True))
    renamed = {
        "obs": {key: adata.obs[key] for place, key in record.outputs if place == "obs"}
        | {slots.lineage: adata.obs[slots.lineage].cat.rename_categories(new)},
        "obsm": {k: adata.obsm[k].rename(columns=new) for k in (slots.fate_probabilities, slots.branch_masks)}
        | {k: adata.obsm[k] for k in [slots.guides] if ("obsm", k) in record.outputs},
        "uns": {k: adata.uns[k] for k in [keys.colors(slots.lineage)] if k in adata.uns},
    }
    content = {**record.entry, "terminals": record["terminals"].rename(index=new)}
    for table in {"links", "rejected_ends"} & content.keys():
        content[table] = content[table].replace({"lineage": new})
    if record.doubts:
        content["doubts"] = doubt_table(doubt.renamed(new) for doubt in record.doubts)
    store(
        adata, Result("lineages", slots.lineages, record.inputs, renamed, content, record.params), copy=False
    )


def _read_groups(adata: AnnData, key: str, graph: Graph) -> Ints:
    labels = read_labels(adata, key)
    if not 2 <= len(labels.categories) <= MAX_GROUPS:
        raise ValueError(
            f"groups= needs from 2 to {MAX_GROUPS} clusters, but obs[{key!r}] has {len(labels.categories):,} "
            "labels. Name a column of clusters."
        )
    if n_missing := labels.isna().sum():
        raise ValueError(f"{n_missing:,} cells have no cluster in obs[{key!r}]. Give each cell one.")
    codes = labels.codes.astype(np.intp)
    by_chance = np.sum((np.bincount(codes) / len(codes)) ** 2)
    if np.mean(codes == codes[graph.targets[graph.starts[:-1]]]) - by_chance < _CLUSTERED * (1 - by_chance):
        raise ValueError(
            f"The labels in obs[{key!r}] are no clusters: a cell's neighbours share its label hardly more "
            "often than other cells do. Name a column of clusters, or leave out groups=."
        )
    return codes


def _forest(
    adata: AnnData, ordering: Record, graph: Graph, values: Floats, clusters: Ints | None
) -> tuple[Forest, Verdict | None]:
    """Give the ordering's own forest and its verdict. The paper's has none, and clusters need their own."""
    slots = keys.Keys(ordering.name)
    if clusters is None and (stored := ordering.entry.get("forest")) and slots.states in adata.obsm:
        cells = StateGraph.of(graph, values, adata.obsm[slots.states][:, 0])
        return Forest(cells, stored["time"], stored["roots"], stored["barred"]), Verdict.of_record(stored)
    time = unguided_times(adata.obs, adata.obsm, slots)[slots.pseudotime].to_numpy()
    origins = without_strays(np.flatnonzero(time == 0), graph, values)
    roots = np.flatnonzero(adata.obs_names.isin(ordering["roots"]))
    return Forest.of(StateGraph.of(graph, values, groups=clusters), time, origins, roots), None


def _stored_graph(adata: AnnData, slots: keys.Keys) -> Graph:
    links = sparse.csr_array(entry(adata.obsp, slots.connectivities, "obsp"))
    return Graph(links.indptr, links.indices)


def _levels(
    adata: AnnData,
    source: Source,
    features: Features,
    states: States,
    use_raw: bool | None,
    symbols: str | None,
) -> tuple[Floats, list[str]]:
    """Give each state's level of the markers that can name a lineage. Components cannot, but genes can."""
    if source.use_rep is None and not (use_raw or symbols):
        return states.centre, features.names
    if adata.X is None or not adata.n_vars:
        return states.centre[:, :0], []
    genes = Values.read(adata, source.layer, use_raw)
    return np.nan_to_num(states.means(genes.logs())), list(map(str, genes.labels(symbols)))
