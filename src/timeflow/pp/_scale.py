"""Give all markers the same range."""

from typing import Self

import numpy as np
from anndata import AnnData

from timeflow.access.files import var_channels
from timeflow.access.scale import require_scale, require_transformed
from timeflow.access.steps import steps_done
from timeflow.core.ranges import robust_range
from timeflow.cytometry import channels
from timeflow.cytometry.value_scale import TRANSFORMED
from timeflow.pp._steps import Draft, Step, skip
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
    with logged("scale"):
        draft = Draft(adata)
        return draft.apply(Scale.fit(draft, clip)).commit(copy)


class Scale(Step):
    """Map each marker's range, from ``low`` to ``high``, to [0, 1]."""

    name, per_marker = "scale", ("low", "high")

    @classmethod
    def fit(cls, draft: Draft, clip: bool) -> Self:
        """Find the ranges."""
        values, adata = draft.values, draft.adata
        if broken := list(adata.var_names[~np.isfinite(values).all(axis=0)]):
            raise ValueError(f"{broken[:10]} have NaN or infinite values. Drop those cells or markers.")
        signals = np.array([channel.kind in channels.SIGNALS for channel in var_channels(adata)])
        if signals.any():
            require_transformed(adata, values if signals.all() else values[:, signals], None)
        low, high = np.array([robust_range(np.ascontiguousarray(column)) for column in values.T]).T
        return cls({"markers": draft.names, "low": low, "high": high, "clip": clip})

    def adapted(self, draft: Draft) -> Self:
        if "transform" not in draft.steps:
            require_scale(draft.adata, TRANSFORMED)
        return self

    def apply(self, draft: Draft) -> None:
        values, columns = draft.values, draft.columns(self.parameters["markers"])
        low, high = np.repeat([[0], [1]], values.shape[1], axis=1).astype(values.dtype)
        low[columns], high[columns] = self.parameters["low"], self.parameters["high"]
        values -= low
        values /= np.where(high > low, high - low, 1)
        if self.parameters["clip"]:
            np.clip(values, 0, 1, out=values)
