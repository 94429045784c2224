"""The evidence for the links of the lineages."""

import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.records import read_record
from timeflow.get.descriptions import described


@described
def links(adata: AnnData, *, rejected_ends: bool = False, key: str = keys.TIMEFLOW) -> pd.DataFrame:
    """Get the evidence for each link of the lineages, or the ends that were nearly lineages.

    Parameters
    ----------
    {lineages_input}
    rejected_ends
        List the ends that the tree would have taken next, instead of its links.
    {key}

    Returns
    -------
    A row for each link of each ``lineage``, from a stage at pseudotime ``start`` to one at ``end`` that has
    ``n_cells``. At the thinnest place between the two, ``n_bridging`` cells lie across it, where the lineage
    has ``n_expected`` both earlier and later. If the stage lies on two routes, ``n_rival`` cells join them
    again. The markers that change most along the link are ``rising`` and ``falling``.

    With `rejected_ends`, a row for each end: the ``lineage`` that holds its ``n_cells``, if any, their
    ``pseudotime``, its ``prominence``, of which a lineage needs 0.75, and the markers that are ``higher`` and
    ``lower`` than in the lineage's other cells of that time.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.lineages(adata)
    >>> list(tf.get.links(adata))[3:]
    ['n_cells', 'n_bridging', 'n_expected', 'n_rival', 'rising', 'falling']
    """
    record = read_record(adata, keys.Keys(key).lineages, "lineages")
    if "links" not in record.entry:
        raise KeyError("These lineages were stored without evidence for their links. Run tf.tl.lineages.")
    return record["rejected_ends" if rejected_ends else "links"].reset_index(drop=True)
