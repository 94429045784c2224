"""Measure tf.tl.trends: python benchmarks/trends.py [accuracy] [coverage] [tree] [cytometry] [genes]."""

import itertools
import os
import sys
import time
import tracemalloc
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from pygam import LinearGAM, s
from scipy import sparse

import timeflow as tf
from timeflow.trajectory.curves import stray_cells, tree_curves, without_strays
from timeflow.trajectory.topology import Segment, Topology

TRUTHS = {
    "line": lambda t: t,
    "switch": lambda t: 1 / (1 + np.exp(-(t - 0.5) / 0.06)),
    "sharp switch": lambda t: 1 / (1 + np.exp(-(t - 0.5) / 0.025)),
    "bump": lambda t: np.exp(-((t - 0.4) ** 2) / 0.02),
}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def with_time(values, times):
    adata = ad.AnnData(values)
    adata.obs["timeflow_pseudotime"] = times
    return adata


def accuracy():
    """Compare every marker with pyGAM on all cells, at the same smoothness."""
    if "TIMEFLOW_DATA" not in os.environ:
        print("accuracy: skipped, because TIMEFLOW_DATA does not name the folder of real data")
        return
    errors = {}
    for path in sorted(Path(os.environ["TIMEFLOW_DATA"], "ordering").glob("*.h5ad")):
        adata = ad.read_h5ad(path)
        for key in ("dpt_pseudotime", "palantir_pseudotime"):
            cells = adata[np.isfinite(adata.obs[key])].copy()
            tf.tl.trends(cells, pseudotime_key=key)
            fitted = cells[~stray_cells(cells.obs[key].to_numpy(float))]
            for row in cells.uns["timeflow_trends"]["ranking"].itertuples():
                position = cells.var_names.get_loc(row.marker)
                near_cells = np.isfinite(cells.varm["timeflow_trends_se"][position])
                curve = cells.varm["timeflow_trends"].iloc[position][near_cells]
                gam = LinearGAM(s(0, lam=row.smoothness)).fit(fitted.obs[key], fitted.X[:, position])
                expected = gam.predict(curve.index.astype(float))
                errors[path.stem, key, row.marker] = np.abs(curve - expected).max() / np.ptp(expected)
    table = 100 * pd.Series(errors)
    print(f"accuracy: over {len(table)} curves, the greatest distance from pyGAM, as % of the range:")
    print(f"  median {table.median():.3f}, worst {table.max():.3f} in {table.idxmax()}")


