"""How often a wrong tree is doubted, and how often a right one is, on simulations and on real data."""

import argparse
from collections import Counter

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from tasks import data_folder
from trajectories import NOISE_LEVELS, SHAPES, simulate

import timeflow as tf

N_MARKERS, MOST_CELLS = 20, 20_000
WRONG_BELOW, GOOD_FROM = 0.8, 0.94
TUNING_SEEDS = 124  # Settings were chosen on the seeds below this, and on the folder "ordering".


class Simulation:
    """Stages that differ in a few markers each, with cells spread unevenly between them."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.n_cells, self.noise = rng.integers(1_500, 5_000), rng.uniform(0.05, 0.11)
        self.first = rng.choice([0.15, 0.75], N_MARKERS, p=[0.7, 0.3])
        self.unused = list(rng.permutation(N_MARKERS))
        self.parts = []

    def change(self, n_markers=2):
        """Switch some markers that have not changed yet."""
        markers = [self.unused.pop() for _ in range(n_markers)]
        switched = np.isin(np.arange(N_MARKERS), markers)
        return switched * np.sign(0.5 - self.first) * self.rng.uniform(0.4, 0.7, N_MARKERS)

    def add(self, kind, stages, share, start=0.0, end=1.0):
        """Add a `share` of the cells along some `stages`, at true times from `start` to `end`."""
        rng, n_cells, n_legs = self.rng, int(share * self.n_cells), len(stages) - 1
        leg = rng.choice(n_legs, n_cells, p=rng.dirichlet(np.full(n_legs, 5)))
        along, stages = rng.random(n_cells), np.array(stages)
        values = stages[leg] + along[:, None] * (stages[leg + 1] - stages[leg])
        time = start + (end - start) * (leg + along) / n_legs
        self.parts.append((values, pd.DataFrame({"kind": kind, "true_time": time})))

    def cells(self):
        values, obs = zip(*self.parts, strict=True)
        values, obs = np.vstack(values), pd.concat(obs, ignore_index=True).rename(index=str)
        values += self.rng.normal(0, self.noise, values.shape)
        root = obs["true_time"][obs["kind"] == "main"].idxmin()
        return AnnData(values.astype(np.float32), obs=obs, uns={"root": root})


def loop(seed):
    """Markers are switched one group after another, and then back in the same order."""
    made = Simulation(seed)
    changes = np.array([made.change() for _ in range(made.rng.integers(2, 5))])
    made.add("main", np.cumsum([made.first, *changes, *-changes], axis=0), 1)
    return made.cells()


def short_cut(seed):
    """Put a few cells of no stage between an early stage and a late one, which resemble each other."""
    made = Simulation(seed)
    one, two, three, four = (made.change() for _ in range(4))
    stages = np.cumsum([made.first, one, two, three, -one, -two, four], axis=0)
    made.add("main", stages, 1)
    early, late = made.rng.integers(2), made.rng.integers(5, 7)
    made.add("junk", stages[[early, late]], made.rng.uniform(0.01, 0.08), np.nan)
    return made.cells()


def unrelated(seed):
    """Another type has a gradient of its own, or the same one. Up to 1% of events lie between the two."""
    made = Simulation(seed)
    stages = np.cumsum([made.first, *(made.change() for _ in range(3))], axis=0)
    made.add("main", stages, 1)
    like, identity = made.rng.integers(4), made.change(made.rng.integers(2, 6))
    other = stages if seed % 2 else np.array([stages[like], stages[like] + made.change(1)])
    made.add("other", other + identity, made.rng.uniform(0.1, 0.8))
    made.add("junk", [stages[like], stages[like] + identity], made.rng.choice([0, 0.003, 0.01]), np.nan)
    return made.cells()


def sisters(seed):
    """Two fates mature alike but for a marker or two. Few of the second one's precursors were sampled."""
    made = Simulation(seed)
    trunk = np.cumsum([made.first, made.change(), made.change()], axis=0)
    mature = trunk[-1] + made.change(made.rng.integers(3, 7))
    one, other = (mature + made.change(made.rng.integers(1, 3)) for _ in range(2))
    late = other + (trunk[-1] - other) / 5
    made.add("main", trunk, 0.4, 0, 0.5)
    made.add("sister", [trunk[-1], one], 0.4, 0.5, 1)
    made.add("other", [trunk[-1], late], made.rng.choice([0, 0.005, 0.02]), 0.5, 0.9)
    made.add("other", [late, other], made.rng.uniform(0.08, 0.3), 0.9, 1)
    made.add("junk", [one, other], made.rng.choice([0, 0.01, 0.03]), np.nan)
    return made.cells()


