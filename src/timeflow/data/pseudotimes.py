"""Read any tool's pseudotime from ``obs``, and refuse times that are not on one scale."""

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.records import ORDERED_APART, require_fresh
from timeflow.data.slots import dense, entry, stored_matrix
from timeflow.numerics.arrays import Floats, Ints


def read_numbers(adata: AnnData, key: str) -> Floats:
    """Read a numeric ``obs`` column. Missing values become NaN."""
    column = entry(adata.obs, key, "obs")
    if not pd.api.types.is_numeric_dtype(column):
        raise ValueError(f"obs[{key!r}] holds {column.dtype} values. Name a column of numbers.")
    return column.to_numpy(dtype=np.float64, na_value=np.nan)


def own_pseudotime(adata: AnnData, prefix: str) -> str:
    """Name the pseudotime with this prefix if there is one, and else the default one."""
    key = keys.Keys(prefix).pseudotime
    return key if key in adata.obs else keys.PSEUDOTIME


def read_pseudotime(adata: AnnData, key: str) -> Floats:
    """Read any tool's pseudotime. It may hold NaN (no time) and infinity (DPT's unreachable cells)."""
    if key == keys.PSEUDOTIME and key not in adata.obs:
        others = [name for name in adata.obs if str(name).endswith("pseudotime")]
        raise KeyError(
            f"adata.obs has no {key!r}. Run tf.tl.pseudotime, or name another column with pseudotime_key="
            + (f", such as {others[0]!r}." if others else ".")
        )
    time = read_numbers(adata, key)
    require_fresh(adata, ("obs", key))
    if not np.isfinite(time).any():
        raise ValueError(f"obs[{key!r}] has no finite values. Compute the pseudotime again.")
    return time


def shared_span(adata: AnnData, time: Floats, samples: Ints, key: str) -> list[float]:
    """Give the range of the times. Refuse them if they were plainly ordered apart, whatever their label."""
    timed = time[np.isfinite(time)]
    first, last = float(timed.min()), float(timed.max())
    if first == last:
        raise ValueError(f"obs[{key!r}] is the same for all cells. Compute the pseudotime again.")
    # An ordering has one last cell, or copies of it. Times that were rounded or cut off have more.
    ending = np.flatnonzero(time == last)
    if last == 1 and len(set(samples[ending])) > 1 and np.bincount(samples[ending]).max() <= 2:
        copies = adata.X is not None and len(np.unique(dense(stored_matrix(adata)[ending]), axis=0)) == 1
        if not copies and not np.allclose(timed, timed.round(5), rtol=0, atol=1e-7):
            raise ValueError(f"obs[{key!r}] ends at exactly 1 in several samples. {ORDERED_APART}")
    return [first, last]
