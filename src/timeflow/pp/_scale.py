"""Give all markers the same range."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow.access.files import var_channels
from timeflow.access.scale import require_transformed
from timeflow.core.arrays import Floats
from timeflow.core.ranges import robust_range
from timeflow.cytometry import channels
from timeflow.pp._steps import commit, own_values, skip, steps_done
from timeflow.progress import logged


def scale(adata: AnnData, *, clip: bool = True, copy: bool = False) -> AnnData | None:
    """Scale each marker to [0, 1], so that all weigh alike in distances.

    The range runs from a marker's least to its greatest value over all files. Events that lie far
    outside all the others, up to 0.2% at each end, do not count. A constant marker becomes 0.
    A second call changes nothing.

    Parameters
    ----------
    adata
        Transformed values.
    clip
        Whether to move the events outside the range to its ends.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    Replaces ``X``, and writes each marker's range to ``uns["timeflow_pp"]["scale"]``.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000)
    >>> tf.pp.scale(adata)
    >>> float(adata.X.min()), float(adata.X.max())
    (0.0, 1.0)
    """
    if "scale" in steps_done(adata):
        return skip(adata, "The values are scaled already.", copy)
    with logged("scale") as written:
        values = own_values(adata)
        if broken := list(adata.var_names[~np.isfinite(values).all(axis=0)]):
            raise ValueError(f"{broken[:10]} have NaN or infinite values. Drop those cells or markers.")
        signals = np.array([channel.kind in channels.SIGNALS for channel in var_channels(adata)])
        if signals.any():
            require_transformed(adata, values if signals.all() else values[:, signals], None)
        low, high = np.array([robust_range(np.ascontiguousarray(column)) for column in values.T]).T
        parameters = {"markers": list(adata.var_names), "low": low, "high": high, "clip": clip}
        apply_scale(values, parameters)
        adata, slots = commit(adata, "scale", parameters, values, copy)
        written += slots
    return adata if copy else None


def apply_scale(values: Floats, parameters: Mapping[str, Any]) -> None:
    """Scale all columns in place, by the recorded ranges."""
    low, high = (np.asarray(parameters[end], dtype=values.dtype) for end in ("low", "high"))
    values -= low
    values /= np.where(high > low, high - low, 1)
    if parameters["clip"]:
        np.clip(values, 0, 1, out=values)
