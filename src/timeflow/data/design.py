"""Read the design of a study from ``obs``: its samples, batches, conditions and covariates."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.slots import entry
from timeflow.panel.matching import suggest
from timeflow.progress import logger

MAX_SAMPLES = 10_000
MAX_CONDITIONS = 50
_USUAL_CONTROL = re.compile(
    r"controls?|ctrl|healthy|normal|mock|sham|vehicle|untreated|unstim\w*|wt|wild.?type|baseline|pre|before",
    re.IGNORECASE,
)


def read_labels(adata: AnnData, key: str, stages: Sequence[str] | None = None) -> pd.Categorical:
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


def complete_labels(adata: AnnData, key: str, kind: str, kinds: str, most: int) -> pd.Categorical:
    """Read a label that every cell must have, such as its batch. `kinds` is the plural of `kind`."""
    labels = read_labels(adata, key)
    if n_missing := int(labels.isna().sum()):
        raise ValueError(f"{n_missing:,} cells have no {kind} in obs[{key!r}]. Label or drop them.")
    if len(labels.categories) > most:
        raise ValueError(
            f"obs[{key!r}] has {len(labels.categories):,} values, and the limit is {most:,}. "
            f"Name a column of {kinds}."
        )
    return labels


def read_samples(adata: AnnData, key: str | None, only_name: str = "sample") -> pd.Categorical:
    """Read which sample each cell is from. Without `key`, that is ``obs["sample"]``, or all are one."""
    if key is None and keys.SAMPLE not in adata.obs:
        return pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), [only_name])
    return complete_labels(adata, key or keys.SAMPLE, "sample", "samples", MAX_SAMPLES)


def label_samples(adata: AnnData, samples: pd.Categorical, key: str) -> pd.Categorical:
    """Read a label that all cells of a sample share."""
    labels = read_labels(adata, key)
    spellings = pd.Index([label.strip().casefold() for label in labels.categories])
    if spellings.has_duplicates:
        alike = list(labels.categories[spellings.duplicated(keep=False)])
        raise ValueError(
            f"obs[{key!r}] has {alike[:10]}, which differ only in case or spaces. Spell each one way."
        )
    labels = of_samples(labels, samples, key)
    if labels.isna().any():
        logger.warning("%s have no %r, and are left out.", list(samples.categories[labels.isna()])[:10], key)
    return labels


def of_samples(values: pd.Categorical, samples: pd.Categorical, key: str) -> pd.Categorical:
    """Give each sample the value that all its cells have in ``obs[key]``."""
    codes = np.empty(len(samples.categories), values.codes.dtype)
    codes[samples.codes] = values.codes
    if len(mixed := np.flatnonzero(codes[samples.codes] != values.codes)):
        raise ValueError(
            f"The sample {samples[mixed[0]]!r} has several values in obs[{key!r}]. A sample is one specimen: "
            "if a donor gave several, name a column of specimens as sample_key= and the donors as pair_key=."
        )
    return pd.Categorical.from_codes(codes, values.categories).remove_unused_categories()


def control_condition(conditions: pd.Categorical, control: object, key: str) -> str:
    """Check the name of the control condition. By default it is the one with a usual name, or the first."""
    if len(conditions.categories) < 2:
        raise ValueError(
            f"obs[{key!r}] has only {list(conditions.categories)}. Name a column of two or more."
        )
    if control is None:
        usual = [name for name in conditions.categories if _USUAL_CONTROL.fullmatch(name)]
        control = usual[0] if len(usual) == 1 else conditions.categories[0]
        logger.warning("No control was named, so effects are relative to %r.", control)
    name = str(control)
    if name not in conditions.categories:
        raise KeyError(f"obs[{key!r}] has no condition {name!r}. {suggest(name, conditions.categories)}")
    return name
