"""Tables of the genes behind the lineages."""

import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.records import read_current
from timeflow.data.slots import entry
from timeflow.panel.matching import suggest


def drivers(
    adata: AnnData, lineage: str | None = None, *, gene_symbols: str | None = None, key: str = keys.TIMEFLOW
) -> pd.DataFrame:
    """Get the genes or markers that set each lineage apart, the strongest first.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.drivers` has run.
    lineage
        One lineage. By default all.
    gene_symbols
        A ``var`` column to add to the table.
    key
        The ``key_added`` of :func:`timeflow.tl.drivers`.

    Returns
    -------
    A row for each lineage and marker, with the columns that :func:`timeflow.tl.drivers` describes.

    Examples
    --------
    >>> adata = tf.datasets.simulated_counts(600, 300)
    >>> tf.tl.drivers(adata, pseudotime_key="true_time", fate_key="true_branch_masks")
    >>> tf.get.drivers(adata, "B").shape
    (300, 10)
    """
    table = read_current(adata, keys.Keys(key).drivers, "drivers")["ranking"]
    if lineage is not None:
        if keys.storable(lineage) not in (names := table["lineage"].map(keys.storable)).array:
            raise KeyError(f"There are no drivers of {lineage!r}. {suggest(lineage, names.unique())}")
        table = table[names == keys.storable(lineage)]
    return with_symbols(adata, table.reset_index(drop=True), gene_symbols)


def modules(adata: AnnData, *, gene_symbols: str | None = None, key: str = keys.TIMEFLOW) -> pd.DataFrame:
    """Get the members of each module, from the one that changes most.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.modules` has run.
    gene_symbols
        A ``var`` column to add to the table.
    key
        The ``key_added`` of :func:`timeflow.tl.modules`.

    Returns
    -------
    A row for each ``marker`` that has a ``module``, with the ``correlation`` of its curves with the module's.

    Examples
    --------
    >>> adata = tf.datasets.simulated_counts(600, 300)
    >>> tf.tl.trends(adata, pseudotime_key="true_time", fate_key="true_branch_masks")
    >>> tf.tl.modules(adata)
    >>> list(tf.get.modules(adata))
    ['module', 'marker', 'correlation']
    """
    members = read_current(adata, keys.Keys(key).modules, "modules")["members"]
    return with_symbols(adata, members.copy(), gene_symbols)


def with_symbols(adata: AnnData, table: pd.DataFrame, gene_symbols: str | None) -> pd.DataFrame:
    """Add a column of ``var`` beside a table's markers. One that has no symbol keeps its name."""
    if gene_symbols is not None:
        var = adata.raw.var if adata.raw is not None and gene_symbols in adata.raw.var else adata.var
        symbols = entry(var, gene_symbols, "var").dropna().astype(str).to_dict()
        names = table["marker"].map(lambda name: symbols.get(name, name))
        table.insert(table.columns.get_loc("marker") + 1, gene_symbols, names)
    return table
