"""Tell which cells of a capture are ahead: by the graph, then by the likelihood, or else keep both ways.

The likelihood is a poor judge of this. Turning a capture round changes it by little, and real cells depart
from the model in ways that often favour the wrong direction. The graph only asks whose neighbours were
captured later.

With few genes a course can pass close to its own past, which misleads the graph.
"""

from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Self

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from timeflow.course.model import Model, NodeSums, State
from timeflow.course.variational import anneal, improve, mean_times, places
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_means, within_groups

_NEIGHBORS = 10
_NEAR_SHARE = 0.3  # A cell also links to this share of each adjacent capture,
_ACROSS = 0.01  # with this much of the weight of its neighbours, so that no capture is an island.
_ANCHORING = 0.1
_GRAPH_STEPS = 50
_RESAMPLES = 20
_OUTWARD = 4.0  # The weight of the distance from the start, against that of the leads.

_SEARCH_STEPS = 20
_ROUNDS, _CUTS = 4, 8
_HALVING = ((3, 6), (6, 2))  # Successive halving: each round's steps, and the candidates that stay.
_MOST_DISPERSION = 1.3
_LEAST_GAIN = 0.02  # In nats for each cell: less is within what further steps would gain anyway.
_PENALTY = 0.05  # In nats, for each σ_τ that a cell moves.

_MEMBERS = 4
_MOST_TRIED = 12
_REVERSAL_STEPS = 8
# A reversal is ruled out if it costs this many nats, and this many more for each of its cells.
_DECISIVE, _DECISIVE_BY_CELL = 3.0, 0.1


@dataclass(frozen=True)
class Directions:
    """How far each cell is ahead of its capture, cells × graphs: the whole graph, and then resamples of it.

    `leads` go by the captures of the neighbours. `outward` is the distance from the first capture. It counts
    only in a capture whose cells differ more from each other than their mean does from the previous one's.
    """

    leads: Floats
    outward: Floats

    @classmethod
    def of(cls, values: Floats, stages: Floats, phases: Floats | None, rng: np.random.Generator) -> Self:
        """Smooth the cells' `stages`, which count captures, or on a cycle their `phases`, over the graph.

        This is label propagation, ``s ← (P s + a s₀) / (1 + a)`` (Zhou et al. 2004). The resamples are a
        Bayesian bootstrap of the cells (Rubin 1981).
        """
        values, captures = values.astype(np.float32), np.unique(np.rint(stages), return_inverse=True)[1]
        links = _links(values, captures)
        weights = np.column_stack([np.ones(len(values)), rng.exponential(size=(len(values), _RESAMPLES))])
        weights = weights.astype(np.float32)
        degrees = links @ weights + 1e-30

        def smoothed(own: Floats) -> Floats:
            smooth = own = own[:, None].astype(np.float32)
            for _ in range(_GRAPH_STEPS):
                smooth = (links @ (weights * smooth) / degrees + _ANCHORING * own) / (1 + _ANCHORING)
            return smooth

        if phases is not None:
            circle = smoothed(np.cos(phases)) + 1j * smoothed(np.sin(phases))
            return cls(np.angle(circle * np.exp(-1j * phases)[:, None]), np.zeros(len(values)))
        outward = _outward(values, links / degrees[:, :1], captures)
        return cls(smoothed(stages) - stages[:, None], stages.std() * outward)

    def turns_back(self, groups: Ints) -> bool:
        """Tell whether the leads of some group run towards the start.

        That happens where captures overlap, and differ more in their mix of cells than in progress.
        """
        return bool(
            (np.bincount(groups, self.scores(groups) * within_groups(self.outward, groups)) < 0).any()
        )

    def away_from_start(self) -> Self:
        """Let the distance from the first capture count too."""
        return type(self)(self.leads + _OUTWARD * self.outward[:, None], self.outward)

    def spreads(self, groups: Ints) -> Floats:
        """Give the standard deviation of each group's leads."""
        return np.sqrt(group_means(within_groups(self.leads[:, 0], groups) ** 2, groups))

    def scores(self, groups: Ints) -> Floats:
        """Give the standard normal quantile of each cell's rank in its group."""
        sizes, order = np.bincount(groups), np.lexsort([self.leads[:, 0], groups])
        ranks = np.argsort(order) - (np.cumsum(sizes) - sizes)[groups]
        return ndtri((ranks + 1) / (sizes[groups] + 1))

    def doubts(self, times: Floats, groups: Ints) -> Floats:
        """Give for each group the share of the resamples that run against its fitted `times`."""
        offsets = within_groups(times, groups)
        agreement = [np.bincount(groups, offsets * leads) for leads in self.leads.T[1:]]
        return np.mean(np.less(agreement, 0), axis=0)


