"""Simulate what an instrument adds to some cells: beads, debris, dead cells, doublets, overflows and a clog.

The junk is made from its physical causes, and knows nothing of how it is detected. Cells are a DataFrame
of ion counts, with a column for each marker.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from fcs_files import spillover_keyword, write_fcs

import timeflow as tf

CELL = "cell"
TOP = 2**18 - 1
# What an EQ Four bead holds of each mass. 156 is cerium's oxide.
BEAD_COUNTS = {140: 1500, 142: 200, 151: 1700, 153: 2100, 156: 30, 165: 1600, 175: 2000, 176: 55}
MASS_OWN = {"DNA1": "Ir191Di", "DNA2": "Ir193Di", "Viability": "Pt195Di", "Event_length": "Event_length"}


@dataclass
class Simulated:
    """Events in the order of acquisition. `kind` is the truth, and `source` the row of each one's cell."""

    values: pd.DataFrame
    detectors: dict
    keywords: dict
    kind: np.ndarray
    source: np.ndarray

    def write(self, path):
        detectors = {self.detectors.get(name, name): name * (name in self.detectors) for name in self.values}
        return write_fcs(path, self.values.to_numpy(), detectors, self.keywords)


def simulated_cells(n_cells, seed=0, n_markers=14):
    """Give the simulated marrow in ion counts, its stages, and each marker's detector."""
    adata = tf.datasets.simulated_marrow(n_cells, n_markers, rng=seed)
    counts = np.random.default_rng(seed).poisson(5 * np.sinh(4.5 * adata.X.clip(0)))
    metals = ["Nd148", "Er167", "Nd144", "Eu151", "Nd142", "Eu153", "Ho165", "Lu175", "Sm147", "Gd160"]
    metals += [f"Yb{mass}" for mass in range(168, 175)]
    detectors = {name: f"{metal}Di" for name, metal in zip(adata.var_names, metals, strict=False)}
    return (
        pd.DataFrame(counts.astype(float), columns=adata.var_names),
        adata.obs["stage"].to_numpy(),
        detectors,
    )


def _draw_kinds(n_cells, shares, rng):
    """List every cell, then the junk, each piece of which comes from some cell."""
    n_events = n_cells / (1 - sum(shares.values()))
    counts = [n_cells, *(round(share * n_events) for share in shares.values())]
    kind = np.repeat(np.array([CELL, *shares], dtype=object), counts)
    return kind, np.concatenate([np.arange(n_cells), rng.integers(n_cells, size=len(kind) - n_cells)])


def _acquired(values, kind, source, rng):
    """Shuffle the events, gather those of the clog, and let them arrive at random."""
    position = np.where(kind == "unstable flow", 0.4, rng.random(len(kind)))
    order = np.argsort(position, kind="stable")
    values, kind = values.iloc[order].reset_index(drop=True), kind[order]
    values["Time"] = np.cumsum(rng.exponential(np.where(kind == "unstable flow", 3, 1)))
    return values, kind, source[order]


def with_mass_channels(cells, seed=0):
    """Add the DNA, viability and event length of healthy, resting cells."""
    rng, n = np.random.default_rng([seed, 2]), len(cells)
    dna = rng.lognormal(np.log(400), 0.2, n)
    return cells.assign(
        DNA1=rng.poisson(dna),
        DNA2=rng.poisson(1.7 * dna),
        Viability=rng.poisson(rng.lognormal(1, 0.8, n)),
        Event_length=np.round(rng.lognormal(np.log(18), 0.15, n) * (dna / 400) ** 0.1),
    ).astype(float)


