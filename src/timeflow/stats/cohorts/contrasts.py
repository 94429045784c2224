"""Lay out which samples are compared with which, and what each comparison allows for."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import Ints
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


def design_matrix(covariates: pd.DataFrame, contrast: Contrast) -> DesignMatrix:
    """Lay out a contrast, cases first. Refuse covariates of the samples that cannot be told from it."""
    if covariates.columns.empty:
        return _laid_out(covariates, contrast)
    table = covariates.iloc[contrast.rows]
    for name, column in table.items():
        if (unknown := column.isin([np.nan, np.inf, -np.inf])).any():
            raise ValueError(
                f"{list(table.index[unknown])[:10]} have no value for the covariate {name!r}. "
                "Fill it in, or leave those samples out."
            )
    design = _laid_out(table, contrast)
    if design.confounded:
        alone = [name for name in table if _laid_out(table[[name]], contrast).confounded]
        subject = f"The covariate {alone[0]!r}" if alone else f"The combination of {list(table)}"
        raise ValueError(
            f"{subject} coincides with the condition: it tells {contrast.name!r} from the controls, so "
            "no test can tell their effects apart. Leave it out, and read every finding as due to either."
        )
    return design


def _laid_out(table: pd.DataFrame, contrast: Contrast) -> DesignMatrix:
    factors = [column.cat.codes.to_numpy() for _, column in table.select_dtypes("category").items()]
    numbers = [column.to_numpy() for _, column in table.select_dtypes("number").items()]
    return DesignMatrix.of(np.arange(len(contrast.rows)) < len(contrast.cases), factors, numbers)
