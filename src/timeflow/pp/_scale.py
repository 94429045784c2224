"""Give all markers the same range."""

import numpy as np
from anndata import AnnData

from timeflow.cytometry.scaling import Scale
from timeflow.data.provenance import steps_done
from timeflow.data.steps import Draft, skip
from timeflow.progress import logged


def scale(
    adata: AnnData, *, clip: bool = True, stretch_background: bool = False, copy: bool = False
) -> AnnData | None:
    """Scale each marker to [0, 1], so that all weigh alike in distances.

    The range runs from a marker's least to its greatest value over all files. Stray events that lie far
    outside all the others, up to 0.2% at each end, do not count, but a bright population does, from ten
    cells on. A constant marker becomes 0. A second call changes nothing.

    A marker that holds only the instrument's background, such as one that the cells were gated negative for,
    is not stretched: it is divided by the widest marker's range, and stays near 0.

    Parameters
    ----------
    adata
        Transformed values.
    clip
        Whether to move the stray events to the ends of the range. New cells that are replayed or projected
        are never clipped.
    stretch_background
        Scale background markers to [0, 1] too.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    Replaces ``X``, and writes each marker's range to ``uns["timeflow_pp"]["scale"]``, with the names of
    any that are ``"background"``.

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
        draft.apply(Scale.fit(draft, clip, stretch_background))
        if clip:
            np.clip(draft.values, 0, 1, out=draft.values)
        return draft.commit(copy)