def as_mass(cells, detectors, junk=0.25, seed=0, masses=None):
    """Add junk to cells that have the channels of MASS_OWN. `masses` overrides those in the detectors."""
    rng = np.random.default_rng([seed, 1])
    shares = dict.fromkeys(["bead", "debris", "dead", "doublet", "unstable flow"], junk / 5)
    kind, source = _draw_kinds(len(cells), shares, rng)
    values = cells.iloc[source].reset_index(drop=True)
    ions = [name for name in cells if name != "Event_length"]
    markers = [name for name in cells if name not in MASS_OWN]

    def thin(rows, columns, share):
        values.loc[rows, columns] = rng.poisson(values.loc[rows, columns].clip(lower=0).to_numpy() * share)

    # A fragment has a piece of a cell's membrane, and next to none of its nucleus.
    rows = kind == "debris"
    thin(rows, [*markers, "Viability"], rng.beta(1.5, 6, (rows.sum(), 1)))
    thin(rows, ["DNA1", "DNA2"], rng.lognormal(np.log(0.04), 0.8, (rows.sum(), 1)))
    values.loc[rows, "Event_length"] *= 0.6

    # A dead cell takes up cisplatin, loses antigens and binds every antibody a little.
    rows = kind == "dead"
    thin(rows, markers, 0.7)
    values.loc[rows, markers] += rng.poisson(
        rng.lognormal(1.3, 0.6, (rows.sum(), 1)), (rows.sum(), len(markers))
    )
    values.loc[rows, "Viability"] += rng.lognormal(np.log(700), 0.6, rows.sum())

    # Two ion clouds fuse if the second starts before the first has ended.
    rows = kind == "doublet"
    second = cells.iloc[rng.integers(len(cells), size=rows.sum())]
    values.loc[rows, ions] += second[ions].to_numpy()
    first = values.loc[rows, "Event_length"].to_numpy()
    values.loc[rows, "Event_length"] = np.fmax(
        first, rng.random(len(first)) * first + second["Event_length"].to_numpy()
    )

    # One bead in ten arrives together with a cell.
    rows = kind == "bead"
    thin(rows & (rng.random(len(rows)) > 0.1), ions, 0.001)
    load = rng.lognormal(0, 0.15, rows.sum())
    masses = masses or {name: int(detector[2:5]) for name, detector in detectors.items()}
    for name, mass in masses.items():
        values.loc[rows, name] += rng.poisson(BEAD_COUNTS.get(mass, 0) * load)

    thin(kind == "unstable flow", ions, 0.5)
    values, kind, source = _acquired(values, kind, source, rng)
    return Simulated(values, detectors | MASS_OWN, {"$CYT": "CyTOF"}, kind, source)


def _pulses(diameter, second, delay):
    """Pass one or two cells through a laser beam 20 µm high. Give the area and the height of each pulse."""
    position = np.linspace(-10, 40, 26)

    def pulse(d, centre):
        sd = np.hypot(20 / 4, d / 4)[:, None]
        return d[:, None] ** 2 / sd * np.exp(-0.5 * ((position - centre[:, None]) / sd) ** 2)

    height = diameter**2 / np.hypot(20 / 4, diameter / 4)
    pairs = second > 0
    both = pulse(diameter[pairs], 0 * delay[pairs]) + pulse(second[pairs], delay[pairs])
    height[pairs] = both.max(axis=1)
    return diameter**2 + second**2, height * 5


