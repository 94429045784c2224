"""Test all three measures of a contrast, so that together they keep one error rate."""

from dataclasses import dataclass, replace

import numpy as np

from timeflow.core.cohort import profiles
from timeflow.core.cohort.inference import Difference, difference
from timeflow.core.cohort.regression import Design
from timeflow.core.cohort.summary import Summary

# Each measure's profiles, and its part of alpha. Apart, the many markers cannot drown the cells' numbers.
# The shares are a handful of tests, so even their small part is the most for each test.
_MEASURES = {
    "abundance": (profiles.abundance, 4),
    "share": (profiles.shares, 1),
    "marker": (profiles.expression, 3),
}
_FEWEST_DRAWS, _MOST_DRAWS = 2_000, 50_000
_DRAWS_IN_TAIL = 10  # So many draws of the null distribution lie beyond the level, if there can be enough.


@dataclass(frozen=True)
class Measured:
    """The samples' curves of one measure, their difference, and the least adjusted p-value possible."""

    profiles: profiles.Profiles
    difference: Difference
    least_p: float


def compare_measures(
    summary: Summary, design: Design, alpha: float, n_joint: int, rng: np.random.Generator
) -> dict[str, Measured]:
    """Test one of `n_joint` contrasts. The adjusted p-values allow for all of them, and for all measures."""
    measures = {name: own for name, own in _MEASURES.items() if summary.markers or name != "marker"}
    whole, results = n_joint * sum(part for _, part in measures.values()), {}
    for name, (measure, part) in measures.items():
        factor = whole / part
        n_draws = int(np.clip(_DRAWS_IN_TAIL * factor / alpha, _FEWEST_DRAWS, _MOST_DRAWS))
        curves = measure(summary, design.is_case)
        found = difference(curves, design, n_draws, rng)
        found = replace(found, p_adjusted=np.minimum(factor * found.p_adjusted, 1))
        results[name] = Measured(curves, found, factor / (n_draws + 1))
    return results
