"""Split an ordering into lineages."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.access.checksums import Inputs
from timeflow.access.columns import read_pseudotime
from timeflow.access.inputs import Features, Source, entry, expression, read_features
from timeflow.access.markers import suggest
from timeflow.access.records import read_current, read_record
from timeflow.access.results import Result, store
from timeflow.access.selection import Cells, select_terminals
from timeflow.core.graph.graph import Graph
from timeflow.core.lineages.fates import Fates, find_fates
from timeflow.cytometry.naming import marker_names
from timeflow.progress import logged


def lineages(
    adata: AnnData,
    terminals: Mapping[str, Cells] | Sequence[Cells] | Cells | None = None,
    *,
    key_added: str = keys.TIMEFLOW,
    copy: bool = False,
) -> AnnData | None:
    """Find the terminal states, the tree that leads to them, and each cell's fate.

    It uses no labels and no random numbers. Linear data gives one lineage.

    Parameters
    ----------
    adata
        Cells that :func:`pseudotime` has ordered.
    terminals
        The terminal states, if you know them, each in any form that ``root=`` takes: a list of them, or a
        mapping from their names, such as ``{"B": {"CD20": "high"}, "Mono": "cell_9"}``.
        ``{"stage": ["B", "Mono"]}`` gives one for each label. By default they are found.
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
    ``obsm["timeflow_fate_probabilities"]``
        Cells × lineages. Rows sum to 1.
    ``obsm["timeflow_branch_masks"]``
        Cells × lineages: whether the cell lies on the way to that terminal state.
    ``uns["timeflow_lineages"]``
        ``"terminals"``, a table of the lineages. ``"segments"``, the tree: each stretch's ``start`` and
        ``end`` in pseudotime and its ``parent`` row, or −1. ``"leads_to"``, segments × lineages.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(5_000, n_lineages=2)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> adata.obsm["timeflow_fate_probabilities"].shape
    (5000, 2)
    """
    slots = keys.Keys(key_added)
    with logged("lineages"):
        source = read_current(adata, slots.prefix, "pseudotime").source
        features = read_features(adata, source)
        time = read_pseudotime(adata, slots.pseudotime)
        names, groups = select_terminals(adata, terminals, features.values, source.layer)
        links = sparse.csr_array(entry(adata.obsp, slots.connectivities, "obsp"))
        # A cell with no neighbour at all is linked to itself, so that a walk can stay there.
        if (alone := np.diff(links.indptr) == 0).any():
            links = links + sparse.diags_array(alone.astype(np.float32))
        origin = pd.Categorical(entry(adata.obs, slots.origin, "obs")).codes
        fates = find_fates(
            Graph(links.indptr, links.indices),
            features.values,
            time,
            origin,
            np.flatnonzero(time == 0),
            groups,
        )
        names = _checked(names or _default_names(adata, source, features, fates, time))
        adata = store(adata, _result(adata, slots, fates, names), copy=copy)
    return adata if copy else None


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
    new = dict(zip(old, _checked([names.get(name, name) for name in old]), strict=True))
    renamed = {
        "obs": {key: adata.obs[key] for place, key in record.outputs if place == "obs"}
        | {slots.lineage: adata.obs[slots.lineage].cat.rename_categories(new)},
        "obsm": {
            k: adata.obsm[k].rename(columns=new) for k in (slots.fate_probabilities, slots.branch_masks)
        },
        "uns": {k: adata.uns[k] for k in [keys.colors(slots.lineage)] if k in adata.uns},
    }
    content = {**record.entry, "terminals": record["terminals"].rename(index=new)}
    store(
        adata, Result("lineages", slots.lineages, record.inputs, renamed, content, record.params), copy=False
    )


def _default_names(
    adata: AnnData, source: Source, features: Features, fates: Fates, time: np.ndarray
) -> list[str]:
    levels, markers = fates.states.centre, features.names
    # Genes make better names than principal components do.
    if source.use_rep is not None and adata.X is not None and adata.n_vars:
        levels, markers = np.nan_to_num(fates.states.means(expression(adata))), list(adata.var_names)
    return marker_names(levels[fates.tips], levels[fates.states.of_cell[time.argmin()]], markers)


def _checked(names: list[str]) -> list[str]:
    stored = [keys.storable(name) for name in names]
    if len({*stored, keys.SHARED, ""}) != len(stored) + 2:
        raise ValueError(
            f"Lineages need different names, other than {keys.SHARED!r} and '', but they are {stored}."
        )
    return stored


def _result(adata: AnnData, slots: keys.Keys, fates: Fates, names: list[str]) -> Result:
    n_lineages = fates.masks.sum(axis=1)
    codes = np.select([n_lineages == 1, n_lineages > 1], [fates.masks.argmax(axis=1), len(names)], default=-1)
    labels = pd.Categorical.from_codes(codes, [*names, keys.SHARED] if (n_lineages > 1).any() else names)
    time = adata.obs[slots.pseudotime].to_numpy()
    tip_cells = [np.flatnonzero(fates.states.of_cell == tip) for tip in fates.tips]
    last = [cells[np.argsort(time[cells])[len(cells) // 2]] for cells in tip_cells]
    terminals = pd.DataFrame(
        {
            "cell": adata.obs_names[last].to_numpy(dtype=object),
            "pseudotime": time[last],
            "n_cells": np.bincount(codes + 1, minlength=len(names) + 1)[1 : len(names) + 1],
            "weakly_attached": [fates.weak[cells].mean() > 0.5 for cells in tip_cells],
        },
        index=names,
    )
    segments = pd.DataFrame(
        [(-1 if s.parent is None else s.parent, float(s.start), float(s.end)) for s in fates.segments],
        columns=["parent", "start", "end"],
    )
    leads_to = np.array([np.isin(np.arange(len(names)), s.lineages) for s in fates.segments])
    tables = {slots.fate_probabilities: fates.probabilities, slots.branch_masks: fates.masks}
    cells = {
        "obs": {slots.lineage: labels, slots.weakly_attached: fates.weak},
        "obsm": {key: pd.DataFrame(table, adata.obs_names, names) for key, table in tables.items()},
    }
    content = {"terminals": terminals, "segments": segments, "leads_to": leads_to}
    return Result("lineages", slots.lineages, Inputs(obs=[slots.pseudotime]), cells, content)
