"""Measure the RNA workflow on simulated counts: python benchmarks/genes.py PART [PART ...].

tree      whether the tree is found after scanpy's usual steps
errors    false discoveries and power of the tests
power     the same against tradeSeq (pip install tradeseq-python)
ordering  the time to order 50,000 cells, against scanpy's DPT
speed     the time to test 20,000 genes in 50,000 cells
tradeseq  tradeSeq's time for that, from a few genes
scfates   scFates's time for that, from a few genes (pip install scFates rpy2; it needs R with mgcv)
"""

import re
import sys
import time
import tracemalloc
import warnings

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc

import timeflow as tf

TIME, MASKS = "timeflow_pseudotime", "timeflow_branch_masks"
CASES = {
    "plain": {},
    "three batches": {"n_batches": 3},
    "unequal depth": {"depth_spread": 0.8},
    "no trajectory": {"changing": 0, "depth_spread": 0.8},
}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def prepared(adata, n_comps=30):
    """Take scanpy's usual steps."""
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=adata.n_vars // 2)
    if adata.obs["batch"].nunique() > 1:
        tf.pp.align_genes(adata, "batch")
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, n_comps)
    return adata


def order(adata, **options):
    tf.tl.pseudotime(adata, root=adata.uns["root"])
    tf.tl.lineages(adata, **options)


def ends(adata):
    """Give the true fate of each found lineage's last cells."""
    last = {name: adata.obs[cells].nlargest(30, TIME) for name, cells in adata.obsm[MASKS].items()}
    return {name: cells["fate"].mode()[0] for name, cells in last.items()}


def tree():
    for seed in range(10):
        adata, row = prepared(tf.datasets.simulated_counts(rng=seed), 50), []
        for n_comps in (15, 30, 50):
            sc.pp.pca(adata, n_comps)
            order(adata)
            rho = adata.obs[TIME].corr(adata.obs["true_time"], method="spearman")
            used = len(adata.uns["timeflow"]["features"])
            row.append(f"{used} of {n_comps}: {''.join(sorted(ends(adata).values()))} {rho:.3f}")
        print(f"seed {seed}", *row, sep=" | ", flush=True)


def differs(adata, fork, fates):
    """Flag the genes whose true courses are not alike in all the lineages of a fork."""
    own = [fates[name] for name in re.split(", | vs ", fork) if name in fates]
    is_primed = (adata.var["kind"] == "primed") & adata.var["lineage"].isin(own)
    return is_primed | (adata.varm["true_changes"][own].nunique(axis=1) > 1)


def analysed(seed, known_order=False, **settings):
    """Order and test, and give both tables with the truth of each row."""
    adata = prepared(tf.datasets.simulated_counts(2_000, 1_000, depth=1_500, rng=seed, **settings))
    if known_order:
        adata.obs[TIME], adata.obsm[MASKS] = adata.obs["true_time"], adata.obsm["true_branch_masks"]
        adata.obsm["timeflow_fate_probabilities"] = adata.obsm[MASKS].astype(float)
    else:
        order(adata)
    if settings.get("changing") == 0:
        # Noise has one lineage, so cut two from it for the drivers.
        side, trunk = adata.obsm["X_pca"][:, 1] > 0, adata.obs[TIME] < adata.obs[TIME].quantile(0.3)
        adata.obsm["cut"] = pd.DataFrame({"up": side | trunk, "down": ~side | trunk})
    tf.tl.trends(adata, covariates="batch")
    trends, fates = tf.get.ranking(adata), ends(adata)
    pairs = zip(trends["marker"], trends["lineage"].map(fates), strict=True)
    tables = {"trends": trends.assign(true=adata.varm["true_changes"].stack().loc[list(pairs)].to_numpy())}
    if len(fates) > 1 or "cut" in adata.obsm:
        tf.tl.drivers(adata, covariates="batch", fate_key="cut" if "cut" in adata.obsm else None)
        drivers = tf.get.drivers(adata)
        truth = pd.concat({fork: differs(adata, fork, fates) for fork in drivers["fork"].unique()})
        tables["drivers"] = drivers.assign(
            true=truth[list(drivers[["fork", "marker"]].itertuples(False))].to_numpy()
        )
    return adata, tables


def errors():
    for case, settings in CASES.items():
        rows = []
        for seed in range(20 if case == "no trajectory" else 5):
            for name, table in analysed(seed, **settings)[1].items():
                true = table["true"][table["p_adjusted"] <= 0.05]
                power = true.sum() / max(table["true"].sum(), 1)
                rows.append({"test": name, "any": len(true) > 0, "false": (~true).mean(), "power": power})
        print(case, pd.DataFrame(rows).groupby("test").agg(["mean", "max"]).round(3), sep="\n", flush=True)


