"""Lineages as curves that share their start."""

from dataclasses import dataclass, field

import numpy as np

from timeflow.core.arrays import Floats, Mask


@dataclass(frozen=True)
class Tree:
    """The time at which each branch `starts`, the lineages that it `leads_to`, and their `shares` of cells.

    The trunk is no branch, so by default this is a single lineage.
    """

    starts: Floats = field(default_factory=lambda: np.zeros(0))
    leads_to: Mask = field(default_factory=lambda: np.zeros((0, 1), bool))
    shares: Floats = field(default_factory=lambda: np.ones(1))

    def __len__(self) -> int:
        return len(self.shares)

    def points(self, times: Floats) -> Floats:
        """Place the nodes, each time's lineages side by side, in a space with an axis for each branch.

        Lineages coincide until they part, and then drift apart. A kernel of this distance is a valid one,
        which that of the distance along the tree need not be.
        """
        since = np.maximum(times[:, None, None] - self.starts, 0) * self.leads_to.T
        return np.column_stack([np.repeat(times, len(self)), since.reshape(len(times) * len(self), -1)])
