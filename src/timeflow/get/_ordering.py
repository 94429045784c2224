"""Tables of densities, orderings and lineages."""

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.records import read_record, writer_of
from timeflow.get._cells import cell_table
from timeflow.get.descriptions import described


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