def _links(values: Floats, captures: Ints) -> Floats:
    """Give a dense graph. A cell links to hundreds of others, which an Index would be slow to keep sorted."""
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
        link(rows, everyone, min(_NEIGHBORS, max(2, len(rows) // 3), len(values) - 1), 1)
    for rows, other in [*pairwise(members), *pairwise(members[::-1])]:
        link(rows, other, int(np.ceil(_NEAR_SHARE * len(other))), _ACROSS)
    return links + links.T


def _outward(values: Floats, steps: Floats, captures: Ints) -> Floats:
    distance = cdist(steps @ (steps @ values), values[captures == 0].mean(axis=0, keepdims=True))[:, 0]
    parts = [values[captures == capture] for capture in range(captures.max() + 1)]
    spreads = np.array([np.linalg.norm(part - part.mean(axis=0), 2) / len(part) ** 0.5 for part in parts])
    gaps = np.linalg.norm(np.diff([part.mean(axis=0) for part in parts], axis=0), axis=1)
    overlap = np.r_[0, np.maximum(1 - gaps / (spreads[1:] + 1e-30), 0)]
    return overlap[captures] * within_groups(distance, captures) / (distance.std() + 1e-30)


def likelier_start(model: Model, start: Floats, fates: Floats, trusted: bool) -> Floats | None:
    """Give the times of a fit that is clearly better than one from `start`, if the model can be trusted.

    It is `trusted` if the user chose it, or else if the cells' misfits vary hardly more than it expects.
    """
    state, gain = _best(model, model.fit_at(start[None], fates), anneal(model))
    misfits = model.cells.misfits(state)
    if not trusted and misfits.var() > _MOST_DISPERSION * 2 * misfits.mean():
        return None
    for round_ in range(_ROUNDS):
        state, more = _best(model, state, _reversals(model, state, round_))
        if not more and round_:
            break
        gain += more
    times = mean_times(model, state)
    moved = np.abs(times - start) / model.priors.times.sigma[model.cells.groups.cpu().numpy()]
    return times if gain > _PENALTY * moved.sum() else None


def _best(model: Model, first: State, rivals: State) -> tuple[State, float]:
    """Give the best fit, and what it gains over the `first`."""
    fits, bounds = improve(
        model, State(*map(torch.cat, zip(first, rivals, strict=True))), _SEARCH_STEPS, 1e-4
    )
    gains = bounds[-1] - bounds[-1, 0]
    best = int(gains.argmax()) if gains.max() > _LEAST_GAIN * model.genes.n_cells else 0
    return fits.take([best]), float(gains[best])


def _reversals(model: Model, state: State, round_: int) -> State:
    """Turn round each stretch between two cuts, which move from round to round, and keep the best few."""
    node_sums, times = model.node_sums(state), model.times
    first, last = np.quantile(mean_times(model, state), [0, 1])
    cuts = first + (last - first) * np.r_[0, (np.arange(_CUTS - 2) + 0.5 + round_ / _ROUNDS) / (_CUTS - 1), 1]
    inside = times.clip(first, last)
    mirrors = [
        np.where((a <= inside) & (inside <= b), a + b - times, times) for a, b in combinations(cuts, 2)
    ]
    rivals = model.regress(
        NodeSums(node_sums.times.new_tensor(np.array(mirrors)), node_sums.totals.expand(len(mirrors), -1, -1))
    )[0]
    for steps, n_kept in _HALVING:
        rivals, bounds = improve(model, rivals, steps, 0)
        rivals = rivals.take(bounds[-1].topk(n_kept).indices.tolist())
    return rivals


def either_way(model: Model, state: State, doubts: Floats) -> tuple[State, Floats]:
    """Make a batch of fits in which each group runs backwards about as often as the graph `doubts` it.

    Also give that share of the fits for each group. It is 0 where the likelihood rules the reversal out.
    """
    n_turned, groups = np.rint(_MEMBERS * np.minimum(doubts, 0.5)), model.cells.groups.cpu().numpy()
    tried = np.argsort(-doubts, kind="stable")[: min(_MOST_TRIED, np.count_nonzero(n_turned))]
    if not len(tried):
        return state, n_turned
    placed, sizes = places(model.cells, state), np.bincount(groups)
    times = placed.summary[:, 0]
    offsets = within_groups(times, groups)

    def fits(turned: Mask) -> State:
        """Fit the cells as they are, and then with each row of `turned` mirrored."""
        return model.fit_at(np.vstack([times, times - 2 * offsets * turned]), placed.fates)

    rivals, bounds = improve(model, fits(groups == tried[:, None]), _REVERSAL_STEPS, 0)
    stands = np.zeros(len(sizes), bool)
    for member, group in enumerate(tried, start=1):
        # Cells that the captures on both sides hold in place fall back into their order.
        backwards = (offsets * mean_times(model, rivals.take([member])))[groups == group].sum() < 0
        cost = bounds[-1, 0] - bounds[-1, member]
        stands[group] = backwards and cost < _DECISIVE + _DECISIVE_BY_CELL * sizes[group]
    n_turned *= stands
    # Adjacent groups turn in different members.
    turned = (np.arange(_MEMBERS - 1)[:, None] + groups) % (_MEMBERS - 1) < n_turned[groups]
    return fits(turned) if stands.any() else state, n_turned / _MEMBERS
