"""What marks the start of a trajectory: scores for each state, and whether they can be trusted."""

from dataclasses import dataclass

import numpy as np

from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.lineages.states import States

_RIVAL, _ELSEWHERE = 0.9, 4.0
_DIVERSE = 1.2
_EXPLAINED = 0.1


@dataclass(frozen=True)
class Evidence:
    """A `score` for each state, higher for the earlier, its `basis`, and any reason to `doubt` it."""

    basis: str
    score: Floats
    doubt: str | None = None
    high: tuple[str, ...] = ()
    low: tuple[str, ...] = ()
    """The markers that tell the earliest cells within the best states."""

    @property
    def best(self) -> Mask:
        """Flag the states that score nearly as well as any."""
        return self.score >= _RIVAL * self.score.max()


def from_captures(states: States, capture: Ints, key: str) -> Evidence:
    """Score the states by how early their cells were captured."""
    first = states.means((capture == 0).astype(float))
    # Among the purest states, the start is the one least like the later cells.
    later = np.average(states.centre, axis=0, weights=states.size * (1 - first) + 1e-9)
    remoteness = np.linalg.norm(states.centre - later, axis=1)
    score = first + 0.05 * remoteness / max(remoteness.max(), 1e-30)
    # The share of the variance that the states explain, less what as many random groups would.
    share, spare = np.mean(capture == 0), max(len(capture) - len(first), 1)
    mixed = 1 - (states.size @ (first * (1 - first))) / (share * (1 - share) * spare) < _EXPLAINED
    doubt = "cells of the first capture are mixed with later ones" if mixed else None
    return Evidence(f"the earliest capture time in obs[{key!r}]", score, doubt)


def agrees(evidence: Evidence, states: States, capture: Ints) -> bool:
    """Tell whether the best states have their share of the first capture."""
    best = evidence.best[states.of_cell]
    return bool(np.mean(capture[best] == 0) >= 0.5 * np.mean(capture == 0))


def from_diversity(states: States, genes_detected: Floats) -> Evidence:
    """Score the states by the number of genes that their cells express, which falls as cells mature."""
    score = states.means(genes_detected)
    flat = score.max() < _DIVERSE * np.median(genes_detected)
    doubt = (
        "no population expresses clearly more genes than the rest"
        if flat
        else rivalry(states, score - score.min())
    )
    return Evidence("the number of genes detected", score, doubt)


def from_shape(states: States, n_ends: int) -> Evidence:
    """Rank the far ends of the data first. They are candidates only: a shape has no direction."""
    score = np.zeros(len(states.size))
    distance = np.linalg.norm(states.centre - np.average(states.centre, axis=0, weights=states.size), axis=1)
    for rank in range(n_ends):
        end = int((distance * ~states.doublets).argmax())
        score[end] = max(score[end], n_ends - rank)
        distance = np.minimum(distance, states.separation[end] * states.noise)
    doubt = "there are no capture times, known stem markers or gene counts to tell the start from the end"
    return Evidence("the ends of the data", score, doubt)


def runners_up(states: States, score: Floats, count: int) -> list[int]:
    """List the best states, leaving out those that lie right beside a better one."""
    chosen: list[int] = []
    for state in np.argsort(-score, kind="stable"):
        if len(chosen) < count and (states.separation[state][chosen] > 1.5).all():
            chosen.append(int(state))
    return chosen


def rivalry(states: States, score: Floats) -> str | None:
    """Give a reason for doubt if a distant state scores nearly as well as the best."""
    rivals = (score >= _RIVAL * score.max()) & (states.separation[score.argmax()] > _ELSEWHERE)
    return "two populations far apart match about equally well" if rivals.any() else None
