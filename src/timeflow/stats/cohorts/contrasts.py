"""Lay out which samples are compared with which, and what each comparison allows for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.data.design import of_samples
from timeflow.data.slots import entry
from timeflow.numerics.arrays import Floats, Ints
from timeflow.progress import logger
from timeflow.stats.cohorts.least_squares import DesignMatrix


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


@dataclass(frozen=True)
class Covariates:
    """A row for each sample. Categorical columns are labels, and the others are numbers."""

    table: pd.DataFrame

    @classmethod
    def read(cls, adata: AnnData, samples: pd.Categorical, names: Sequence[str]) -> Self:
        """Read ``obs`` columns whose value all cells of a sample share."""
        table = pd.DataFrame(index=samples.categories)
        for name in names:
            column = entry(adata.obs, name, "obs")
            values = pd.Series(of_samples(pd.Categorical(column), samples, name), table.index)
            is_number = column.dtype.kind == "f" or (column.dtype.kind in "iu" and not _are_labels(values))
            table[name] = values.astype(float) if is_number else values.cat.rename_categories(str)
        return cls(table)

    def with_labels(self, name: str, labels: pd.Categorical) -> Self:
        """Add a categorical covariate."""
        return type(self)(self.table.assign(**{name: labels}))

    @property
    def numeric(self) -> list[str]:
        """The names of those that are numbers."""
        return list(self.table.select_dtypes("number"))

    def design(self, contrast: Contrast) -> DesignMatrix:
        """Lay out a contrast, cases first. Refuse covariates that cannot be told from it."""
        if self.table.columns.empty:
            return self._design(contrast, [])
        table = self.table.iloc[contrast.rows]
        for name, column in table.items():
            unknown = ~np.isfinite(column) if name in self.numeric else column.isna()
            if unknown.any():
                raise ValueError(
                    f"{list(table.index[unknown])[:10]} have no value for the covariate {name!r}. "
                    "Fill it in, or leave those samples out."
                )
        design = self._design(contrast, list(table))
        if design.confounded:
            alone = [name for name in table if self._design(contrast, [name]).confounded]
            subject = f"The covariate {alone[0]!r}" if alone else f"The combination of {list(table)}"
            raise ValueError(
                f"{subject} coincides with the condition: it tells {contrast.name!r} from the controls, so "
                "no test can tell their effects apart. Leave it out, and read every finding as due to either."
            )
        return design

    def _design(self, contrast: Contrast, names: list[str]) -> DesignMatrix:
        factors: list[Ints] = []
        numbers: list[Floats] = []
        for name in names:
            column = self.table[name].iloc[contrast.rows]
            if name in self.numeric:
                numbers.append(column.to_numpy())
            else:
                factors.append(column.cat.codes.to_numpy())
        return DesignMatrix.of(np.arange(len(contrast.rows)) < len(contrast.cases), factors, numbers)


def _are_labels(whole_numbers: pd.Series) -> bool:
    """Batches and donors are often numbered. Unlike ages, their numbers count up from 1, or all repeat."""
    sizes = whole_numbers.value_counts()
    counted = sizes.index.astype(int).min() in (0, 1) and np.ptp(sizes.index.astype(int)) == len(sizes) - 1
    return bool(sizes.min() > 1 or (counted and sizes.max() > 1))
