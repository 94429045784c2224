"""The fates and drivers of the pancreas in subsamples, with the cell cycle set aside and left in."""

import argparse
import warnings

import anndata
import numpy as np
import pandas as pd
import scanpy as sc
from tasks import data_folder

import timeflow as tf

MARKERS = {"Alpha": ["Gcg"], "Beta": ["Ins2"], "Delta": ["Sst", "Hhex"], "Epsilon": ["Ghrl"]}
TUNING_SEEDS = 10


def prepared(adata):
    """Take the steps of the guide."""
    sc.pp.filter_genes(adata, min_cells=20)
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    adata.raw = adata
    sc.pp.highly_variable_genes(adata, n_top_genes=1_000)
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata)
    return adata


def ranks(adata, ignore):
    """Rank each marker among the drivers of the lineage whose own cells are mostly of its type."""
    tf.tl.pseudotime(adata, {"clusters": "Ductal"}, ignore=ignore)
    tf.tl.lineages(adata)
    tf.tl.drivers(adata)
    types = pd.crosstab(adata.obs["timeflow_lineage"], adata.obs["clusters"]).drop("shared").idxmax(axis=1)
    found = {"lineages": len(types)}
    for fate, genes in MARKERS.items():
        for lineage in types.index[types == fate][:1]:
            table = list(tf.get.drivers(adata, lineage)["marker"])
            found |= {gene: table.index(gene) + 1 for gene in genes}
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=TUNING_SEEDS)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--share", type=float, default=0.8)
    options, rows = parser.parse_args(), {}
    cells = anndata.read_h5ad(data_folder() / "counts" / "pancreas.h5ad")
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        chosen = np.random.default_rng(seed).choice(cells.n_obs, int(options.share * cells.n_obs), False)
        sample = prepared(cells[np.sort(chosen)].copy())
        rows |= {(name, seed): ranks(sample, name) for name in ("cell cycle", None)}
    table = pd.DataFrame(rows).T
    for name, own in table.groupby(level=0, dropna=False):
        print(f"ignore={name!r}: all four fates in {own.notna().all(axis=1).sum()} of {len(own)}")
        print(own.droplevel(0).T.to_string(float_format="{:.0f}".format))
