"""Alignment of batches: its accuracy on real cells, and its speed, beside CytoNorm and Harmony.

The peers are left out unless they are installed: pip install cytonormpy harmonypy.
"""

import argparse
import contextlib
import io
import warnings
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu, wasserstein_distance
from sklearn.cluster import KMeans
from tasks import data_folder, timed

import timeflow as tf
from timeflow.batches.odd_stains import find_odd_stains

SURFACE = ["CD45", "CD45RA", "CD19", "CD11b", "CD4", "CD8", "CD34", "CD20", "CD33", "CD123", "CD38", "CD90"]
SURFACE += ["110_114-CD3"]
FEWEST_CELLS = 30


def with_anchors(adata):
    return tf.pp.align(adata, anchors={"anchor": True}, copy=True).X


def by_like_cells(adata):
    return tf.pp.align(adata, copy=True).X


def cytonorm(adata, n_clusters=10):
    import cytonormpy

    batch, role = pd.factorize(adata.obs["batch"])[0], np.where(adata.obs["anchor"], "ref", "other")
    obs = pd.DataFrame({"batch": batch + 1, "reference": role}, index=adata.obs_names)
    obs["file_name"] = obs["batch"].astype(str) + obs["reference"]
    cells = anndata.AnnData(obs=obs, var=adata.var[[]], layers={"compensated": adata.X.copy()})
    model = cytonormpy.CytoNorm()
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        if n_clusters:
            model.add_clusterer(cytonormpy.FlowSOM(n_clusters=n_clusters))
        model.run_anndata_setup(cells, channels=list(cells.var_names))
        if n_clusters:
            model.run_clustering(n_cells=min(6_000, int(adata.obs["anchor"].sum())), test_cluster_cv=False)
        model.calculate_quantiles()
        model.calculate_splines()
        model.normalize_data(n_jobs=2)
    return np.asarray(cells.layers["cyto_normalized"])


def harmony(adata):
    import harmonypy

    return np.asarray(
        harmonypy.run_harmony(adata.X, adata.obs[["batch"]].astype(str), "batch", verbose=False).Z_corr
    )


def methods():
    found = {"pp.align, anchors": with_anchors, "pp.align": by_like_cells}
    if find_spec("cytonormpy"):
        found |= {"CytoNorm": cytonorm, "CytoNorm, no clusters": lambda adata: cytonorm(adata, 0)}
    if find_spec("harmonypy"):
        found["Harmony"] = harmony
    return found


def distance(values, one, other, populations):
    """Average the earth mover's distance between two sets of cells over the markers and populations."""
    pairs = [(values[one & (populations == p)], values[other & (populations == p)]) for p in set(populations)]
    pairs = [pair for pair in pairs if min(map(len, pair)) >= FEWEST_CELLS]
    return np.mean(
        [wasserstein_distance(*columns) for a, b in pairs for columns in zip(a.T, b.T, strict=True)]
    )


def real_batches():
    """Three batches of two volunteers. The first is the anchor, and the second is judged."""
    adata = tf.pp.transform(tf.read(data_folder() / "batches"), copy=True)
    adata.obs["batch"] = adata.obs["sample"].astype(str).str.split("_").str[1]
    adata.obs["anchor"] = adata.obs["sample"].astype(str).str.endswith("1")
    return adata


def figure():
    """Draw the manual's figure."""
    adata = tf.pp.align(real_batches(), anchors={"anchor": True}, remove_anchors=True, copy=True)
    axes = tf.pl.batches(adata, ["CD45", "CD16", "CD11b", "CD3"], show=False)
    axes[0].figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "batches.png", dpi=110)


def volunteers():
    adata = real_batches()
    batch, anchor = adata.obs["batch"].to_numpy(), adata.obs["anchor"].to_numpy()
    pairs = {
        "batches": [((batch == a) & ~anchor, (batch == b) & ~anchor) for a, b in combinations(set(batch), 2)],
        "volunteers": [((batch == a) & anchor, (batch == a) & ~anchor) for a in set(batch)],
    }
    # The populations are those of the measured values, so that all methods are judged on the same cells.
    cuts = {
        "all": np.zeros(adata.n_obs),
        "by population": KMeans(6, n_init=5, random_state=0).fit_predict(adata.X),
    }
    table = {}
    for name, method in {"unaligned": lambda adata: adata.X, **methods()}.items():
        values = method(adata)
        table[name] = {
            (between, cut): np.mean([distance(values, *pair, populations) for pair in own])
            for between, own in pairs.items()
            for cut, populations in cuts.items()
        }
    print(pd.DataFrame(table).T.round(3).to_string())


