"""Choose cells by the lineages that pass them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.numerics.arrays import Mask
from timeflow.panel.matching import suggest
from timeflow.progress import logger
from timeflow.selection.conditions import LINEAGE


def is_lineage(adata: AnnData, key: str, wanted: Sequence[Any]) -> bool:
    """Tell lineages from the labels in the user's own column ``lineage``, which come first."""
    if key not in adata.obs:
        return key == LINEAGE or (keys.is_branch_masks(key) and key in adata.obsm)
    if key != LINEAGE or (table := _table(adata)) is None:
        return False
    names = set(map(str, wanted))
    if not names <= set(map(str, adata.obs[key].dropna().unique())):
        return any(keys.storable(name) in adata.obsm[table] for name in names)
    if names and names <= set(adata.obsm[table]):
        logger.warning("Using obs[%r]. For the lineages that were found, write %r in its place.", key, table)
    return False


def on_lineages(adata: AnnData, key: str, wanted: Sequence[Any], *, only: bool) -> Mask:
    """Flag the cells that these lineages pass from the root on, or that `only` these pass."""
    if (table := _table(adata) if key == LINEAGE else key) is None:
        raise KeyError(
            "adata has no lineages, and obs has no column 'lineage'. Run tf.tl.lineages first, or give the "
            "folder of a run as the input."
        )
    masks, names = adata.obsm[table], [keys.storable(str(name)) for name in wanted]
    if unknown := [name for name in names if name not in masks]:
        raise KeyError(f"There is no lineage {unknown[0]!r}. {suggest(unknown[0], masks.columns)}")
    flags, chosen = masks.to_numpy(bool, na_value=False), np.isin(masks.columns, names)
    return flags[:, chosen].any(axis=1) & ~(only & flags[:, ~chosen].any(axis=1))


def _table(adata: AnnData) -> str | None:
    tables = (keys.Keys(tool).branch_masks for tool in (keys.TIMEFLOW, keys.DELOREAN))
    return next((key for key in tables if key in adata.obsm), None)
