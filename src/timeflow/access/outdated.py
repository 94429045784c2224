"""Remove results that a new one contradicts, so that nothing goes by them unnoticed."""

from collections.abc import Mapping

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.access.outputs import Results, Slot
from timeflow.progress import logger


def changes(adata: AnnData, results: Results, pseudotime_key: str) -> bool:
    """Tell whether `results` hold other times than `adata` does."""
    old = adata.obs.get(pseudotime_key)
    return old is None or not np.array_equal(old, results["obs"][pseudotime_key], equal_nan=True)


def drop(adata: AnnData, slot: Slot, *names: str) -> None:
    """Remove those of the entries that exist."""
    for name in names:
        if name in getattr(adata, slot):
            del getattr(adata, slot)[name]


def drop_graph(adata: AnnData, slots: keys.Keys) -> None:
    """Remove the graph, the tree and the record of an ordering."""
    drop(adata, "obsp", slots.tree, slots.weights, slots.distances, slots.connectivities)
    drop(adata, "uns", slots.prefix)


def drop_lineages(adata: AnnData, slots: keys.Keys) -> None:
    """Remove the lineages of the pseudotime in `slots`."""
    drop(adata, "obs", slots.lineage, slots.weakly_attached)
    drop(adata, "obsm", slots.fate_probabilities, slots.branch_masks)
    drop(adata, "uns", slots.lineages, keys.colors(slots.lineage))


def drop_trends(adata: AnnData, key: str) -> None:
    """Remove ``uns[key]`` and the curves that it lists."""
    drop(adata, "varm", *adata.uns.pop(key, {}).get("varm_keys", []))


def drop_curves_along(adata: AnnData, pseudotime_key: str) -> None:
    """Remove the trends and comparisons along a pseudotime, whatever their prefix."""
    for key, record in list(adata.uns.items()):
        prefix, _, tool = str(key).rpartition("_")
        slots = keys.Keys(prefix)
        ours = key in (slots.trends, slots.compare) and isinstance(record, Mapping)
        if ours and record.get("params", {}).get("pseudotime_key") == pseudotime_key:
            drop_trends(adata, key)
            logger.warning("uns[%r] belonged to the former results. Run tf.tl.%s again.", key, tool)
