"""Undo an alignment without anchors, which helps to place cells but may have erased a real difference."""

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.batches import read_alignment
from timeflow.access.inputs import dense, expression
from timeflow.access.steps import steps_done
from timeflow.progress import logger


def as_measured(adata: AnnData) -> AnnData:
    """Give the cells with ``X`` as it would be without such an alignment. All else is shared with `adata`."""
    alignment, steps = read_alignment(adata), steps_done(adata)
    if alignment is None or alignment.anchored:
        return adata
    if keys.UNALIGNED not in adata.layers:
        logger.warning(
            "layers[%r] is gone, so the aligned values stand in for the measured ones. The alignment may "
            "have erased or made differences between samples.",
            keys.UNALIGNED,
        )
        return adata
    values = dense(expression(adata, keys.UNALIGNED))
    if "scale" in steps and not steps["align"]["after_scale"]:
        ends = pd.DataFrame({end: steps["scale"][end] for end in ("low", "high")}, steps["scale"]["markers"])
        low, high = ends.reindex(adata.var_names).fillna({"low": 0, "high": 1}).to_numpy(np.float32).T
        values = (values - low) / np.where(high > low, high - low, 1)
    return AnnData(values, adata.obs.copy(deep=False), adata.var, dict(adata.uns))
