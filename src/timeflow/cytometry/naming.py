"""Name populations by the markers that set them apart."""

import re
from collections.abc import Sequence

import numpy as np

from timeflow.core.arrays import Floats

_SECOND_MARKER = 0.4  # A second marker is named if it stands out by this share of the first.


def marker_names(levels: Floats, baseline: Floats, markers: Sequence[str]) -> list[str]:
    """Give each row of `levels` a unique name, such as "CD19+ CD20+", against the others and `baseline`."""
    names: list[str] = []
    for row, level in enumerate(levels):
        others = np.vstack([np.delete(levels, row, axis=0), baseline])
        # A marker counts most if no other population has it, and somewhat if few do.
        brighter = 2 * level - others.max(axis=0) - np.median(others, axis=0)
        dimmer = others.min(axis=0) - level
        sign, contrast = ("+", brighter) if brighter.max() >= dimmer.max() else ("-", dimmer)
        best = np.argsort(-contrast, kind="stable")
        count = 1 + int(len(best) > 1 and contrast[best[1]] >= _SECOND_MARKER * contrast[best[0]])
        name = " ".join(f"{_short(markers[marker])}{sign}" for marker in best[:count])
        repeats = sum(earlier.partition(" #")[0] == name for earlier in names)
        names.append(f"{name} #{repeats + 1}" if repeats else name)
    return names


def _short(marker: str) -> str:
    """Drop the dye or isotope around a single CD number, as in "148-CD34" or "BUV395.CD11b"."""
    numbers = re.findall(r"(?<![A-Za-z0-9])CD\d+[A-Za-z]*(?:[-_/.]\d+(?![A-Za-z0-9]))?", marker)
    return numbers[0] if len(numbers) == 1 else marker
