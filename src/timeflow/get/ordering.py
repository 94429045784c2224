"""Tables of densities, orderings and lineages."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.cluster.vq import kmeans, vq
from scipy.special import entr

from timeflow import keys
from timeflow.data.records import find_record, read_record, require_fresh, writer_of
from timeflow.data.slots import column_names, entry
from timeflow.data.values import read_features
from timeflow.get.descriptions import described
from timeflow.get.records import cell_table
from timeflow.numerics.arrays import Floats, Ints
from timeflow.panel.matching import suggest
from timeflow.selection.cells import Cells, select_cells

_CANDIDATES = 5_000


@described
def density(adata: AnnData, *, key: str = keys.TIMEFLOW) -> pd.DataFrame:
    """Get each cell's log density: that of a fitted model, or the neighbours' that an ordering stored.

    Parameters
    ----------
    {density_input}
    {key}

    Returns
    -------
    A row for each cell, with its ``log_density``.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(500)
    >>> tf.tl.density(adata)
    >>> tf.get.density(adata).shape
    (500, 1)
    """
    return cell_table(adata, read_record(adata, keys.Keys(key).density, "density"), key)


@described
def training(adata: AnnData, *, key: str = keys.TIMEFLOW) -> pd.DataFrame:
    """Get the training curve of a flow.

    Parameters
    ----------
    {density_input}
    {key}

    Returns
    -------
    A row for each ``step`` that was checked, with the mean log likelihood of the ``train`` and ``held_out``
    cells. There are no rows if no flow was trained.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(500)
    >>> tf.tl.density(adata, steps=40)
    >>> tf.get.training(adata)["step"].tolist()
    [20.0, 40.0]
    """
    record = read_record(adata, keys.Keys(key).density, "density")
    return pd.DataFrame(record.entry.get("curve"), columns=["step", "train", "held_out"])


@described
def pseudotime(adata: AnnData, *, key: str = keys.TIMEFLOW) -> pd.DataFrame:
    """Get each cell's pseudotime.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.pseudotime` or :func:`timeflow.tl.project` has run.
    {key}

    Returns
    -------
    A row for each cell, with the columns that the tool wrote to ``obs``, and those of any lineages.
    Their prefix is left out.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> list(tf.get.pseudotime(adata))[:3]
    ['pseudotime', 'pseudotime_sd', 'path_length']
    """
    slots = keys.Keys(key)
    writer = writer_of(adata, ("obs", slots.pseudotime))
    records = [read_record(adata, *((writer.name, writer.tool) if writer else (key, "pseudotime")))]
    if slots.lineages in adata.uns:
        records.append(read_record(adata, slots.lineages, "lineages"))
    return pd.concat([cell_table(adata, record, key) for record in records], axis=1)


@described
def lineages(adata: AnnData, *, key: str = keys.TIMEFLOW) -> pd.DataFrame:
    """Get the lineages.

    Parameters
    ----------
    {lineages_input}
    {key}

    Returns
    -------
    A row for each ``lineage``, with its last ``cell``, the ``pseudotime`` at which it ends, ``n_cells``:
    how many of these cells belong to it alone, and its ``support``: the share of resampled trees with it.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> tf.get.lineages(adata)["n_cells"].tolist()
    [1000]
    """
    slots = keys.Keys(key)
    terminals = read_record(adata, slots.lineages, "lineages")["terminals"]
    sizes = adata.obs[slots.lineage].value_counts().reindex(terminals.index, fill_value=0)
    return terminals.assign(n_cells=sizes).reset_index(names="lineage")


@described
def lineage_counts(
    adata: AnnData, sample_key: str = keys.SAMPLE, *, key: str = keys.TIMEFLOW
) -> pd.DataFrame:
    """Count each sample's cells in each lineage.

    Parameters
    ----------
    adata
        Cells with a pseudotime.
    sample_key
        The column of samples. Cells without it are one sample, ``"all"``.
    {key}

    Returns
    -------
    A row for each sample. ``cells`` counts those that have a pseudotime. Each lineage's column counts those
    that belong to it alone, and ``shared`` those before their last branch point. Any others are in
    ``no lineage``.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> tf.get.lineage_counts(adata).to_numpy().tolist()
    [[1000, 1000]]
    """
    slots, obs = keys.Keys(key), adata.obs
    times = entry(obs, slots.pseudotime, "obs")
    require_fresh(adata, ("obs", slots.pseudotime), ("obs", slots.lineage))
    is_one = sample_key == keys.SAMPLE and sample_key not in obs
    samples = pd.Series("all", obs.index, name=sample_key) if is_one else entry(obs, sample_key, "obs")
    table = times.groupby(samples, observed=True).count().to_frame("cells")
    if slots.lineage not in obs:
        return table
    counts = times.groupby([samples, obs[slots.lineage]], observed=False).count().unstack()
    counts = counts.loc[table.index].rename(columns=str)
    others = (table["cells"] - counts.sum(axis=1)).rename("no lineage")
    return pd.concat([table, counts, *([others] if others.any() else [])], axis=1)


@described
def tree(adata: AnnData, *, key: str = keys.TIMEFLOW) -> pd.DataFrame:
    """Get the tree of lineages.

    Parameters
    ----------
    {lineages_input}
    {key}

    Returns
    -------
    A row for each segment, with its ``parent`` row or −1, its ``start`` and ``end`` in pseudotime, its
    ``support``, and the ``lineages`` to which it leads. It is not ``resolved`` if the data do not settle in
    which order the branches after it part.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> tf.get.tree(adata)["parent"].tolist()
    [-1]
    """
    record = read_record(adata, keys.Keys(key).lineages, "lineages")
    names = record["terminals"].index
    return record["segments"].assign(lineages=[tuple(names[row]) for row in record["leads_to"]])


@described
def fates(adata: AnnData, *, key: str = keys.TIMEFLOW) -> pd.DataFrame:
    """Get each cell's fate probabilities.

    Parameters
    ----------
    {lineages_input}
    {key}

    Returns
    -------
    A row for each ``cell`` and ``lineage``, with the ``probability``, and whether the cell is ``on_branch``.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> list(tf.get.fates(adata))
    ['cell', 'lineage', 'probability', 'on_branch']
    """
    slots = keys.Keys(key)
    read_record(adata, slots.lineages, "lineages")
    probabilities, masks = adata.obsm[slots.fate_probabilities], adata.obsm[slots.branch_masks]
    names = probabilities.columns
    return pd.DataFrame(
        {
            "cell": adata.obs_names.repeat(len(names)),
            "lineage": pd.Categorical.from_codes(np.tile(np.arange(len(names)), adata.n_obs), names),
            "probability": probabilities.to_numpy().ravel(),
            "on_branch": masks[names].to_numpy().ravel(),
        }
    )


def fate_columns(adata: AnnData, names: str | Sequence[str] | None, entropy: bool, key: str) -> pd.DataFrame:
    """Give a column for each of some fates, and one for the `entropy` of all, as a share of its greatest."""
    known = lineages(adata, key=key)["lineage"].tolist()
    names = known if names is None else column_names(names)
    for name in names:
        if name not in known:
            raise KeyError(f"There is no lineage {name!r}. {suggest(name, known)}")
    table = adata.obsm[keys.Keys(key).fate_probabilities]
    if not entropy or len(known) == 1:
        return table[names]
    return table[names].assign(
        **{"undecided (entropy)": entr(table.to_numpy()).sum(axis=1) / np.log(len(known))}
    )


def landmarks(adata: AnnData, key: str | None) -> tuple[Sequence[int], dict[str, int]]:
    """Find the roots and the terminal states' cells, as far as they are among these cells."""
    if key is None:
        return [], {}
    ordering, branches = find_record(adata, key), find_record(adata, keys.Keys(key).lineages)
    if ordering is None and key != keys.TIMEFLOW:
        raise KeyError(f"adata.uns has no {key!r}. Name the key_added of tf.tl.pseudotime, or pass key=None.")
    roots = adata.obs_names.get_indexer_for(ordering.entry.get("roots", []) if ordering else [])
    ends = branches["terminals"]["cell"].items() if branches else ()
    rows = {name: int(adata.obs_names.get_indexer_for([cell])[-1]) for name, cell in ends}
    return np.unique(roots[roots >= 0]).tolist(), {name: row for name, row in rows.items() if row >= 0}


