"""A simulated bone marrow with a known history."""

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.datasets._simulation import (
    Branch,
    marker_profiles,
    measure,
    numbered,
    parting_time,
    place_cells,
)
from timeflow.numerics.arrays import Floats, Ints, Seed

# Each lineage: its name, the lineage that it leaves, when, its share of the cells, and its markers.
_LINEAGES = [
    ("Neutrophil", None, 0.0, 0.45, ("CD15", "CD16")),
    ("Erythroid", "Neutrophil", 0.2, 0.2, ("CD71", "CD235a")),
    ("B", "Neutrophil", 0.3, 0.12, ("CD19", "CD20")),
    ("Monocyte", "Neutrophil", 0.45, 0.15, ("CD64", "CD14")),
    ("Megakaryocyte", "Erythroid", 0.4, 0.04, ("CD41", "CD61")),
    ("Dendritic", "Monocyte", 0.6, 0.04, ("CD123", "CD303")),
]
_STEM, _COMMITMENT = "CD34", "CD38"
_OTHER_MARKERS = ["CD45", "CD33", "CD13", "CD11b", "HLA-DR", "CD36", "CD10", "CD45RA", "CD105", "CD11c"]
_STEM_ENDS, _FIRST_BRANCH = 0.1, 0.2
_MATURITY = ("early", "intermediate", "mature")


def simulated_marrow(
    n_cells: int = 50_000,
    n_markers: int = 20,
    *,
    n_lineages: int = 4,
    shares: list[float] | None = None,
    noise: float = 0.05,
    doublets: float = 0.0,
    debris: float = 0.0,
    patient: int = 0,
    rng: Seed = 0,
) -> AnnData:
    """Simulate a cytometry snapshot of branching blood lineages.

    Markers switch on and off along each lineage, so that paths curve. Cells crowd at some stages
    and pass quickly through others. As in a cytometer, dim markers are noisier than bright ones,
    and each cell stains a little more or less strongly. Values are transformed, and lie near [0, 1].

    Parameters
    ----------
    n_cells
        The number of events.
    n_markers
        The number of markers, at least 2.
    n_lineages
        The number of lineages, from 1 to 6.
    shares
        The relative size of each lineage. By default they are uneven, neutrophils being the largest.
    noise
        The standard deviation of a marker's noise, as a share of its range.
    doublets
        The share of events that are two cells at once.
    debris
        The share of events that are scattered at random.
    patient
        Each number but 0 gives the same biology a slightly different staining and mix of stages.
    rng
        A seed or generator. It draws the cells; the biology is the same for all seeds.

    Returns
    -------
    The events, with ``obs["true_time"]`` in [0, 1], ``obs["stage"]``, ``obs["lineage"]`` (missing
    before a cell's last branch point) and ``obs["event"]`` (cell, doublet or debris; the last two have
    no time or labels). ``uns["root"]`` names the earliest cell, and ``uns["lineages"]`` lists each
    lineage's stages in order.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(n_cells=1_000)
    >>> list(adata.uns["lineages"])
    ['Neutrophil', 'Erythroid', 'B', 'Monocyte']
    """
    if n_cells < 1 or n_markers < 2:
        raise ValueError(f"Ask for at least 1 cell and 2 markers, not {n_cells} and {n_markers}.")
    if not 1 <= n_lineages <= len(_LINEAGES):
        raise ValueError(f"n_lineages must be from 1 to {len(_LINEAGES)}, not {n_lineages}.")
    if shares is not None and (len(shares) != n_lineages or min(shares) <= 0):
        raise ValueError(f"shares needs one positive number for each of the {n_lineages} lineages.")
    if min(noise, doublets, debris) < 0 or doublets + debris >= 1:
        raise ValueError("noise, doublets and debris cannot be negative, and some events must be cells.")
    names, parents, starts, default_shares, own_markers = zip(*_LINEAGES[:n_lineages], strict=True)
    branches = [
        Branch(names.index(parent) if parent else None, start, share)
        for parent, start, share in zip(parents, starts, shares or default_shares, strict=True)
    ]
    rng = np.random.default_rng(rng)
    fate, time = place_cells(branches, n_cells, patient, rng)
    values, event = measure(
        marker_profiles(branches, n_markers, patient), fate, time, noise, doublets, debris, rng
    )

    time[event > 0] = np.nan
    stage, lineage, lineage_stages = _label(branches, names, fate, time)
    obs = pd.DataFrame(
        {
            "true_time": time,
            "stage": stage,
            "lineage": lineage,
            "event": pd.Categorical.from_codes(event, ["cell", "doublet", "debris"]),
        },
        index=numbered("cell", n_cells),
    )
    panel = [_STEM, _COMMITMENT, *(marker for pair in zip(*own_markers, strict=True) for marker in pair)]
    panel += _OTHER_MARKERS + [f"M{i}" for i in range(1, n_markers)]
    uns = {"root": obs["true_time"].idxmin(), "lineages": lineage_stages}
    return AnnData(values, obs=obs, var=pd.DataFrame(index=panel[:n_markers]), uns=uns)


def _label(
    branches: list[Branch], names: tuple[str, ...], fate: Ints, time: Floats
) -> tuple[pd.Categorical, pd.Categorical, dict[str, list[str]]]:
    """Name each cell's stage and lineage, and list the stages of each lineage."""
    paths = {name: _stage_starts(branches, names, index) for index, name in enumerate(names)}
    categories = pd.Index(dict.fromkeys(stage for path in paths.values() for stage in path))
    stage, lineage = np.full((2, len(time)), -1)
    for index, path in enumerate(paths.values()):
        cells = np.flatnonzero((fate == index) & ~np.isnan(time))
        step = np.searchsorted(list(path.values()), time[cells], side="right") - 1
        stage[cells] = categories.get_indexer(list(path))[step]
        lineage[cells[step >= len(path) - len(_MATURITY)]] = index
    return (
        pd.Categorical.from_codes(stage, categories),
        pd.Categorical.from_codes(lineage, list(names)),
        {name: list(path) for name, path in paths.items()},
    )


def _stage_starts(branches: list[Branch], names: tuple[str, ...], index: int) -> dict[str, float]:
    """Tell when each stage of a lineage starts. A progenitor is named by the initials of its fates."""
    partings = {name: parting_time(branches, index, other) for other, name in enumerate(names)}
    starts, now = {"HSC": 0.0}, _STEM_ENDS
    for parting in sorted({*partings.values(), _FIRST_BRANCH} - {np.inf}):
        fates = "".join(name[:2] for name in names if partings[name] >= parting)
        starts["MPP" if parting == _FIRST_BRANCH else f"{fates} progenitor"] = now
        now = parting
    for step, maturity in enumerate(_MATURITY):
        starts[f"{names[index]} {maturity}"] = now + (1 - now) * step / len(_MATURITY)
    return starts
