"""Draw a map on which the lineages can be told apart."""

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.background import signal_space
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.records import Result, find_record, read_record
from timeflow.data.space import Space
from timeflow.data.values import read_cells
from timeflow.progress import logged
from timeflow.trajectory.layout import cell_map

_STAGES = 10  # The stretches of pseudotime that each get their own share of the map.


def embed(adata: AnnData, *, key_added: str = keys.TIMEFLOW, copy: bool = False) -> AnnData | None:
    """Place cells on a two-dimensional map, in seconds even for a million.

    The map is a t-SNE of the markers that the ordering used, in which rare stages and lineages get more room
    than their share of the cells. As in any t-SNE, the distance between two islands means little.

    Parameters
    ----------
    adata
        Cells that :func:`pseudotime` has ordered, best with their :func:`lineages`. Others are mapped by the
        markers that it would use, and each cell then counts alike.
    key_added
        The prefix of the slots written, and of the ordering.
    copy
        Return a changed copy, instead of changing `adata`.

    Returns
    -------
    ``None``, or the copy, with ``obsm["timeflow_map"]``, on which plots draw if there is no UMAP or t-SNE.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(300)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.tl.embed(adata)
    >>> adata.obsm["timeflow_map"].shape
    (300, 2)
    """
    slots = keys.Keys(key_added)
    with logged("embed"):
        strata = np.zeros(adata.n_obs, np.intp)
        if key_added == keys.TIMEFLOW and find_record(adata, key_added) is None:
            space = signal_space(adata, None)
        else:
            source = read_record(adata, slots.prefix, "pseudotime").source
            space = Space(source, read_cells(adata, source))
            lineage = pd.Categorical(adata.obs.get(slots.lineage, strata)).codes.astype(np.intp) + 1
            stage = (read_pseudotime(adata, slots.pseudotime) * _STAGES).astype(np.intp)
            strata = lineage * (_STAGES + 1) + stage
        places, inputs = cell_map(space.features.values, strata), space.source.inputs(space.features)
        result = Result("embed", slots.map, inputs, {"obsm": {slots.map: places}})
        adata = space.store(adata, result, copy=copy)
    return adata if copy else None