def routes(
    adata: AnnData, points: Floats, to: Cells | None, n: int, layer: str | None, key: str
) -> list[list[int]]:
    """Follow up to `n` shortest paths from the root, to cells of `to` that are spread over the `points`."""
    slots = keys.Keys(key)
    if slots.tree not in adata.obsp:
        raise KeyError(f"adata.obsp has no {slots.tree!r}. Run tf.tl.pseudotime first.")
    record, edges = read_record(adata, key, "pseudotime"), adata.obsp[slots.tree].tocoo()
    parents = np.full(adata.n_obs, -1)
    parents[edges.col] = edges.row
    if record.n_cells != adata.n_obs and not adata.obs_names[parents < 0].isin(record["roots"]).all():
        raise ValueError(
            "The stored paths lead through cells that were removed. Run tf.tl.pseudotime again, "
            "or plot all cells and choose the ends with to=."
        )
    candidates = np.arange(adata.n_obs)
    if to is not None:
        # They are found where the cells were ordered: a plane is too flat to tell a rare population.
        candidates = select_cells(adata, to, read_features(adata, record.source).values, layer, "target")
    found = [[end] for end in _spread(points, candidates, n)]
    for route in found:
        while parents[route[0]] >= 0:
            route.insert(0, parents[route[0]])
    return found


def _spread(points: Floats, candidates: Ints, n: int) -> Ints:
    """Choose up to `n` cells that stand for the candidates: those nearest to k-means centres."""
    candidates = candidates[np.isfinite(points[candidates]).all(axis=1)]
    if not len(candidates):
        raise ValueError("No cell at which a path could end has coordinates. Choose another basis=.")
    if len(candidates) <= n:
        return candidates
    sample = np.random.default_rng(0).choice(candidates, min(len(candidates), _CANDIDATES), replace=False)
    scaled = points[sample] / np.maximum(points[sample].std(axis=0), 1e-12)
    return np.unique(sample[vq(kmeans(scaled, scaled[:n])[0], scaled)[0]])
