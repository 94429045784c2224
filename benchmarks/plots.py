"""Time each plot of a million simulated cells, drawn and saved: python benchmarks/plots.py [CELLS.h5ad].

The optional file keeps the ordered cells between runs.
"""

import io
import sys
import time
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import timeflow as tf

N_CELLS = 1_000_000


def ordered_cells():
    adata = tf.datasets.simulated_marrow(N_CELLS)
    tf.tl.pseudotime(adata, root=adata.uns["root"])
    rng = np.random.default_rng(0)
    adata.obs["noisy_time"] = adata.obs["true_time"] + rng.normal(0, 0.1, N_CELLS)
    adata.obs["sample"] = pd.Categorical(rng.choice(["P1", "P2", "P3"], N_CELLS))
    fates = pd.get_dummies(adata.obs["lineage"], dtype=float).rename(columns=str)
    adata.obsm["timeflow_fate_probabilities"] = fates.mask(adata.obs["lineage"].isna(), 0.25, axis=0)
    return adata


def plots(adata):
    times = ["timeflow_pseudotime", "true_time", "noisy_time"]
    return {
        "trends, 8 markers": (tf.pl.trends, {"color": "stage", "lineages": False}),
        "trends, 20 markers": (
            tf.pl.trends,
            {"markers": adata.var_names, "color": "stage", "lineages": False},
        ),
        "trends, 4 markers x 4 lineages": (tf.pl.trends, {"color": "stage"}),
        "trends, 4 markers x 4 lineages x 3 samples": (tf.pl.trends, {"groupby": "sample"}),
        "stages": (tf.pl.stages, {"stage_key": "stage"}),
        "heatmap": (tf.pl.heatmap, {"color": "stage"}),
        "distribution": (tf.pl.distribution, {"color": "stage"}),
        "methods, 3 pseudotimes": (
            tf.pl.methods,
            {
                "pseudotime_keys": times,
                "markers": "CD34",
                "stage_key": "stage",
                "stages": adata.uns["lineages"],
            },
        ),
        "paths": (tf.pl.paths, {}),
        "density": (tf.pl.density, {}),
    }


if __name__ == "__main__":
    plt.switch_backend("agg")
    kept = Path(sys.argv[1]) if sys.argv[1:] else None
    adata = ad.read_h5ad(kept) if kept and kept.exists() else ordered_cells()
    if kept and not kept.exists():
        adata.write_h5ad(kept)
    print(f"{'plot':45}{'PDF, s':>8}{'PDF, MB':>9}{'PNG, s':>8}")
    for name, (plot, arguments) in plots(adata).items():
        results = {}
        for kind in ("pdf", "png"):
            start = time.perf_counter()
            plot(adata, show=False, **arguments)
            plt.savefig(file := io.BytesIO(), format=kind, dpi=300 if kind == "pdf" else "figure")
            results[kind] = time.perf_counter() - start, file.tell() / 1e6
            plt.close()
        print(f"{name:45}{results['pdf'][0]:8.1f}{results['pdf'][1]:9.2f}{results['png'][0]:8.1f}")
