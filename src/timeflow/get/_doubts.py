"""The table of doubts."""

import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.doubts import doubt_table
from timeflow.data.records import all_records, require_fresh
from timeflow.data.steps import step_doubts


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
    found = [*step_doubts(adata), *((record.tool, doubt) for record in records for doubt in record.doubts)]
    table = doubt_table(doubt for _, doubt in found).assign(tool=[tool for tool, _ in found])
    return table[["kind", "lineage", "start", "end", "message", "tool"]].reset_index(drop=True)
