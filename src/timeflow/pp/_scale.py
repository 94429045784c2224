"""Give all markers the same range."""

from typing import Self

import numpy as np
from anndata import AnnData

from timeflow.access.files import var_channels
from timeflow.access.scale import require_scale, require_transformed
from timeflow.access.steps import steps_done
from timeflow.core.ranges import FENCE, robust_range
from timeflow.cytometry import channels
from timeflow.cytometry.value_scale import TRANSFORMED
from timeflow.pp._steps import Draft, Step, skip
from timeflow.progress import logged


def scale(adata: AnnData, *, clip: bool = True, copy: bool = False) -> AnnData | None:
    """Scale each marker to [0, 1], so that all weigh alike in distances.

    The range runs from a marker's least to its greatest value over all files. Stray events that lie far
    outside all the others, up to 0.2% at each end, do not count, but a bright population does, from ten
    cells on. A constant marker becomes 0. A second call changes nothing.

    Parameters
    ----------
    adata
        Transformed values.
    clip
        Whether to move the stray events to the ends of the range. New cells that are replayed or projected
        are never clipped.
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
        draft.apply(Scale.fit(draft, clip))
        if clip:
            np.clip(draft.values, 0, 1, out=draft.values)
        return draft.commit(copy)


class Scale(Step):
    """Map each marker's range, from ``low`` to ``high``, to [0, 1].

    Only the strays among the fitted cells are clipped, and the extremes say how far they reached. New cells
    outside the range may be what the user is looking for, and must not be made to look normal.
    """

    name, per_marker = "scale", ("low", "high", "low_extreme", "high_extreme")

    @classmethod
    def fit(cls, draft: Draft, clip: bool) -> Self:
        """Find the ranges."""
        values, adata = draft.values, draft.adata
        if broken := list(adata.var_names[~np.isfinite(values).all(axis=0)]):
            raise ValueError(f"{broken[:10]} have NaN or infinite values. Drop those cells or markers.")
        signals = np.array([channel.kind in channels.SIGNALS for channel in var_channels(adata)])
        if signals.any():
            require_transformed(adata, values if signals.all() else values[:, signals], None)
        columns = map(np.ascontiguousarray, values.T)
        ends = np.array([(*robust_range(column), column.min(), column.max()) for column in columns])
        return cls({"markers": draft.names, "clip": clip} | dict(zip(cls.per_marker, ends.T, strict=True)))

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
        if self.parameters["clip"] and "high_extreme" not in self.parameters:
            # Version 0.1 clipped new cells too. Its ranges still do, for those that lie just outside them.
            np.clip(values, 0, 1, out=values, where=(values > -FENCE) & (values < 1 + FENCE))
