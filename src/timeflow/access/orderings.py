"""Tell which ordering or reference each cell's time is from, so that no two scales are compared."""

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.inputs import dense, expression
from timeflow.core.arrays import Floats, Ints

_APART = (
    "Samples that were ordered apart have scales of their own, which would pass for a difference. "
    "Order them all together, or project them all on one reference with tf.tl.project."
)


def ordering_column(identity: str, n_cells: int) -> pd.Categorical:
    """Label cells with the `identity` of their scale. Unlike ``uns``, a column survives any join."""
    return pd.Categorical.from_codes(np.zeros(n_cells, np.int8), [identity])


def one_ordering(adata: AnnData, pseudotime_key: str) -> str | None:
    """Give the identity that all cells share, or None if they carry none. Refuse a mixture."""
    # A pseudotime that was copied under another name is known by its values.
    names = [pseudotime_key, *(name for name in adata.obs if _same_times(adata, str(name), pseudotime_key))]
    columns = [key for name in names if (key := keys.Keys.of_pseudotime(name).ordering) in adata.obs]
    if not columns:
        return None
    found = adata.obs[columns[0]].unique()
    if len(found) > 1:
        raise ValueError(
            f"The times come from {len(found)} different orderings or references, as obs[{columns[0]!r}] "
            f"shows. {_APART}"
        )
    return None if pd.isna(found[0]) else str(found[0])


def _same_times(adata: AnnData, name: str, key: str) -> bool:
    return (
        name.endswith("_pseudotime")
        and name != key
        and key in adata.obs
        and adata.obs[name].equals(adata.obs[key])
    )


def shared_span(adata: AnnData, time: Floats, samples: Ints, key: str) -> list[float]:
    """Give the range of the times. Refuse them if they were plainly ordered apart, whatever their label."""
    timed = time[np.isfinite(time)]
    first, last = float(timed.min()), float(timed.max())
    if first == last:
        raise ValueError(f"obs[{key!r}] is the same for all cells. Compute the pseudotime again.")
    # An ordering has one last cell, or copies of it. Times that were rounded or cut off have more.
    ending = np.flatnonzero(time == last)
    if last == 1 and len(set(samples[ending])) > 1 and np.bincount(samples[ending]).max() <= 2:
        copies = adata.X is not None and len(np.unique(dense(expression(adata)[ending]), axis=0)) == 1
        if not copies and not np.allclose(timed, timed.round(5), rtol=0, atol=1e-7):
            raise ValueError(f"obs[{key!r}] ends at exactly 1 in several samples. {_APART}")
    return [first, last]
