"""The design of a study: its samples, batches, conditions, subjects and covariates, as ``obs`` holds them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.slots import entry
from timeflow.data.times import are_times, category_times
from timeflow.numerics.arrays import Floats, Mask
from timeflow.panel.matching import listed, suggest
from timeflow.progress import logger

MAX_SAMPLES, MAX_BATCHES, MAX_CONDITIONS = 10_000, 500, 50
TrendScale: TypeAlias = Literal["linear", "log", "rank"]
_USUAL_CONTROL = re.compile(
    r"controls?|ctrl|healthy|normal|mock|sham|vehicle|dmso|untreated|unstim\w*|wt|wild.?type|baseline|pre"
    r"|before",
    re.IGNORECASE,
)
# Values cannot tell three doses from three batches, but a word of the column's name usually does.
_QUANTITY = re.compile(r"age|dos(e|age)|conc(entration)?|weight|bmi|counts?|total|size|depth|n|pct|percent")
_GROUPING = re.compile(r"batch|run|plate|lane|chip|pool|site|rep(licate)?|sample|donor|patient|subject|id")
_FIRST_ROWS = 1_000
_DOSE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([^\d\s.,].*)?")
_PREFIXES = {"p": -12, "n": -9, "u": -6, "µ": -6, "μ": -6, "m": -3}


def are_anchors(adata: AnnData) -> Mask:
    """Flag the cells that were run only to align the batches, unless there are no others."""
    flags = adata.obs.get(keys.ANCHOR, pd.Series(False, adata.obs_names)).isin([True]).to_numpy()
    return flags & ~flags.all()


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
class Amounts:
    """Doses or times: their `labels` in rising order, and each label's `steps` above the lowest."""

    labels: pd.Categorical
    steps: Floats
    step: str  # what one is, such as "per tenfold rise in dose"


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

    def amounts(self, key: str, scale: TrendScale | None = None) -> Amounts:
        """Read what a trend follows: numbers, times, doses with units, or ordered categories."""
        labels = self.conditions(key, MAX_SAMPLES)
        numbers, unit = _numbers(labels, key)
        if not np.isfinite(numbers).all() or len(set(numbers)) < 2:
            raise ValueError(
                f"A trend needs two or more finite amounts, and obs[{key!r}] has {list(numbers[:10])}."
            )
        order = np.argsort(numbers, kind="stable")
        steps, step = _steps(numbers[order], scale, unit, key)
        logger.info("The trend in obs[%r] is measured %s.", key, step)
        return Amounts(labels.reorder_categories(labels.categories[order]), steps - steps[0], step)

    def subjects(self, key: str) -> pd.Categorical:
        """Read who gave the samples."""
        return _spelled_alike(self._labels(key, "subject", "subjects", MAX_SAMPLES), key)

    def covariates(self, names: Sequence[str], labels: Collection[str | None] = ()) -> pd.DataFrame:
        """Read what a test allows for, as categories or as floats. Some are known to be `labels`."""
        table = pd.DataFrame(index=range(self.adata.n_obs) if self.units is None else self.units.categories)
        for name in names:
            column = entry(self.adata.obs, name, "obs")
            if name in labels or self.holds_labels(name):
                table[name] = self._of_units(read_labels(self.adata, name), name)
                logger.info("obs[%r] is read as labels: %s.", name, listed(table[name].cat.categories))
            else:
                numbers = column.array if self.units is None else self._of_units(pd.Categorical(column), name)
                table[name] = pd.Series(numbers, table.index).astype(float)
                logger.info(
                    "obs[%r] is read as numbers, from %g to %g.", name, *table[name].agg(["min", "max"])
                )
        return table

    def groupings(self) -> dict[str, pd.Categorical]:
        """Find the user's columns in which each sample has one value."""
        assert self.units is not None
        codes, found = self.units.codes, {}
        first = np.unique(codes, return_index=True)[1]
        for name, column in self.adata.obs.items():
            if str(name).startswith(keys.TIMEFLOW):
                continue
            # Most columns vary from cell to cell, which their first rows show.
            if column.iloc[:_FIRST_ROWS].astype(str).groupby(codes[:_FIRST_ROWS]).nunique().max() == 1:
                values = pd.Categorical(column if column.dtype != object else column.map(str, "ignore"))
                if (values.codes[first][codes] == values.codes).all():
                    found[str(name)] = values[first]
        return found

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
                "as subject_key=."
            )
        return pd.Categorical.from_codes(codes, dtype=values.dtype).remove_unused_categories()

    def holds_labels(self, name: str) -> bool:
        """Tell numbered batches from amounts: by the type, then by the name, and then by the repeats."""
        column = entry(self.adata.obs, name, "obs")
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


def _numbers(labels: pd.Categorical, key: str) -> tuple[Floats, str | None]:
    """Give the amount that each category names, and their unit. Categories with only an order have none."""
    names = labels.categories
    if not (plain := pd.to_numeric(names, errors="coerce")).hasnans:
        return plain.to_numpy(float), ""
    doses = [_DOSE.fullmatch("0" if _USUAL_CONTROL.fullmatch(name) else name.strip()) for name in names]
    if all(doses) and (found := _in_one_unit([(float(dose[1]), dose[2] or "") for dose in doses if dose])):
        return found
    times, _, unit = category_times(names, np.arange(len(names)) if labels.ordered else None, key)
    return times, unit if unit or are_times(names) else None


def _in_one_unit(doses: list[tuple[float, str]]) -> tuple[Floats, str] | None:
    """Convert doses such as 10 nM and 1 µM to their smallest unit. Zero needs none."""
    powers = {unit: _PREFIXES.get(unit[0], 0) if len(unit) > 1 else 0 for number, unit in doses if number}
    if len({unit[1:] if power else unit for unit, power in powers.items()}) != 1:
        return None
    least = min(powers, key=lambda unit: powers[unit])
    return np.array([number * 10 ** (powers.get(unit, 0) - powers[least]) for number, unit in doses]), least


def _steps(numbers: Floats, scale: TrendScale | None, unit: str | None, key: str) -> tuple[Floats, str]:
    """Put rising numbers on a scale. By default, those that span a decade get that which spaces them best.

    On a line through 0, 1, 10 and 100, the last dose alone would decide the slope. Among logarithms, zero
    lies one usual step below the lowest dose.
    """
    levels, places = np.unique(numbers, return_inverse=True)
    if scale == "rank" or unit is None:
        return places.astype(float), f"per step of {key}"
    logs = np.log10(levels[levels > 0])
    if levels[0] >= 0 and len(logs) > 1:
        spaced = np.r_[logs[0] - np.diff(logs).mean(), logs][-len(levels) :]
        linear, logarithmic = np.corrcoef([np.arange(len(levels)), levels, spaced])[0, 1:].round(9)
        if scale == "log" or (scale is None and np.ptp(logs).round(9) >= 1 and logarithmic > linear):
            return spaced[places], f"per tenfold rise in {key}"
    if scale == "log":
        raise ValueError(
            f"A logarithmic trend needs two amounts above 0 in obs[{key!r}], and none below. "
            "Pass trend='linear'."
        )
    return numbers, f"per {unit or 'unit'} of {key}"


def _spelled_alike(labels: pd.Categorical, key: str) -> pd.Categorical:
    spellings = pd.Index([label.strip().casefold() for label in labels.categories])
    if spellings.has_duplicates:
        alike = list(labels.categories[spellings.duplicated(keep=False)])
        raise ValueError(
            f"obs[{key!r}] has {alike[:10]}, which differ only in case or spaces. Spell each one way."
        )
    return labels