def split_marrow(seed, lacking):
    """Deal real marrow to two batches, and give six markers of the second gains from 0.5 to 2."""
    adata = tf.read(data_folder() / "marrow_fcs", markers=SURFACE)
    rng = np.random.default_rng(seed)
    adata.obs["batch"] = second = rng.random(adata.n_obs) < 0.5
    gains = np.ones(adata.n_vars, np.float32)
    gains[rng.choice(adata.n_vars, 6, replace=False)] = np.geomspace(0.5, 2, 6)
    adata.X[second] *= gains
    if lacking:
        adata = adata[~(second & adata.obs["sample"].str.contains(lacking).to_numpy())].copy()
    return tf.pp.transform(adata, copy=True)


def telling(adata):
    """Give the AUC with which pseudotime tells the batch, in each stage with 1,000 cells of each batch."""
    tf.pp.scale(adata)
    tf.tl.pseudotime(adata, {"sample": "HSC"}, check_input=False)
    scores = []
    for _, stage in adata.obs.groupby("sample", observed=True):
        one, other = (stage["timeflow_pseudotime"][stage["batch"] == side] for side in (False, True))
        if min(len(one), len(other)) >= 1_000:
            auc = mannwhitneyu(one, other).statistic / (len(one) * len(other))
            scores.append(max(auc, 1 - auc))
    return f"mean {np.mean(scores):.3f}, worst {max(scores):.3f}"


def gains():
    for seed, lacking in enumerate([None, " B$|Pre-B|Plasma cell", "Monocyte", " T$"]):
        adata = split_marrow(seed, lacking)
        after = telling(tf.pp.align(adata, copy=True))
        print(f"lacking {lacking}: unaligned {telling(adata)}; aligned {after}", flush=True)


def simulated_batches(n_cells):
    adata = tf.datasets.simulated_marrow(n_cells)
    adata.obs["batch"], adata.obs["anchor"] = np.arange(n_cells) % 4, np.arange(n_cells) % 5 == 0
    adata.X *= np.random.default_rng(0).uniform(0.8, 1.25, (4, adata.n_vars))[adata.obs["batch"]]
    return adata


def speed():
    small, large = simulated_batches(25_000), simulated_batches(1_000_000)
    for name, method in methods().items():
        method(small)
        print(f"{name}: {timed(method, large)[0]:.1f} s for a million cells", flush=True)
    for adata in (small, large):
        tf.pp.align(adata)
        seconds, _ = timed(tf.tl.pseudotime, adata, adata.uns["root"])
    print(f"tl.pseudotime: {seconds:.1f} s")


def stain_studies():
    """Real studies in which no stain is known to have failed."""
    folder = data_folder()
    yield "T cells", tf.read(folder / "activation", panel=folder / "activation" / "panel.csv")
    yield "blood", tf.read(folder / "batches")
    yield "mock-infected mice", tf.read(sorted((folder / "cohort").glob("*Mock*")))
    yield "all mice", tf.read(folder / "cohort")
    yield "two donors", tf.read([folder / "ungated" / f"Donor{n}.fcs" for n in (1, 2)])
    yield "sorted marrow", tf.read(folder / "marrow_fcs")


def stains(n_runs=20):
    """Count the named stains: as measured, among cells dealt at random, and with one made to fail."""
    for name, adata in stain_studies():
        for step in (tf.pp.compensate, tf.pp.clean, tf.pp.transform, tf.pp.scale):
            step(adata)
        markers = adata[:, adata.var["role"] == "type"].to_df()
        values, rng = markers.to_numpy(), np.random.default_rng(0)
        rows = [own for own in adata.obs.groupby("sample", observed=True).indices.values() if len(own) >= 200]
        odd, alarms, found = find_odd_stains(values, rows), 0, 0
        for _ in range(n_runs):
            dealt = find_odd_stains(values, np.array_split(rng.permutation(len(values))[:8_000], 8))
            alarms += (dealt.failed | (dealt.shift != 0)).any()
            sample, marker, spoiled = rng.integers(len(rows)), rng.integers(values.shape[1]), values.copy()
            dimmest = np.sort(values[:, marker])[: len(values) // 10]
            spoiled[rows[sample], marker] = rng.choice(dimmest, len(rows[sample]))
            named = find_odd_stains(spoiled, rows)
            found += named.failed[sample, marker] or named.shift[sample, marker] != 0
        failed, shifted = (markers.columns[flags.nonzero()[1]].tolist() for flags in (odd.failed, odd.shift))
        print(f"{name}, {odd.failed.shape} stains: failed {failed}, shifted {shifted}")
        print(f"  of {n_runs} runs, {alarms} false alarms when dealt, and {found} made failures named")


CASES = {"volunteers": volunteers, "gains": gains, "speed": speed, "figure": figure, "stains": stains}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {list(CASES)}; by default, the first three")
    for case in parser.parse_args().cases or list(CASES)[:3]:
        CASES[case]()
