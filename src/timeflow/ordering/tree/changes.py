"""Tell how the markers or genes change from some states to others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from timeflow.numerics.arrays import Floats

_LISTED = 3
_FEWEST = 5  # Fewer markers may well all move one way.
_UNIFORM = 0.85  # The cosine between the markers' changes and an equal change of all.


class Markers(NamedTuple):
    """The `levels` of the markers or genes with these `names`, as states × markers."""

    levels: Floats
    names: Sequence[str]

    def changes(self, before: Floats, after: Floats) -> tuple[str, str]:
        """List those that rise most and fall most between two weightings of the states."""
        difference = (after / after.sum() - before / before.sum()) @ self.levels
        ranked = np.argsort(-np.abs(difference))[:_LISTED]
        ranked = ranked[np.abs(difference[ranked]) > np.abs(difference).max(initial=0) / 2]
        rising, falling = ([self.names[i] for i in ranked if sign * difference[i] > 0] for sign in (1, -1))
        return ", ".join(rising), ", ".join(falling)

    def in_words(self, before: Floats, after: Floats) -> str:
        """Say what the cells `after` have more and less of."""
        pairs = zip(("more", "less"), self.changes(before, after), strict=True)
        return " and ".join(f"{word} {names}" for word, names in pairs if names) or "other values"

    def common_trend(self, time: Floats, weights: Floats) -> str:
        """Say "rise" or "fall" if nearly all do so in `time`, as they do with a cell's size or depth."""
        if len(self.names) < _FEWEST:
            return ""
        slopes = (weights * (time - np.average(time, weights=weights))) @ self.levels
        # Square roots keep a few abundant genes from outweighing the rest.
        slopes = np.sign(slopes) * np.sqrt(np.abs(slopes))
        if abs(slopes.mean()) <= _UNIFORM * np.sqrt(np.mean(slopes**2)):
            return ""
        return "rise" if slopes.mean() > 0 else "fall"
