"""Refuse values that still need a transform."""

import numpy as np
from anndata import AnnData

from timeflow.core.arrays import Floats

_CELLS_INSPECTED = 5_000


def require_transformed(adata: AnnData, values: Floats, layer: str | None) -> None:
    """Raise if `values`, some columns of ``X`` or a layer, are unmistakably counts or raw intensities."""
    sample = values[:: max(1, len(values) // _CELLS_INSPECTED)]
    whole = sample.min() >= 0 and bool((sample == np.round(sample)).all())
    # Channel numbers are whole too, but they do not pile up at 0 and 1.
    if whole and sample.max() > 1 and np.mean(sample <= 1) > 0.3 and np.mean(sample == 1) > 0.002:
        raise ValueError(
            "The values are raw counts. Run sc.pp.normalize_total and sc.pp.log1p on RNA counts, "
            "or tf.pp.transform on cytometry data."
        )
    low, middle, top = np.quantile(sample, [0.01, 0.5, 0.999], axis=0)
    bright = top > 200
    squeezed = middle - low < 0.05 * (top - low)
    if np.mean(bright & squeezed) >= 0.4:
        raise ValueError("The values are raw, linear intensities. Run tf.pp.transform first.")