def as_flow(cells, diameter=8.0, granularity=1.0, junk=0.25, seed=0, autofluorescence=1.0):
    """Measure cells of these diameters, in µm, on a flow cytometer with spillover, and add junk."""
    rng = np.random.default_rng([seed, 1])
    shares = dict.fromkeys(["bead", "debris", "dead", "doublet", "unstable flow", "margin"], junk / 6)
    kind, source = _draw_kinds(len(cells), shares, rng)
    n, names = len(kind), [*cells, "Live/Dead"]
    diameters = diameter * rng.lognormal(0, 0.06, len(cells))
    sides = granularity * diameters**2 * rng.lognormal(0, 0.2, len(cells))
    # The brightest cells of each marker are at a quarter of the range.
    dyes = cells.clip(lower=0).to_numpy() * 60_000 / cells.quantile(0.9995).clip(lower=100).to_numpy()
    dyes = np.column_stack([dyes, 2 * diameters**2 * rng.lognormal(0, 0.4, len(cells))])
    dyes += (autofluorescence * 0.5 * sides)[:, None]
    light, size, side, second = dyes[source], diameters[source], sides[source], np.zeros(n)

    rows = kind == "debris"
    share = rng.beta(1.5, 8, rows.sum())
    light[rows], size[rows], side[rows] = (
        light[rows] * share[:, None],
        size[rows] * share**0.5,
        side[rows] * share,
    )

    rows = kind == "dead"
    light[rows] = 0.7 * light[rows] + rng.lognormal(6, 0.5, (rows.sum(), 1))
    light[rows, -1] += 200 * size[rows] ** 2 * rng.lognormal(0, 0.6, rows.sum())
    size[rows] *= rng.uniform(0.65, 0.95, rows.sum())
    side[rows] *= 1.3

    # The flow lines up cells that stick together, and others follow each other closely by chance.
    rows = kind == "doublet"
    partner = rng.integers(len(cells), size=rows.sum())
    light[rows], side[rows], second[rows] = (
        light[rows] + dyes[partner],
        side[rows] + sides[partner],
        diameters[partner],
    )
    area, height = _pulses(size, second, (size + second) / 2 * rng.uniform(1, 2.2, n))

    # Clumps of many cells overflow the scatter detectors.
    rows = kind == "margin"
    n_clumped = rng.integers(5, 12, rows.sum())
    light[rows], area[rows], side[rows] = (
        light[rows] * n_clumped[:, None] / 2,
        area[rows] * n_clumped,
        side[rows] * n_clumped,
    )
    height[rows] *= n_clumped**0.6

    # In a clog, cells reach the later lasers late, and these miss much of their light.
    light[kind == "unstable flow", len(names) // 3 :] *= 0.3
    matrix = np.eye(len(names)) + 0.15 * np.eye(len(names), k=1) + 0.03 * np.eye(len(names), k=-1)
    measured = light @ matrix

    rows = kind == "bead"
    measured[rows] = rng.lognormal(10, 0.6, len(names)) * rng.lognormal(0, 0.06, (rows.sum(), 1))
    area[rows], side[rows] = rng.lognormal([3.5, 5.8], 0.04, (rows.sum(), 2)).T
    height[rows] = area[rows] * 0.97

    measured += rng.normal(0, np.sqrt(60**2 + 10 * measured))
    scatter = np.column_stack([1000 * area, 1000 * height, 400 * side]) * rng.lognormal(0, 0.025, (n, 3))
    values = pd.DataFrame(
        np.hstack([scatter, measured]).clip(max=TOP), columns=["FSC-A", "FSC-H", "SSC-A", *names]
    )
    values, kind, source = _acquired(values, kind, source, rng)
    detectors = {name: f"FL{i + 1}-A" for i, name in enumerate(names)}
    keywords = {"$CYT": "LSRFortessa", "$SPILLOVER": spillover_keyword(detectors.values(), matrix)}
    return Simulated(values, detectors, keywords, kind, source)


SURFACE = ["CD45", "CD45RA", "CD19", "CD11b", "CD4", "CD8", "CD34", "CD20", "CD33", "CD123", "CD38", "CD90"]
SURFACE += ["110_114-CD3"]


def real_marrow(data_dir, instrument, junk=0.25, seed=0, step=1):
    """Add junk to every `step`-th event of the real marrow. Also give the gate of each of those."""
    adata = tf.read(data_dir / "marrow_fcs")
    adata = adata[::step]
    stage, cells = (
        adata.obs["sample"].astype(str).to_numpy(),
        adata.to_df().astype(float).reset_index(drop=True),
    )
    if instrument == "flow":
        surface = [name for name in cells if name in SURFACE or name.partition("-")[2] in SURFACE]
        kinds = [["Monocyte" in s for s in stage], [s.startswith(("Mature", "Naive", "NK")) for s in stage]]
        sizes = np.select(kinds, [11.0, 8.0], 9.5), np.select(kinds, [1.6, 1.0], 1.1)
        return as_flow(cells[surface], *sizes, junk, seed), stage
    own = dict(zip(MASS_OWN, ["191-DNA", "193-DNA", "103-Viability", "Cell_length"], strict=True))
    cells = cells.assign(**{name: adata.obs[column].to_numpy(float) for name, column in own.items()})
    masses = {name: int(name[:3]) for name in adata.var_names}
    return as_mass(cells, adata.var["channel"].to_dict(), junk, seed, masses), stage


# Where each ungated file is known to be disturbed, as shares of its events. The stretches are model-labelled.
DISTURBED = {
    "111": (0, 0.08),
    "Bcells1": (0.88, 1),
    "Bcells3": (0.15, 0.3),
    "flowCutData1": (0, 0.2),
    "flowCutData4": (0.9, 1),
    "Donor1": None,
    "Donor2": None,
}


def within(stretch, n_events):
    position = np.linspace(0, 1, n_events)
    return (position >= stretch[0]) & (position <= stretch[1]) if stretch else np.zeros(n_events, bool)
