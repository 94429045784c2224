"""Read from ``obs`` which samples are to be compared with which."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.access.columns import read_stages
from timeflow.access.markers import suggest
from timeflow.core.arrays import Ints
from timeflow.progress import logger

MAX_CONDITIONS = 50
_USUAL_CONTROL = re.compile(
    r"controls?|ctrl|healthy|normal|mock|sham|vehicle|untreated|unstim\w*|wt|wild.?type|baseline|pre|before",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Contrast:
    """Cases against controls, by their positions among the samples."""

    name: str
    cases: Ints
    controls: Ints

    @property
    def rows(self) -> Ints:
        """The cases, and then the controls."""
        return np.concatenate([self.cases, self.controls])


def label_samples(adata: AnnData, samples: pd.Categorical, key: str) -> pd.Categorical:
    """Read a label that all cells of a sample share."""
    labels = read_stages(adata, key)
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


def group_contrasts(groups: pd.Categorical, controls: Ints, pairs: pd.Categorical | None) -> list[Contrast]:
    """Set each group of samples against the `controls`."""
    contrasts = []
    for code, name in enumerate(groups.categories):
        cases = np.flatnonzero(groups.codes == code)
        contrasts.append(
            Contrast(name, cases, controls) if pairs is None else _paired(name, cases, controls, pairs)
        )
    return contrasts


def _paired(name: str, cases: Ints, controls: Ints, pairs: pd.Categorical) -> Contrast:
    sides = [pd.Series(rows, np.asarray(pairs[rows]))[pairs.codes[rows] >= 0] for rows in (cases, controls)]
    for side in sides:
        if side.index.has_duplicates:
            raise ValueError(
                f"{side.index[side.index.duplicated()][0]!r} has several samples in one condition. "
                "Give repeats of a specimen the same sample name, so that they are pooled."
            )
    both = sides[0].index.intersection(sides[1].index)
    if both.empty:
        raise ValueError(f"No sample of {name!r} has a partner among the controls. Leave out pair_key=.")
    if lone := list(sides[0].index.symmetric_difference(sides[1].index)):
        logger.warning("%s lack a partner, and are left out of the comparison of %r.", lone[:10], name)
    return Contrast(name, sides[0][both].to_numpy(), sides[1][both].to_numpy())
