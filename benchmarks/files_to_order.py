"""Score ``timeflow run`` on real files, against the same ordering of prepared values.

Run ``python benchmarks/files_to_order.py`` with ``TIMEFLOW_DATA`` set.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu

import timeflow as tf

SURFACE_MARKERS = "CD45,CD45RA,CD19,CD11b,CD4,CD8,CD34,CD20,CD33,CD123,CD38,CD90,110_114-CD3"
PSEUDOTIME = "timeflow_pseudotime"


def run(path, *arguments):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "timeflow", "run", path, *arguments, "--out", out, "--quiet"]
        start = time.perf_counter()
        subprocess.run(command, check=True)
        seconds = time.perf_counter() - start
        adata = tf.read(Path(out, "result.h5ad"))
    method = adata.uns["timeflow_pp"]["transform"]["method"]
    print(f"{path.name} {arguments[-1]!r}: {adata.n_obs:,} cells, transform {method}, {seconds:.1f} s")
    return adata


def marrow(data):
    prepared = tf.read(data / "ordering/marrow.h5ad")
    lineages = prepared.uns["lineages"]

    def concordance(adata, stage_key):
        return tf.metrics.ordering(adata, stage_key, stages=lineages)["concordance"]

    tf.tl.pseudotime(prepared, prepared.uns["root"])
    print(f"prepared marrow from its own root: concordance {concordance(prepared, 'stage'):.3f}")
    raw = tf.read(data / "marrow_fcs", markers=SURFACE_MARKERS.split(","))
    tf.pp.transform(raw)
    # The prepared values run from each marker's least to its greatest, in the same order of markers.
    values = (raw.X - raw.X.min(axis=0)) / np.ptp(raw.X, axis=0)
    same_cell = raw.obs_names[np.abs(values - prepared[prepared.uns["root"]].X).sum(axis=1).argmin()]
    adata = run(data / "marrow_fcs", "--markers", SURFACE_MARKERS, "--root", same_cell)
    print(f"  concordance from that same cell {concordance(adata, 'sample'):.3f}")
    for root in ("CD34 high, CD38 low", "CD34 high"):
        adata = run(data / "marrow_fcs", "--markers", SURFACE_MARKERS, "--root", root)
        tf.tl.pseudotime(prepared, dict(term.split() for term in root.split(",")))
        ours, theirs = concordance(adata, "sample"), concordance(prepared, "stage")
        print(f"  concordance {ours:.3f}; prepared, from the same signature, {theirs:.3f}")


def thymus(data):
    path = data / "originals/sample_masscyt.fcs"
    pseudotime = run(path, "--root", "CD117 high").obs[PSEUDOTIME]
    markers = tf.read(path).to_df()
    higher, lower = markers[["CD4", "CD8"]].max(axis=1), markers[["CD4", "CD8"]].min(axis=1)
    single, double = (
        pseudotime[(higher > 2.5) & (lower < 1.5) & (markers["CD3"] > 3)],
        pseudotime[lower > 2.5],
    )
    auc = mannwhitneyu(single, double).statistic / (len(single) * len(double))
    print(f"  single-positive after double-positive cells: AUC {auc:.3f}")


if __name__ == "__main__":
    if "TIMEFLOW_DATA" not in os.environ:
        sys.exit("Skipped: this needs real data. Set TIMEFLOW_DATA to its folder.")
    folder = Path(os.environ["TIMEFLOW_DATA"])
    thymus(folder)
    marrow(folder)
    run(folder / "cohort", "--root", "CD117 high")