def plain(seed):
    """Make a marrow of one or four lineages, or a horseshoe. Every other one has doublets and debris."""
    rng, junk = np.random.default_rng(seed), seed % 2
    shape, noise = SHAPES[seed % 3], rng.choice(NOISE_LEVELS)
    adata = simulate(shape, int(rng.integers(1_500, 8_000)), noise, 0.02 * junk, 0.005 * junk, seed)
    adata.obs["kind"] = np.where(adata.obs["true_time"].isna(), "junk", "main")
    return adata


def uneven(seed):
    """Make a path or a fork, whose stages hold unequal numbers of cells."""
    made = Simulation(seed)
    trunk = np.cumsum([made.first, made.change(), made.change()], axis=0)
    made.add("main", trunk, 0.4, 0, 0.5)
    for share in made.rng.dirichlet(np.full(1 + seed % 3, 3)):
        made.add("main", np.cumsum([trunk[-1], made.change(), made.change()], axis=0), 0.6 * share, 0.5, 1)
    return made.cells()


def counts(seed):
    """Make a path or a fork of 600 genes, in cells that were sequenced to unequal depths."""
    rng, n_genes = np.random.default_rng(seed), 600
    time, n_fates = rng.random(rng.integers(600, 2_500)), 1 + seed % 2
    trunk, *fates = rng.normal(0, 1.2, (1 + n_fates, n_genes)) * (rng.random((1 + n_fates, n_genes)) < 0.2)
    fate = np.array(fates)[rng.integers(n_fates, size=len(time))]
    early, late = np.minimum(2 * time, 1)[:, None], np.maximum(2 * time - 1, 0)[:, None]
    rates = np.exp(rng.normal(0, 1.3, n_genes) + early * trunk + late * fate)
    depth = rng.lognormal(7.3, rng.uniform(0.3, 0.7), (len(time), 1))
    values = rng.poisson(depth * rates / rates.sum(axis=1, keepdims=True)).astype(np.float32)
    obs = pd.DataFrame({"kind": "main", "true_time": time}).rename(index=str)
    return AnnData(values, obs=obs, uns={"root": int(time.argmin())})


def stage(adata, time, kind="main"):
    """Name the ten cells of a `kind` that are nearest to a true time."""
    return list((adata.obs["true_time"][adata.obs["kind"] == kind] - time).abs().nsmallest(10).index)


def with_loop(adata):
    return fitted(adata, loop=True, milestones=[stage(adata, 0.25)])


def with_milestones(adata):
    if "sister" not in set(adata.obs["kind"]):
        return fitted(adata, milestones=[stage(adata, time) for time in (1 / 3, 2 / 3, 1)])
    stages = {kind: [stage(adata, time, kind) for time in (0.75, 1)] for kind in ("sister", "other")}
    return fitted(adata, milestones={kind: [stage(adata, 0.5), *own] for kind, own in stages.items()})


def with_terminals(adata):
    return fitted(adata, {kind: stage(adata, 1, kind) for kind in ("sister", "other")})


def with_gate(adata):
    return fitted(tf.pp.gate(adata, keep={"kind": "main"}, copy=True))


CURES = {
    "loop=True": with_loop,
    "milestones=": with_milestones,
    "terminals=": with_terminals,
    "pp.gate": with_gate,
}
# Each family, with the arguments that someone who knows its truth would choose among those of a message.
FAMILIES = {
    loop: ["loop=True"],
    short_cut: ["milestones=", "pp.gate"],
    unrelated: ["pp.gate"],
    sisters: ["milestones=", "terminals="],
    plain: [],
    uneven: [],
    counts: [],
}


