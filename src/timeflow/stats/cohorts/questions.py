"""Turn one or two columns of conditions into what is asked: differences, a trend, or interactions."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import pandas as pd

from timeflow import keys
from timeflow.data.design import MAX_CONDITIONS, MAX_SAMPLES, Design, TrendScale, control_condition
from timeflow.numerics.arrays import Ints
from timeflow.progress import logger
from timeflow.stats.cohorts.least_squares import MIN_SAMPLES


@dataclass(frozen=True)
class Question:
    """What an effect is. `terms` has a column for each condition, and the samples' positions as its index.

    A term is 1 for cases and 0 for controls, or the steps of a trend. Their product is tested.
    """

    name: str
    meaning: str
    terms: pd.DataFrame
    has_controls: bool = True


@dataclass(frozen=True)
class Condition:
    """A column's `labels`, the `control` or the lowest amount among them, and what is asked of it alone."""

    labels: pd.Categorical
    control: str
    questions: list[Question]

    @classmethod
    def of_groups(cls, design: Design, key: str, control: object, each_sample: bool = False) -> Self:
        """Set each group against the control, or each of its samples."""
        labels = design.conditions(key, MAX_SAMPLES if each_sample else MAX_CONDITIONS)
        control = control_condition(labels, control, key)
        cases, controls = labels.remove_categories(control), np.flatnonzero(labels == control)
        return cls(
            labels, control, _against(_singly(design, cases) if each_sample else cases, controls, control)
        )

    @classmethod
    def of_reference(cls, design: Design, key: str | None, n_donors: int, each_sample: bool) -> Self:
        """Set each group, or each sample, against a reference's donors, who follow the samples."""
        most = MAX_SAMPLES if each_sample else MAX_CONDITIONS
        labels = _singly(design) if key is None else design.conditions(key, most)
        cases, donors = _singly(design, labels) if each_sample else labels, len(labels) + np.arange(n_donors)
        return cls(labels, keys.REFERENCE, _against(cases, donors, keys.REFERENCE))

    @classmethod
    def of_amounts(cls, design: Design, key: str, control: object, scale: TrendScale | None) -> Self:
        """Follow a dose or a time through all samples that have one."""
        amounts = design.amounts(key, scale)
        labels, lowest = amounts.labels, amounts.labels.categories[0]
        if control is not None and control_condition(labels, control, key) != lowest:
            raise ValueError(
                f"The trend starts from {lowest!r}, the lowest in obs[{key!r}]. Name no control for it."
            )
        rows = np.flatnonzero(labels.codes >= 0)
        terms = pd.DataFrame(amounts.steps[labels.codes[rows]], rows)
        return cls(labels, lowest, [Question(key, f"change {amounts.step}", terms, has_controls=False)])

    def crossed(self, second: Self) -> list[Question]:
        """Ask whether each effect of a `second` condition differs between each group and the controls."""
        if (n_pairs := len(self.questions) * len(second.questions)) > MAX_CONDITIONS:
            raise ValueError(
                f"That is {n_pairs:,} interactions, and the limit is {MAX_CONDITIONS}. If the second "
                "condition is a dose or a time, pass trend=True."
            )
        questions, lacking = [], []
        for group, change in product(self.questions, second.questions):
            name = f"{group.name} × {change.name}"
            terms = group.terms.join(change.terms[0].rename(1), how="inner")
            if (terms.groupby(0)[1].nunique() > 1).sum() < 2:
                lacking.append(name)
            else:
                effect = f"difference {change.meaning}" if change.has_controls else change.meaning
                meaning = f"{effect} in {group.name}, less that in {self.control}"
                questions.append(Question(name, meaning, terms))
        if not questions:
            raise ValueError(
                "An interaction needs two values of the second condition both in a group and in the "
                "controls, and no group has those. Compare by one condition."
            )
        if lacking:
            logger.warning("%s lack samples of some combination, and are not tested.", lacking[:10])
        return questions


def only_a_trend(design: Design, key: str) -> bool:
    """Tell whether a column holds several numbers, none of which has samples enough to be a group."""
    if design.holds_labels(key):
        return False
    sizes = design.conditions(key, MAX_SAMPLES).value_counts()
    if found := len(sizes) > 2 and sizes.max() < MIN_SAMPLES:
        logger.warning("No value of obs[%r] has samples enough for a group, so its trend is tested.", key)
    return bool(found)


def _singly(design: Design, chosen: pd.Categorical | None = None) -> pd.Categorical:
    """Make a group of each sample, or of each that has a label."""
    assert design.units is not None
    names = design.units.categories
    return pd.Categorical(names).set_categories(names if chosen is None else names[chosen.codes >= 0])


def _against(groups: pd.Categorical, controls: Ints, control: str) -> list[Question]:
    questions = []
    for code, name in enumerate(groups.categories):
        cases = np.flatnonzero(groups.codes == code)
        term = np.repeat([1.0, 0.0], [len(cases), len(controls)])
        questions.append(Question(name, f"{name} − {control}", pd.DataFrame(term, np.r_[cases, controls])))
    return questions
