"""The design of a study: its samples, batches, conditions, subjects and covariates, as ``obs`` holds them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.slots import entry
from timeflow.numerics.arrays import Mask
from timeflow.panel.matching import listed, suggest
from timeflow.progress import logger

MAX_SAMPLES, MAX_BATCHES, MAX_CONDITIONS = 10_000, 500, 50
_USUAL_CONTROL = re.compile(
    r"controls?|ctrl|healthy|normal|mock|sham|vehicle|untreated|unstim\w*|wt|wild.?type|baseline|pre|before",
    re.IGNORECASE,
)
# Values cannot tell three doses from three batches, but a word of the column's name usually does.
_QUANTITY = re.compile(r"age|dos(e|age)|conc(entration)?|weight|bmi|counts?|total|size|depth|n|pct|percent")
_GROUPING = re.compile(r"batch|run|plate|lane|chip|pool|site|rep(licate)?|sample|donor|patient|subject|id")


def read_labels(adata: AnnData, key: str, order: Sequence[str] | None = None) -> pd.Categorical:
    """Read any column as text. With an `order`, these are the categories, and other cells have none."""
    column = pd.Categorical(entry(adata.obs, key, "obs"))
    codes, names = pd.factorize(np.array([str(label) for label in column.categories], object))  # 1 is "1".
    codes = np.append(codes, -1).astype(column.codes.dtype)[column.codes]
    labels = pd.Categorical.from_codes(codes, list(names), column.ordered)
    if order is None:
        return labels.remove_unused_categories()
    wanted = [str(stage) for stage in order]
    for stage in wanted:
        if stage not in labels.categories:
            raise KeyError(f"obs[{key!r}] has no stage {stage!r}. {suggest(stage, labels.categories)}")
    return labels.set_categories(wanted, ordered=True)


def only(labels: pd.Categorical, cells: Mask | np.bool_) -> pd.Categorical:
    """Take their labels from all other cells. pandas 3 shares codes read-only, so these are new ones."""
    return pd.Categorical.from_codes(np.where(cells, labels.codes, -1), dtype=labels.dtype)


@dataclass(frozen=True)
class Design:
    """Reads each column by its role, with a row for each cell or, if `units` are given, for each sample."""

    adata: AnnData
    units: pd.Categorical | None = None  # each cell's sample, in each of which all cells must then agree

    def samples(self, key: str | None, only_name: str = "sample") -> pd.Categorical:
        """Read the samples. Without `key`, those are in ``obs["sample"]``, or all cells are one."""
        if key is None and keys.SAMPLE not in self.adata.obs:
            return pd.Categorical.from_codes(np.zeros(self.adata.n_obs, np.int8), [only_name])
        return self._labels(key or keys.SAMPLE, "sample", "samples", MAX_SAMPLES)

    def batches(self, key: str) -> pd.Categorical:
        """Read what was prepared together."""
        return self._labels(key, "batch", "batches", MAX_BATCHES)

    def conditions(self, key: str, most: int = MAX_CONDITIONS) -> pd.Categorical:
        """Read what is compared."""
        return _spelled_alike(self._labels(key, "condition", "conditions", most), key)

    def subjects(self, key: str) -> pd.Categorical:
        """Read who gave the samples."""
        return _spelled_alike(self._labels(key, "subject", "subjects", MAX_SAMPLES), key)

    def covariates(self, names: Sequence[str], labels: Collection[str | None] = ()) -> pd.DataFrame:
        """Read what a test allows for, as categories or as floats. Some are known to be `labels`."""
        table = pd.DataFrame(index=range(self.adata.n_obs) if self.units is None else self.units.categories)
        for name in names:
            column = entry(self.adata.obs, name, "obs")
            if name in labels or self._holds_labels(name, column):
                table[name] = self._of_units(read_labels(self.adata, name), name)
                logger.info("obs[%r] is read as labels: %s.", name, listed(table[name].cat.categories))
            else:
                numbers = column.array if self.units is None else self._of_units(pd.Categorical(column), name)
                table[name] = pd.Series(numbers, table.index).astype(float)
                logger.info(
                    "obs[%r] is read as numbers, from %g to %g.", name, *table[name].agg(["min", "max"])
                )
        return table

    def _labels(self, key: str, role: str, roles: str, most: int) -> pd.Categorical:
        labels = self._of_units(read_labels(self.adata, key), key)
        if len(labels.categories) > most:
            raise ValueError(
                f"obs[{key!r}] has {len(labels.categories):,} values, and the limit is {most:,}. "
                f"Name a column of {roles}."
            )
        if (missing := labels.isna()).any():
            if self.units is None:
                raise ValueError(
                    f"{missing.sum():,} cells have no {role} in obs[{key!r}]. Label or drop them."
                )
            logger.warning("%s have no %r, and are left out.", list(self.units.categories[missing])[:10], key)
        logger.info("obs[%r] is read as the %s %s.", key, roles, listed(labels.categories))
        return labels

    def _of_units(self, values: pd.Categorical, key: str) -> pd.Categorical:
        """Give each sample the value that all its cells have."""
        if self.units is None:
            return values
        codes = np.empty(len(self.units.categories), values.codes.dtype)
        codes[self.units.codes] = values.codes
        if len(mixed := np.flatnonzero(codes[self.units.codes] != values.codes)):
            raise ValueError(
                f"The sample {self.units[mixed[0]]!r} has several values in obs[{key!r}]. A sample is one "
                "specimen: if a donor gave several, name a column of specimens as sample_key= and the donors "
                "as pair_key=."
            )
        return pd.Categorical.from_codes(codes, values.categories).remove_unused_categories()

    def _holds_labels(self, name: str, column: pd.Series) -> bool:
        """Tell numbered batches from amounts: by the type, then by the name, and then by the repeats."""
        if column.dtype.kind not in "iuf":
            return True
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        if any(map(_QUANTITY.fullmatch, words)) or (column.dropna() % 1).any():
            return False
        if any(map(_GROUPING.fullmatch, words)):
            return True
        if column.dtype.kind == "f":
            return False
        # Each sample counts once, so that a column is read alike for cells and for samples.
        samples = self.adata.obs.get(keys.SAMPLE) if self.units is None else self.units
        if samples is not None:
            pairs = pd.DataFrame({"sample": samples, "value": column}).drop_duplicates()
            column = pairs["value"] if pairs["sample"].is_unique else column
        sizes = column.value_counts()
        counts_up = sizes.index.min() in (0, 1) and np.ptp(sizes.index) == len(sizes) - 1
        return bool(sizes.min() > 1 or (counts_up and sizes.max() > 1))


def control_condition(conditions: pd.Categorical, control: object, key: str) -> str:
    """Find the control among the conditions. By default it is the one with a usual name, or the first."""
    names = conditions.categories
    if len(names) < 2:
        raise ValueError(f"obs[{key!r}] has only {list(names)}. Name a column of two or more.")
    if control is None:
        usual = [name for name in names if _USUAL_CONTROL.fullmatch(name)]
        control = usual[0] if len(usual) == 1 else names[0]
        logger.warning("No control was named, so effects are relative to %r.", control)
    if (name := str(control)) in names:
        return name
    # A dose of 0 is "0.0" in a column that also holds 0.5.
    if (
        len(equal := names[pd.to_numeric(names, errors="coerce") == pd.to_numeric(name, errors="coerce")])
        == 1
    ):
        return equal[0]
    raise KeyError(f"obs[{key!r}] has no condition {name!r}. {suggest(name, names)}")


def _spelled_alike(labels: pd.Categorical, key: str) -> pd.Categorical:
    spellings = pd.Index([label.strip().casefold() for label in labels.categories])
    if spellings.has_duplicates:
        alike = list(labels.categories[spellings.duplicated(keep=False)])
        raise ValueError(
            f"obs[{key!r}] has {alike[:10]}, which differ only in case or spaces. Spell each one way."
        )
    return labels