def wrong_cells(adata):
    """Flag the cells that a lineage runs through backwards, or has joined to a type that is not their own."""
    obs, wrong = adata.obs, pd.Series(False, adata.obs_names)
    for _, mask in adata.obsm["timeflow_branch_masks"].items():
        held = mask.groupby(obs["kind"]).mean()
        # Sisters share a trunk by right, and other types do not.
        if held.get("other", 0) > 0.5 and held.get("sister", held["main"] * 10) > 0.5:
            wrong |= mask & (obs["kind"] == "other")
            continue
        cells = obs[mask & obs["true_time"].notna()]
        if cells["true_time"].corr(cells["timeflow_pseudotime"], method="spearman") < WRONG_BELOW:
            tenth = pd.qcut(cells["true_time"], 10, labels=False, duplicates="drop")
            times = cells["timeflow_pseudotime"].groupby(tenth).median()
            wrong[cells.index[tenth.map(times < times.cummax()).to_numpy(bool)]] = True
    return wrong.to_numpy()


def fitted(adata, terminals=None, **guides):
    adata = adata.copy()
    tf.tl.pseudotime(adata, adata.uns["root"], **guides)
    return tf.tl.lineages(adata, terminals, copy=True)


def simulated(seeds):
    for family, cures in FAMILIES.items():
        counted = Counter()
        for seed in seeds:
            adata = fitted(cells := family(seed))
            doubts, wrong = tf.get.doubts(adata), wrong_cells(adata)
            verdict = "wrong" if wrong.any() else "right"
            counted[verdict] += 1
            counted[f"{verdict}, doubted"] += len(doubts) > 0
            counted.update(f"{verdict}, of kind {kind}" for kind in set(doubts["kind"]))
            if wrong.any():
                counted["wrong, half flagged"] += int(adata.obs["timeflow_doubted"][wrong].mean() >= 0.5)
                for cure in cures:
                    is_named = any(cure in message for message in doubts["message"])
                    counted[f"wrong, mended by {cure}"] += (
                        is_named and not wrong_cells(CURES[cure](cells)).any()
                    )
        print(family.__name__, dict(sorted(counted.items())), flush=True)


def real(folder):
    rows = {}
    for path in sorted((data_folder() / folder).glob("*.h5ad")):
        adata = anndata.read_h5ad(path)
        kept = np.random.default_rng(0).choice(adata.n_obs, min(adata.n_obs, MOST_CELLS), replace=False)
        adata = fitted(adata[np.union1d(kept, adata.obs_names.get_loc(adata.uns["root"]))])
        doubted, kinds = adata.obs["timeflow_doubted"], set(tf.get.doubts(adata)["kind"])
        stages = {name: list(own) for name, own in adata.uns["lineages"].items()}
        score = tf.metrics.ordering(adata, "stage", stages=stages)["concordance"]
        rows[path.stem] = adata.n_obs, score, doubted.mean(), ", ".join(sorted(kinds))
    table = pd.DataFrame.from_dict(rows, "index", columns=["cells", "concordance", "flagged", "doubts"])
    print(table.round(3).to_string())
    for is_good, own in table.groupby(table["concordance"] >= GOOD_FROM):
        print(
            f"{len(own)} tasks {'from' if is_good else 'under'} {GOOD_FROM}: "
            f"{np.average(own['flagged'], weights=own['cells']):.1%} of all cells are flagged, and "
            f"{own['flagged'].mean():.1%} in the mean task",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["simulated", "ordering", "trees"])
    parser.add_argument("--first-seed", type=int, default=TUNING_SEEDS)
    parser.add_argument("--seeds", type=int, default=40)
    options = parser.parse_args()
    for part in options.parts:
        if part == "simulated":
            simulated(range(options.first_seed, options.first_seed + options.seeds))
        else:
            real(part)
