"""Gates against FlowJo and the Gating-ML reference cases, roots by signature, and the time that both take.

Run ``python benchmarks/gating.py [counts] [roots] [speed] [many] [figure]``. It needs the extra ``gates``.
"""

import copy
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import flowio
import flowkit
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from tasks import data_folder, timed

import timeflow as tf
from timeflow.selection.cells import select_cells

GATES = data_folder() / "gates"
SURFACE = ["CD45", "CD45RA", "CD19", "CD11b", "CD4", "CD8", "CD34", "CD20", "CD33", "CD123", "CD38", "CD90"]
PROGENITORS = ["HSC", "MPP", "CMP", "GMP", "MEP", "Pre-B I"]
ROOT = "CD34 high, CD38 low"
STEPS = (tf.pp.compensate, tf.pp.transform, tf.pp.scale)


def gated(adata, name, **options):
    return tf.pp.gate(adata, GATES / name, copy=True, **options)


def marrow():
    adata = tf.read(data_folder() / "marrow_fcs", markers=[*SURFACE, "110_114-CD3"])
    tf.pp.transform(adata)
    return adata


def counts():
    adata = tf.read(GATES / "68983.fcs")
    first = gated(adata, "gating.wsp")
    table = first.uns["timeflow_gating"]["counts"].set_index("gate")[["events", "flowjo_events"]]
    print(table.assign(percent_off=(100 * (table["events"] / table["flowjo_events"] - 1)).round(2)))
    for step in STEPS:
        step(adata)
        changed = gated(adata, "gating.wsp").obsm["timeflow_gates"] != first.obsm["timeflow_gates"]
        print(f"After {step.__name__}, {changed.any(axis=1).sum()} events change their gates.")
    found = gated(tf.read(GATES / "data1.fcs"), "gml_all_gates.xml").obsm["timeflow_gates"]
    wrong = found.to_numpy() != pd.read_csv(GATES / "gml_truth.csv.gz")[found.columns].to_numpy(bool)
    print(f"Gating-ML: {wrong.sum()} wrong of {len(found):,} events in {found.shape[1]} gates.")


def roots():
    """Thin all CD34+ gates of the marrow, and tell which gate the root is from."""
    whole = marrow()
    progenitors = np.flatnonzero(whole.obs["sample"].isin(PROGENITORS))
    for share in (0.018, 0.005, 0.002, 0.001, 0.0005, 0):
        found = Counter()
        for seed in range(10 if share else 1):
            dropped = np.random.default_rng(seed).permutation(progenitors)[int(share * whole.n_obs) :]
            adata = tf.pp.scale(whole[~np.isin(np.arange(whole.n_obs), dropped)], copy=True)
            try:
                found[adata.obs["sample"].iloc[select_cells(adata, ROOT, adata.X, None, "root")[0]]] += 1
            except ValueError:
                found["refused"] += 1
        print(f"{share:.2%} CD34+ cells: {dict(found)}")


def speed():
    """Time a million events: the workspace's file 52 times over, and simulated cells."""
    source = flowio.FlowData(str(GATES / "68983.fcs"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.fcs")
        with path.open("wb") as file:
            flowio.create_fcs(file, source.events * 52, source.pnn_labels, source.pns_labels)
        adata, sample = tf.read(path), flowkit.Sample(path, sample_id="68983.fcs")

    def with_flowkit():
        samples = flowkit.parse_wsp(str(GATES / "gating.wsp"))["samples"]
        samples[sample.id]["gating_strategy"].gate_sample(sample, cache_events=True)

    cells = tf.datasets.simulated_marrow(adata.n_obs)
    cases = {
        "15 gates": lambda: tf.pp.gate(adata, GATES / "gating.wsp", template=sample.id),
        "15 gates with FlowKit alone": with_flowkit,
        "keep= with a threshold and a level": lambda: tf.pp.gate(adata, keep="CD45 > 1K, CD3 low", copy=True),
        "a root by signature": lambda: select_cells(cells, ROOT, cells.X, None, "root"),
        "a plot": lambda: tf.pl.cells(adata, "CD3", "CD19", show=False).figure.canvas.draw(),
    }
    for name, case in cases.items():
        print(f"{name}: {min(timed(case)[0] for _ in range(2)):.2f} s")


def many():
    """Time ever more gates, in processor time: the workspace's tree, side by side with copies of itself."""
    adata, workspace = tf.read(GATES / "68983.fcs"), ElementTree.parse(GATES / "gating.wsp")
    top = workspace.find("SampleList/Sample/SampleNode/Subpopulations")
    with tempfile.TemporaryDirectory() as folder:
        for n_trees in (1, 14, 134, 666):
            while len(top) < n_trees:
                top.append(copy.deepcopy(top[0]))
                top[-1].set("name", f"Copy {len(top)}")
            workspace.write(path := Path(folder, "many.wsp"))
            start = time.process_time()
            n_gates = gated(adata, path).obsm["timeflow_gates"].shape[1]
            print(f"{n_gates:,} gates: {time.process_time() - start:.2f} s")


def figure():
    """Draw the image of docs/guides/gating.md."""
    lymphocytes = gated(tf.read(GATES / "68983.fcs"), "gating.wsp")
    ends = ["B cells", "NK cells", "NK T cells", "CD4 T cells", "CD8 T cells", "gd T cells"]
    lymphocytes.obs["gate"] = lymphocytes.obs["timeflow_gate"].cat.set_categories(ends)
    bone = marrow()
    for step in STEPS:
        step(lymphocytes)
    tf.pp.scale(bone)
    tf.tl.pseudotime(bone, ROOT, weights="euclidean")
    bone.obs["gate"] = bone.obs["sample"].cat.set_categories(PROGENITORS)

    axes = plt.subplots(1, 2, figsize=(9.6, 3.5), layout="constrained")[1]
    tf.pl.cells(lymphocytes, "CD3", "NK1/1", color="gate", ax=axes[0])
    tf.pl.cells(bone, "CD34", "CD38", color="gate", ax=axes[1])
    image = Path(__file__).parents[1] / "docs" / "images" / "gating.png"
    plt.savefig(image, dpi=100, pil_kwargs={"optimize": True})


if __name__ == "__main__":
    plt.switch_backend("agg")
    for part in sys.argv[1:] or ["counts", "roots", "speed", "many"]:
        {"counts": counts, "roots": roots, "speed": speed, "many": many, "figure": figure}[part]()