def power_at(p, true, rate=0.05):
    """Give the share of true rows that are found at the last cut-off with this false discovery rate."""
    true = np.asarray(true)[np.argsort(np.nan_to_num(np.asarray(p, float), nan=1), kind="stable")]
    hits = np.cumsum(true)
    return np.max(hits, where=hits >= (1 - rate) * np.arange(1, len(true) + 1), initial=0) / true.sum()


def fit_tradeseq(adata, genes, time_key=TIME, masks=MASKS):
    import tradeseq

    counts = adata.layers.get("counts", adata.X)
    cells = ad.AnnData(obs=adata.obs[[]], var=adata.var.iloc[genes, :0])
    cells.layers["counts"] = counts[:, genes].toarray()
    cells.obsm["cell_weights"] = adata.obsm[masks].to_numpy(float) + 1e-9
    cells.obsm["pseudotime"] = np.tile(adata.obs[[time_key]].to_numpy(float), adata.obsm[masks].shape[1])
    # To its advantage, it gets the size factors of the genes that are truly flat.
    flat = counts @ (adata.var["kind"] == "flat").to_numpy(float)
    tradeseq.fit_gam(cells, offset=np.log(np.maximum(flat, 1)), verbose=False)
    return tradeseq.association_test(cells, lineages=True), tradeseq.pattern_test(cells)


def power(n_genes=200):
    for case, known_order in [("true order", True), ("estimated order", False)]:
        adata, tables = analysed(0, known_order, depth_spread=0.5)
        along, between = fit_tradeseq(adata, np.arange(n_genes))
        genes, lineages = adata.var_names[:n_genes], adata.obsm[MASKS].columns
        ours = (
            tables["trends"]
            .set_index(["lineage", "marker"])
            .loc[pd.MultiIndex.from_product([lineages, genes])]
        )
        theirs = along[[f"pvalue_{i + 1}" for i in range(len(lineages))]].to_numpy().T.ravel()
        print(f"{case}, trends: {power_at(ours['p_value'], ours['true']):.3f}", end=", ")
        print(f"tradeSeq {power_at(theirs, ours['true']):.3f}")
        ours = tables["drivers"].groupby("marker").agg({"p_value": "min", "true": "any"}).loc[genes]
        print(f"{case}, drivers: {power_at(ours['p_value'], ours['true']):.3f}", end=", ")
        print(f"tradeSeq {power_at(between['pvalue'], ours['true']):.3f}", flush=True)


def ordering():
    def dpt(adata):
        adata.uns["iroot"] = adata.obs_names.get_loc(adata.uns["root"])
        sc.pp.neighbors(adata)
        sc.tl.diffmap(adata)
        sc.tl.dpt(adata)

    # The first round compiles both.
    for n_cells in (10_000, 50_000):
        adata = prepared(tf.datasets.simulated_counts(n_cells, 1_000), 50)
        ours, theirs = (seconds(lambda: run(adata)) for run in (order, dpt))  # noqa: B023
    print(f"50,000 cells: pseudotime and lineages {ours:.1f} s; neighbors, diffmap and dpt {theirs:.1f} s")


def large():
    """Ten copies of 5,000 cells, which take as long to test as 50,000 different ones."""
    part = tf.datasets.simulated_counts(5_000, 20_000, depth=1_500)
    return ad.concat([part] * 10, index_unique="-", merge="first")


def speed():
    adata, truth = large(), {"pseudotime_key": "true_time", "fate_key": "true_branch_masks"}
    print(f"{adata.X.nnz / np.prod(adata.shape):.1%} of the counts are not zero")
    for tool in (tf.tl.trends, tf.tl.drivers):
        tracemalloc.start()
        took = seconds(lambda: tool(adata, **truth))  # noqa: B023
        print(f"{tool.__name__}: {took:.1f} s, {tracemalloc.get_traced_memory()[1] / 1e9:.1f} GB", flush=True)
        tracemalloc.stop()


def extrapolated(name, run):
    """Warm up, time 2 genes and then 10, each as dense as those of `large`, and extend the line."""
    adata = tf.datasets.simulated_counts(50_000, 200, depth=15)
    _, few, more = (seconds(lambda: run(adata, np.arange(n))) for n in (2, 2, 10))  # noqa: B023
    print(f"{name}: {(more - few) / 8:.2f} s a gene, so {(more - few) / 8 * 20_000:,.0f} s")


def tradeseq():
    import tradeseq  # noqa: F401

    extrapolated(
        "tradeSeq", lambda adata, genes: fit_tradeseq(adata, genes, "true_time", "true_branch_masks")
    )


def scfates():
    import scFates

    def run(adata, genes):
        cells = adata[:, genes].copy()
        segments = cells.obsm["true_branch_masks"] @ [1, 2, 4]
        cells.obs["t"], cells.obs["seg"] = cells.obs["true_time"], segments.astype(str)
        sc.pp.log1p(cells)
        scFates.tl.test_association(cells)

    extrapolated("scFates", run)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (tree, errors, power, ordering, speed, tradeseq, scfates)}
    for name in sys.argv[1:] or ["ordering", "speed"]:
        parts[name]()
