"""What any result has: its columns for each cell, and its doubts."""

from collections.abc import Iterable

import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.doubts import Doubt, doubt_table
from timeflow.data.records import Record, all_records, find_record, require_fresh
from timeflow.data.steps import step_doubts


def cell_table(adata: AnnData, record: Record, prefix: str) -> pd.DataFrame:
    """Take the result's columns of ``obs``, without their prefix."""
    columns = [key for key in adata.obs if ("obs", key) in record.outputs]
    return adata.obs[columns].rename(columns=lambda key: key.removeprefix(f"{prefix}_")).rename_axis("cell")


def doubts(adata: AnnData, *, key: str | None = None) -> pd.DataFrame:
    """List what speaks against taking the results as they are.

    Parameters
    ----------
    adata
        Cells with results, or with steps of preprocessing.
    key
        The ``key_added`` of the results. By default ``"timeflow"`` and ``"delorean"``.

    Returns
    -------
    A row for each doubt: its ``kind``, the ``lineage`` and the pseudotimes from ``start`` to ``end`` if it is
    about a stretch, its ``message``, and the ``tool`` or step that raised it. The steps' come first.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> list(tf.get.doubts(adata))
    ['kind', 'lineage', 'start', 'end', 'message', 'tool']
    """
    prefixes = [keys.TIMEFLOW, keys.DELOREAN] if key is None else [key]
    records = [record for record in all_records(adata) if record.prefix in prefixes]
    if key is not None and not records:
        raise KeyError(f"adata has no results under {key!r}. Name the key_added that they had.")
    require_fresh(adata, *(("uns", record.name) for record in records))
    return _tabulated(records, step_doubts(adata))


def doubts_along(adata: AnnData, pseudotime_key: str, lineages: Iterable[str], *results: str) -> pd.DataFrame:
    """Give the rows of :func:`doubts` about a pseudotime, some of its `lineages` and other `results`."""
    slots = keys.Keys.of_pseudotime(pseudotime_key)
    names = (slots.prefix, slots.projection, slots.lineages, *results)
    table = _tabulated(record for name in names if (record := find_record(adata, name)))
    return table[table["lineage"].isin(["", *lineages]) & (table["kind"] != "unrecorded")]


def _tabulated(records: Iterable[Record], of_steps: Iterable[tuple[str, Doubt]] = ()) -> pd.DataFrame:
    found = [*of_steps, *((record.tool, doubt) for record in records for doubt in record.doubts)]
    table = doubt_table(doubt for _, doubt in found).assign(tool=[tool for tool, _ in found])
    return table[["kind", "lineage", "start", "end", "message", "tool"]].reset_index(drop=True)
