"""Tables of projections and comparisons."""

from typing import Literal

import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.records import Record, read_current, read_record, stale
from timeflow.get.descriptions import described
from timeflow.panel.matching import suggest


@described
def projection(
    adata: AnnData, table: Literal["samples", "staining"] = "samples", *, key: str = keys.TIMEFLOW
) -> pd.DataFrame:
    """Get what a projection noticed about each sample. :func:`pseudotime` gives its cells.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.project` has run.
    table
        One of the tables that :func:`timeflow.tl.project` describes.
    {key}

    Returns
    -------
    The table, which describes the samples as they were projected.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> patient = tf.datasets.simulated_marrow(500, n_lineages=1, rng=1)
    >>> tf.tl.project(patient, tf.Reference.from_adata(adata))
    >>> tf.get.projection(patient)["cells"].tolist()
    [500]
    """
    record = read_record(adata, keys.Keys(key).projection, "project")
    if (record.n_cells or 0) < adata.n_obs:  # A join keeps the tables of one part at most.
        raise stale(record)
    return _table(record, table)


@described
def compare(
    adata: AnnData,
    table: Literal["effects", "findings", "tests", "curves", "contrasts", "samples"] = "findings",
    *,
    key: str = keys.TIMEFLOW,
) -> pd.DataFrame:
    """Get a table of a comparison.

    Parameters
    ----------
    adata
        The cells or summaries on which :func:`timeflow.tl.compare` has run, all of them.
    table
        One of the tables that :func:`timeflow.tl.compare` describes.
    {key}

    Returns
    -------
    The table.

    Examples
    --------
    >>> import numpy
    >>> adata = tf.datasets.simulated_marrow(3_000)
    >>> adata.obs["sample"] = numpy.arange(3_000) % 6
    >>> adata.obs["treated"] = adata.obs["sample"] < 3
    >>> tf.tl.compare(adata, "sample", "treated", pseudotime_key="true_time")
    >>> tf.get.compare(adata, "contrasts")["cases"].tolist()
    [3]
    """
    return _table(read_current(adata, keys.Keys(key).compare, "compare"), table)


def _table(record: Record, name: str) -> pd.DataFrame:
    tables = [own for own, value in record.entry.items() if isinstance(value, pd.DataFrame)]
    if name not in tables:
        raise KeyError(f"uns[{record.name!r}] has no table {name!r}. {suggest(name, tables)}")
    return record[name].reset_index(drop=True)
