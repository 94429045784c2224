"""Give first guesses of the cells' times from their neighbours, and keep both ways where those are unsure.

The likelihood is a poor judge of which cells of a capture are ahead. Turning a capture round changes it by
little, and real cells depart from the model in ways that often favour the wrong direction. The graph only
asks whose neighbours were captured later.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.special import ndtri

from timeflow.course.learning import decisive
from timeflow.course.model import Model, State
from timeflow.course.variational import improve, places
from timeflow.numerics.arrays import TINY, Floats, Ints, Mask
from timeflow.numerics.groups import within_groups

_NEIGHBORS = 10
_NEAR_SHARE = 0.3  # A cell also links to this share of each adjacent capture,
_ACROSS = 0.01  # with this much of the weight of its neighbours, so that no capture is an island.
_ANCHORING, _GRAPH_STEPS = 0.1, 50
_RESAMPLES = 20
_HOME = 1.3  # A state must be this much commoner in another capture than in a cell's own, to belong there.

_MEMBERS = 4
_MOST_TRIED = 12


def capture_graph(values: Floats, captures: Ints) -> Floats:
    """Give a dense graph. A cell links to hundreds of others, which an Index would be slow to keep sorted."""
    values = values.astype(np.float32)
    # Each row lacks a constant, which changes no order.
    distances = np.einsum("ij,ij->i", values, values) - 2 * values @ values.T
    np.fill_diagonal(distances, np.inf)
    links, everyone = np.zeros_like(distances), np.arange(len(values))

    def link(rows: Ints, among: Ints, k: int, weight: float) -> None:
        nearest = np.argpartition(distances[np.ix_(rows, among)], k - 1, axis=1)[:, :k]
        links[rows[:, None], among[nearest]] += weight / k

    members = [np.flatnonzero(captures == capture) for capture in range(captures.max() + 1)]
    for rows in members:
        # With more neighbours than that, all cells of a small capture would have the same ones.
        link(rows, everyone, min(_NEIGHBORS, max(2, int(_NEAR_SHARE * len(rows))), len(values) - 1), 1)
    for rows, other in [*pairwise(members), *pairwise(members[::-1])]:
        link(rows, other, int(np.ceil(_NEAR_SHARE * len(other))), _ACROSS)
    return links + links.T


def home_captures(links: Floats, captures: Ints) -> Ints:
    """Find the capture in which each cell's state is commonest: an earlier one, if the cell stalled."""
    steps, own = (
        links / links.sum(axis=1, keepdims=True),
        np.eye(captures.max() + 1, dtype=np.float32)[captures],
    )
    density = own
    for _ in range(2):
        density = steps @ (steps @ (steps @ (density / (density.sum(axis=0) + TINY))))
        homes = (density * np.where(own, _HOME, 1)).argmax(axis=1)
        density = np.eye(own.shape[1], dtype=np.float32)[homes]
    return homes


def outward_leads(links: Floats, values: Floats, captures: Ints) -> Floats:
    """Give the distance of each cell's neighbourhood from the first capture."""
    degrees = links.sum(axis=1, keepdims=True)
    smooth = links @ (links @ values.astype(np.float32) / degrees) / degrees
    return np.linalg.norm(smooth - values[captures == 0].mean(axis=0), axis=1)


@dataclass(frozen=True)
class Directions:
    """How far each cell `leads` its capture, cells × graphs: the whole graph, and then resamples of it."""

    captures: Ints
    leads: Floats

    @classmethod
    def of(cls, links: Floats, captures: Ints, phases: Floats | None, rng: np.random.Generator) -> Self:
        """Smooth the cells' `captures`, or on a cycle the captures' `phases`, over the graph.

        This is label propagation, ``s ← (P s + a s₀) / (1 + a)`` (Zhou et al. 2004). The resamples are a
        Bayesian bootstrap of the cells (Rubin 1981).
        """
        weights = np.column_stack([np.ones(len(links)), rng.exponential(size=(len(links), _RESAMPLES))])
        weights = weights.astype(np.float32)
        degrees = links @ weights + TINY

        def smoothed(own: Floats | Ints) -> Floats:
            smooth = own = own[:, None].astype(np.float32)
            for _ in range(_GRAPH_STEPS):
                smooth = (links @ (weights * smooth) / degrees + _ANCHORING * own) / (1 + _ANCHORING)
            return smooth

        if phases is None:
            return cls(captures, smoothed(captures) - captures[:, None])
        circle = smoothed(np.cos(phases)[captures]) + 1j * smoothed(np.sin(phases)[captures])
        return cls(captures, np.angle(circle * np.exp(-1j * phases)[captures, None]))

    def away_from_start(self, outward: Floats) -> Self | None:
        """Let the later captures run `outward`, if one runs back towards the first.

        That happens where captures overlap, and differ more in their mix of cells than in progress.
        """
        agreement = np.bincount(self.captures, within_groups(outward, self.captures) * self.leads[:, 0])
        if (agreement[1:] >= 0).all():
            return None
        return replace(self, leads=np.where(self.captures[:, None] > 0, outward[:, None], self.leads))

    def times(self, centres: Floats, sigma: Floats) -> Floats:
        """Spread the cells of each capture over a normal, in the order of their leads."""
        groups, sizes = self.captures, np.bincount(self.captures)
        ranks = np.argsort(np.lexsort([self.leads[:, 0], groups])) - (np.cumsum(sizes) - sizes)[groups]
        return centres[groups] + sigma[groups] * ndtri((ranks + 1) / (sizes[groups] + 1))

    def doubts(self, times: Floats) -> Floats:
        """Give for each capture the share of the resamples that run against its fitted `times`."""
        offsets = within_groups(times, self.captures)
        agreement = [np.bincount(self.captures, offsets * leads) for leads in self.leads.T[1:]]
        return np.mean(np.less(agreement, 0), axis=0)


def either_way(model: Model, state: State, groups: Ints, doubts: Floats) -> tuple[State, Floats]:
    """Make a batch of fits in which each group runs backwards about as often as the graph `doubts` it.

    Also give that share of the fits for each group. It is 0 where the likelihood rules the reversal out.
    """
    n_turned = np.rint(_MEMBERS * np.minimum(doubts, 0.5))
    tried = np.argsort(-doubts, kind="stable")[: min(_MOST_TRIED, np.count_nonzero(n_turned))]
    if not len(tried):
        return state, n_turned
    placed, sizes = places(model.cells, state), np.bincount(groups)
    times = placed.summary[:, 0]
    offsets = within_groups(times, groups)

    def fits(turned: Mask) -> State:
        """Fit the cells as they are, and then with each row of `turned` mirrored."""
        return model.fit_at(np.vstack([times, times - 2 * offsets * turned]), placed.fates)

    rivals, bounds = improve(model, fits(groups == tried[:, None]))
    stands = np.zeros(len(sizes), bool)
    for member, group in enumerate(tried, start=1):
        # Cells that the captures on both sides hold in place fall back into their order.
        after = places(model.cells, rivals.take([member])).summary[:, 0]
        backwards = (offsets * after)[groups == group].sum() < 0
        stands[group] = backwards and bounds[-1, 0] - bounds[-1, member] < decisive(sizes[group])
    n_turned *= stands
    # Adjacent groups turn in different members.
    turned = (np.arange(_MEMBERS - 1)[:, None] + groups) % (_MEMBERS - 1) < n_turned[groups]
    return fits(turned) if stands.any() else state, n_turned / _MEMBERS
