"""What marks the start of a trajectory: scores for each state, and whether they can be trusted."""

from dataclasses import dataclass

import numpy as np

from timeflow.core.arrays import Floats, Ints
from timeflow.core.lineages.states import States

# Each marker with its usual spellings, as protein and as gene.
PLURIPOTENT = {"OCT4": ("OCT3/4", "POU5F1"), "NANOG": (), "TRA-1-60": (), "SSEA-4": ()}
STEM = {
    "CD34": (),
    "CD117": ("c-Kit", "KIT"),
    "CD133": ("PROM1",),
    "CD150": ("SLAMF1",),
    "Sca-1": ("LY6A",),
    "CD90": ("THY1",),
    "CD201": ("EPCR", "PROCR"),
}
LEADING = ("CD34", "CD117", "CD133")  # The others are also on mature cells, so they only refine.
COMMITTED = {
    "CD38": (),
    "CD16/32": (),
    "CD19": (),
    "CD3": ("CD3E",),
    "CD11b": ("ITGAM",),
    "CD14": (),
    "CD123": ("IL3RA",),
    "FceR1": ("FceR1a", "FceRI"),
    "CD235a": ("GYPA", "Ter-119"),
}
ENDOTHELIAL = {"CD73": ("NT5E",), "CD144": ("CDH5", "VE-cadherin"), "CD309": ("FLK1", "KDR", "VEGFR2")}

_POSITIVE = 2.5  # A population is positive this many of its own standard deviations above the usual level.
_RIVAL, _ELSEWHERE = 0.9, 4.0
_DIVERSE = 1.2


@dataclass(frozen=True)
class Evidence:
    """A `score` for each state, higher for the earlier, its `basis`, and any reason to `doubt` it."""

    basis: str
    score: Floats
    doubt: str | None = None


def from_captures(states: States, capture: Ints, key: str) -> Evidence:
    """Score the states by how early their cells were captured."""
    first = states.means((capture == 0).astype(float))
    # Among the purest states, the start is the one least like the later cells.
    later = np.average(states.centre, axis=0, weights=states.size * (1 - first) + 1e-9)
    remoteness = np.linalg.norm(states.centre - later, axis=1)
    score = first + 0.05 * remoteness / max(remoteness.max(), 1e-30)
    # Some small state is always pure by chance, so a good part of the first capture must stand apart.
    pure = first >= (1 + np.mean(capture == 0)) / 2
    mixed = (first * states.size)[pure].sum() < 0.2 * np.sum(capture == 0)
    doubt = "cells of the first capture are mixed with later ones" if mixed else None
    return Evidence(f"the earliest capture time in obs[{key!r}]", score, doubt)


def agrees(evidence: Evidence, states: States, capture: Ints) -> bool:
    """Tell whether the best states have their share of the first capture."""
    best = (evidence.score >= _RIVAL * evidence.score.max())[states.of_cell]
    return bool(np.mean(capture[best] == 0) >= 0.5 * np.mean(capture == 0))


def from_markers(states: States, markers: dict[str, Floats]) -> Evidence | None:
    """Score the states by stem markers. `markers` holds those of the known ones that the panel has."""
    level = {name: _level(states, values) for name, values in markers.items()}
    leading = [name for name in PLURIPOTENT if name in level and level[name].max() >= _POSITIVE]
    leading = leading or [name for name in LEADING if name in level]
    if not leading:
        return None

    def shares(names: list[str]) -> Floats:
        # As a share of each marker's own range, so that a bright dye does not outvote a dim one.
        rows = [(level[name] - level[name].min()) / max(np.ptp(level[name]), _POSITIVE) for name in names]
        return np.reshape(rows, (len(names), len(states.size)))

    score = shares(leading).mean(axis=0)
    refining = [name for name in STEM if name in level and name not in LEADING]
    against = [name for name in COMMITTED if name in level]
    score += (score >= 0.7 * score.max()) * (
        1 + 0.25 * shares(refining).sum(axis=0) - 0.5 * shares(against).sum(axis=0)
    )
    best = int(score.argmax())
    basis = f"high {', '.join(leading + refining)}" + (f" and low {', '.join(against)}" if against else "")
    if max(level[name][best] for name in leading) < _POSITIVE:
        return Evidence(basis, score, f"no population is clearly positive for {' or '.join(leading)}")
    if vascular := [name for name in ENDOTHELIAL if name in level and level[name][best] >= _POSITIVE / 2]:
        return Evidence(basis, score, f"the best match is also high in {vascular[0]}, as endothelium is")
    return Evidence(basis, score, _rivalry(states, score))


def from_diversity(states: States, genes_detected: Floats) -> Evidence:
    """Score the states by the number of genes that their cells express, which falls as cells mature."""
    score = states.means(genes_detected)
    flat = score.max() < _DIVERSE * np.median(genes_detected)
    doubt = (
        "no population expresses clearly more genes than the rest"
        if flat
        else _rivalry(states, score - score.min())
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


def _level(states: States, values: Floats) -> Floats:
    """Give each state's mean above the usual level, in standard deviations within states."""
    means = states.means(values)
    return (means - np.quantile(means, 0.25)) / max((values - means[states.of_cell]).std(), 1e-30)


def _rivalry(states: States, score: Floats) -> str | None:
    rivals = (score >= _RIVAL * score.max()) & (states.separation[score.argmax()] > _ELSEWHERE)
    return "two populations far apart match about equally well" if rivals.any() else None
