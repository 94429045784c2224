"""Lay out which samples answer a question, and what the answer allows for.

The subject is the unit of replication, however many samples it gave. Between subjects, it gives the mean of
its samples. Within subjects, it gives their change with the condition. These are the strata of a split plot.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_means, within_groups
from timeflow.stats.cohorts.inference import least_effects
from timeflow.stats.cohorts.least_squares import DesignMatrix, Layout
from timeflow.stats.cohorts.questions import Question
from timeflow.trajectory.summary import Summary


@dataclass(frozen=True)
class Contrast:
    """A question, and the samples that answer it, by their positions."""

    question: Question
    rows: Ints
    subjects: Ints
    within: bool  # whether the subjects are their own controls
    layout: Layout
    tolerance: float  # the share of the information on the effect that the covariates leave

    @property
    def name(self) -> str:
        """The name of the group, the trend or the interaction."""
        return self.question.name

    @property
    def is_case(self) -> Mask:
        """Which of the rows are cases. In a trend all are."""
        return (self.question.terms.loc[self.rows, 0] > 0).to_numpy() | (not self.question.has_controls)

    @property
    def sizes(self) -> list[int]:
        """The numbers of subjects among the cases and the controls."""
        return [len(np.unique(self.subjects[side])) for side in (self.is_case, ~self.is_case)]


def strata(
    question: Question, covariates: pd.DataFrame, subjects: Ints, paired: bool = False
) -> list[Contrast]:
    """Give the ways to answer a question: between subjects, unless they are `paired`, and within them.

    Samples whose subject is −1 are left out. Covariates that cannot be told from the condition are refused.
    """
    terms = question.terms[subjects[question.terms.index] >= 0]
    table = covariates.iloc[terms.index] if len(covariates.columns) else pd.DataFrame(index=terms.index)
    for name, column in table.items():
        if (unknown := column.isin([np.nan, np.inf, -np.inf])).any():
            raise ValueError(
                f"{list(table.index[unknown])[:10]} have no value for the covariate {name!r}. "
                "Fill it in, or name those samples in exclude=."
            )
    values, subjects = terms.to_numpy(), pd.factorize(subjects[terms.index])[0]
    varies = (terms.groupby(subjects).transform("nunique") > 1).to_numpy()
    found, refusal = [], None
    for within in map(np.array, list(product([False, True], repeat=values.shape[1]))[paired:]):
        if not (own := varies[:, within].all(axis=1)).any():
            continue
        stratum = _Stratum(values[own], pd.factorize(subjects[own])[0], within)
        if (bare := stratum.layout(table.iloc[own, :0])).design.confounded:
            continue
        if (layout := stratum.layout(table[own])).design.confounded:
            alone = [name for name in table if stratum.layout(table.loc[own, [name]]).design.confounded]
            refusal = f"The covariate {alone[0]!r}" if alone else f"The combination of {list(table)}"
            continue
        tolerance = layout.design.tolerance / bare.design.tolerance
        rows = terms.index.to_numpy()[own]
        found.append(Contrast(question, rows, subjects[own], bool(within.any()), layout, tolerance))
    if found:
        return [contrast for contrast in found if contrast.layout.design.testable] or found[-1:]
    if refusal:
        raise ValueError(
            f"{refusal} coincides with the condition: it tells {question.name!r} from the controls, so "
            "no test can tell their effects apart. Leave it out, and read every finding as due to either."
        )
    if paired:
        raise ValueError(
            f"No sample of {question.name!r} has a partner among the controls. Leave out pair_key=."
        )
    raise ValueError(f"Too few samples have a subject to estimate {question.name!r}. Fill the subjects in.")


def most_precise(contrasts: Sequence[Contrast], summary: Summary) -> Contrast:
    """Choose the stratum that loses least to the best one, on average over all curves."""
    if len(contrasts) == 1:
        return contrasts[0]
    least = np.ma.masked_invalid(
        [least_effects(summary.of_samples(own.rows), own.layout) for own in contrasts]
    )
    return contrasts[(least / least.min(axis=0)).mean(axis=1).argmin()]


class _Stratum:
    """Averages each subject's samples, apart on each side of its own mean for the terms that are `within`.

    Samples weigh as far as they lie from that mean, so the line through both sides is their regression.
    """

    def __init__(self, terms: Floats, subjects: Ints, within: Mask) -> None:
        self._terms, away = terms, within_groups(terms, subjects)[:, within]
        self._weights, sides = np.abs(away).prod(axis=1), (away > 0) * 2 ** np.arange(away.shape[1])
        self._units = pd.factorize(4 * subjects + sides.sum(axis=1))[0]
        self._first = np.unique(self._units, return_index=True)[1]
        # Each subject has its own level, and if two conditions vary within it, its own effect of each.
        self._blocks = [(4 * subjects + sides.sum(axis=1) - own)[self._first] for own in sides.T]

    def layout(self, covariates: pd.DataFrame) -> Layout:
        """Allow for the covariates of the samples, and in an interaction for each condition alone."""
        terms = list(map(self._mean, self._terms.T))
        factors, numbers = list(self._blocks), terms * (len(terms) > 1)
        for _, column in covariates.select_dtypes("category").items():
            codes = column.cat.codes.to_numpy()
            if (codes[self._first][self._units] == codes).all():
                factors.append(codes[self._first])
            else:
                numbers += [self._mean(1.0 * (codes == code)) for code in np.unique(codes)]
        numbers += [self._mean(column.to_numpy()) for _, column in covariates.select_dtypes("number").items()]
        arms = np.dot([1, 2][: len(terms)], [term > term.mean() for term in terms])
        design = DesignMatrix.of(self._mean(self._terms.prod(axis=1)), factors, numbers, arms)
        return Layout(design, self._units, self._weights)

    def _mean(self, column: Floats) -> Floats:
        """Average each unit. Means that differ by rounding alone would pass for a column of their own."""
        low, span = column.min(), np.ptp(column) or 1
        return low + span * group_means((column - low) / span, self._units, self._weights).round(12)


def dependent_groupings(contrast: Contrast, columns: Iterable[tuple[str, Ints]]) -> dict[str, Ints]:
    """Keep the labels that join units on one side of a comparison. Their likeness passes for an effect."""
    design, units = contrast.layout.design, contrast.layout.units
    first, found = np.unique(units, return_index=True)[1], {}
    tested = design.unexplained(design.tested[:, None])[:, 0]
    for name, labels in columns:
        codes = labels[contrast.rows]
        if (codes[first][units] == codes).all():
            # Units without a label share nothing.
            codes = pd.factorize(np.where(codes[first] < 0, -1 - np.arange(len(first)), codes[first]))[0]
            if (np.bincount(codes, tested) ** 2).sum() > (1 + 1e-9) * (tested**2).sum():
                found[name] = codes
    return found
