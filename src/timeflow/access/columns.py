"""Read pseudotimes and stage labels from ``obs``."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.inputs import entry
from timeflow.access.markers import suggest
from timeflow.access.records import require_fresh
from timeflow.core.arrays import Floats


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


def read_stages(adata: AnnData, key: str, stages: Sequence[str] | None = None) -> pd.Categorical:
    """Read labels as text. With `stages`, these are the ordered categories and other cells have none."""
    labels = pd.Categorical(entry(adata.obs, key, "obs"))
    labels = labels.rename_categories([str(label) for label in labels.categories])
    if stages is None:
        return labels.remove_unused_categories()
    wanted = [str(stage) for stage in stages]
    for stage in wanted:
        if stage not in labels.categories:
            raise KeyError(f"obs[{key!r}] has no stage {stage!r}. {suggest(stage, labels.categories)}")
    return labels.set_categories(wanted, ordered=True)


def read_labels(adata: AnnData, key: str, kind: str, kinds: str, most: int) -> pd.Categorical:
    """Read a label that every cell must have, such as its batch. `kinds` is the plural of `kind`."""
    labels = read_stages(adata, key)
    if n_missing := int(labels.isna().sum()):
        raise ValueError(f"{n_missing:,} cells have no {kind} in obs[{key!r}]. Label or drop them.")
    if len(labels.categories) > most:
        raise ValueError(
            f"obs[{key!r}] has {len(labels.categories):,} values, and the limit is {most:,}. "
            f"Name a column of {kinds}."
        )
    return labels
