"""Find several measures of one detector by their values, where their suffixes are in no table.

The suffixes of a file's measures recur from detector to detector. So do those of tandem dyes and of families
of antigens, and so the values must agree: in most detectors, one measure follows the other, or is as narrow
as a pulse's width.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from timeflow.numerics.arrays import Floats
from timeflow.panel import dyes
from timeflow.panel.markers import is_one_antigen

_SUFFIXED = re.compile(r"(.*?[^\W_])(?:[\W_]+|(?<=\d))([^\W\d_]+)\W*")
_SAME_PULSE = 0.9  # a correlation
_NARROW = 0.25  # a standard deviation over the mean; stains of one population have more
_FEWEST_EVENTS = 50


def split_suffix(name: str) -> tuple[str, str]:
    """Split off a last word of letters, unless it is a dye or part of an antigen's name."""
    found = _SUFFIXED.fullmatch(name)
    if not found or is_one_antigen(name) or dyes.without_dyes(found[2]) != found[2]:
        return name, ""
    return found[1], found[2]


def lesser_measures(names: Mapping[int, str], sample: Floats, preferred: set[int]) -> dict[int, int]:
    """Map columns of `sample` to the one that stands for their detector: a `preferred` one, or the widest."""
    stems: dict[str, dict[str, int]] = defaultdict(dict)
    for position, name in names.items():
        stem, suffix = split_suffix(name)
        stems[stem][suffix] = position
    groups = [own for own in stems.values() if len(own) > 1]
    if not groups or np.isfinite(sample[:, list(names)]).all(axis=1).sum() < _FEWEST_EVENTS:
        return {}
    sample = sample[np.isfinite(sample[:, list(names)]).all(axis=1)]
    sample = sample.clip(*np.quantile(sample, [0.001, 0.999], axis=0))
    spread = sample.std(axis=0)
    narrow = spread < _NARROW * sample.mean(axis=0)

    def related(one: int, other: int) -> bool:
        covariance = np.cov(sample[:, [one, other]].T, bias=True)[0, 1]
        return bool(narrow[one] != narrow[other] or covariance > _SAME_PULSE * spread[one] * spread[other])

    votes = defaultdict(list)
    for own in groups:
        for pair in combinations(sorted(own), 2):
            votes[pair].append(related(own[pair[0]], own[pair[1]]))
    fewest = min(2, len(stems))
    suffixes = {s for pair, own in votes.items() if sum(own) >= max(fewest, len(own) / 2) for s in pair}
    groups = [{s: i for s, i in own.items() if s in suffixes} for own in groups]

    def merit(suffix: str) -> tuple[float, ...]:
        """Judge a suffix in all its detectors, so that they get the same measure."""
        columns = [own[suffix] for own in groups if suffix in own]
        return -narrow[columns].mean(), np.log1p(spread[columns]).mean()

    lesser: dict[int, int] = {}
    for own in filter(None, groups):
        best = own[max(own, key=lambda suffix: (own[suffix] in preferred, *merit(suffix)))]
        lesser |= {position: best for position in own.values() if position != best}
    return lesser
