"""The markers of stem and committed cells, and the root that they point to."""

import numpy as np

from timeflow.core.arrays import Floats
from timeflow.core.levels import POSITIVE
from timeflow.core.lineages.states import States
from timeflow.core.lineages.stemness import Evidence, rivalry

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


def from_markers(states: States, markers: dict[str, Floats]) -> Evidence | None:
    """Score the states by stem markers. `markers` holds those of the known ones that the panel has."""
    level = {name: _level(states, values) for name, values in markers.items()}
    leading = [name for name in PLURIPOTENT if name in level and level[name].max() >= POSITIVE]
    leading = leading or [name for name in LEADING if name in level]
    if not leading:
        return None

    def shares(names: list[str]) -> Floats:
        # As a share of each marker's own range, so that a bright dye does not outvote a dim one.
        rows = [(level[name] - level[name].min()) / max(np.ptp(level[name]), POSITIVE) for name in names]
        return np.reshape(rows, (len(names), len(states.size)))

    score = shares(leading).mean(axis=0)
    refining = [name for name in STEM if name in level and name not in LEADING]
    against = [name for name in COMMITTED if name in level]
    score += (score >= 0.7 * score.max()) * (
        1 + 0.25 * shares(refining).sum(axis=0) - 0.5 * shares(against).sum(axis=0)
    )
    best = int(score.argmax())
    basis = f"high {', '.join(leading + refining)}" + (f" and low {', '.join(against)}" if against else "")
    if max(level[name][best] for name in leading) < POSITIVE:
        return Evidence(basis, score, f"no population is clearly positive for {' or '.join(leading)}")
    if vascular := [name for name in ENDOTHELIAL if name in level and level[name][best] >= POSITIVE / 2]:
        return Evidence(basis, score, f"the best match is also high in {vascular[0]}, as endothelium is")
    positive = tuple(name for name in leading + refining if level[name][best] >= POSITIVE)
    return Evidence(basis, score, rivalry(states, score), high=positive, low=tuple(against))


def _level(states: States, values: Floats) -> Floats:
    """Give each state's mean above the usual level, in standard deviations within states."""
    means = states.means(values)
    return (means - np.quantile(means, 0.25)) / max((values - means[states.of_cell]).std(), 1e-30)