def coverage():
    """Simulate 200 markers for each truth, with crowding and with scatter that grows sevenfold."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame()
    for n_cells in (200, 2_000, 20_000, 200_000):
        times = rng.beta(1.3, 0.8, n_cells)
        noise = rng.standard_normal((n_cells, 200), dtype=np.float32) * (0.05 + 0.3 * times)[:, None]
        for name, truth in TRUTHS.items():
            adata = with_time(truth(times)[:, None] + noise, times)
            tf.tl.trends(adata)
            curves = adata.varm["timeflow_trends"]
            distance = np.abs(curves.to_numpy() - truth(curves.columns.astype(float).to_numpy()))
            table.loc[name, n_cells] = np.mean(distance < 1.96 * adata.varm["timeflow_trends_se"])
    print(f"coverage of the 95% band, by number of cells:\n{table.round(3)}")


def tree():
    """Simulate a fork at 0.3, with 90% of the cells on one branch. Each truth is on one branch only."""
    rng, table = np.random.default_rng(0), {}
    fork = Topology((Segment((0, 1), 0, 0.3), *(Segment((own,), 0.3, 1, parent=0) for own in (0, 1))))
    for n_cells, (name, truth) in itertools.product((500, 5_000, 20_000), TRUTHS.items()):
        times, branch = rng.beta(1.3, 0.8, n_cells), (rng.random(n_cells) < 0.1).astype(int)
        changes_on = np.arange(200) % 2

        def mean(times, branch, truth=truth, changes_on=changes_on):
            return truth(np.where(branch == changes_on, times[:, None].clip(0.3), 0.3))

        values = (
            mean(times, branch[:, None]) + rng.normal(size=(n_cells, 200)) * (0.05 + 0.3 * times)[:, None]
        )
        weights, grids = without_strays(times, [np.where(times < 0.3, 0.5, branch == own) for own in (0, 1)])
        for way, topology in {"together": fork, "apart": Topology.apart(2)}.items():
            curves = tree_curves(times, values, weights, np.arange(n_cells), topology, grids)
            errors = np.array([curves[own].mean - mean(grids[own], own).T for own in (0, 1)])
            bands = 1.96 * np.array([curves[own].error for own in (0, 1)])
            table.setdefault((n_cells, name), {}).update(
                {
                    ("coverage", way): np.mean((np.abs(errors) < bands)[np.isfinite(bands)]),
                    ("error", way): np.sqrt(np.mean(errors**2)),
                    ("false change", way): np.mean(
                        [curves[own].change[changes_on != own] > 0 for own in (0, 1)]
                    ),
                }
            )
    print(f"a fork's curves:\n{pd.DataFrame(table).T.sort_index(axis=1).round(3).to_string()}")


def cytometry():
    """Time 20 markers. pyGAM fits one at a time, so its time for two is multiplied by ten."""
    for n_cells in (10_000, 1_000_000):
        adata = tf.datasets.simulated_marrow(n_cells, 20, n_lineages=1)
        times = adata.obs["true_time"].to_numpy()
        first, *later = (
            seconds(lambda a=adata: tf.tl.trends(a, pseudotime_key="true_time")) for _ in range(4)
        )
        peer = 10 * seconds(lambda t=times, x=adata.X: [LinearGAM(s(0)).fit(t, x[:, i]) for i in range(2)])
        print(
            f"{n_cells:,} cells x 20 markers: {np.median(later):.3f} s (first call {first:.3f} s); "
            f"pyGAM at one smoothness {peer:.1f} s; {peer / np.median(later):.0f} times faster"
        )


def genes():
    """Time 50,000 cells x 20,000 genes, 5% of them not zero, in one lineage."""
    import palantir

    rng = np.random.default_rng(0)
    n_cells, n_genes, per_cell = 50_000, 20_000, 1_000
    stride = n_genes // per_cell
    columns = np.arange(0, n_genes, stride) + rng.integers(stride, size=(n_cells, per_cell), dtype=np.int32)
    times = rng.random(n_cells)
    counts = 1 + rng.poisson(np.where(columns % 10 == 0, 5 * times[:, None], 1))
    parts = (np.log1p(counts.ravel(), dtype=np.float32), columns.ravel(), np.arange(n_cells + 1) * per_cell)
    adata = with_time(sparse.csr_matrix(parts, shape=(n_cells, n_genes)), times)
    adata.obsm["branch_masks"] = pd.DataFrame({"all": True}, index=adata.obs_names)
    del columns, counts, parts

    ours = seconds(lambda: tf.tl.trends(adata))
    tracemalloc.start()
    tf.tl.trends(adata)
    peak = tracemalloc.get_traced_memory()[1] / 1e9
    tracemalloc.stop()
    print(
        f"50,000 cells x 20,000 genes: {ours:.1f} s, {peak:.2f} GB at most (a dense copy is 4 GB)", flush=True
    )

    # Palantir needs over 20 GB for all genes. Its cost is a constant plus a price for each gene.
    def palantir_seconds(n):
        part = adata[:, :n].copy()
        return seconds(
            lambda: palantir.presults.compute_gene_trends(part, pseudo_time_key="timeflow_pseudotime")
        )

    _, few, many = (palantir_seconds(n) for n in (100, 1_000, 5_000))
    peer = many + (many - few) / 4_000 * (n_genes - 5_000)
    print(f"Palantir: {few:.1f} s for 1,000 genes and {many:.1f} s for 5,000, so {peer:.1f} s for all")
    print(f"{peer / ours:.1f} times faster")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, coverage, tree, cytometry, genes)}
    for name in sys.argv[1:] or parts:
        parts[name]()
