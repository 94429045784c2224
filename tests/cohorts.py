"""Simulated patients, and a reference of healthy ones. Copy what is cached before changing it."""

from functools import cache

import anndata
import numpy as np
import pandas as pd
from fcs_files import spillover_keyword, write_fcs

import timeflow as tf

TIME = "timeflow_pseudotime"
BLOCKED = "Neutrophil intermediate"


def patient(number, n_cells=2_000, *, blocked=False):
    """A block triples the cells of one stage."""
    pool = tf.datasets.simulated_marrow(3 * n_cells, 10, n_lineages=2, patient=number, rng=number)
    return pool[(np.arange(pool.n_obs) < n_cells) | (blocked & (pool.obs["stage"] == BLOCKED))].copy()


def cohort(patients):
    return anndata.concat(patients, label="sample", index_unique=":")


@cache
def healthy():
    adata = cohort({f"H{i}": patient(100 + i, 1_200) for i in range(5)})
    tf.pp.scale(adata)
    tf.tl.density(adata, steps=60)
    tf.tl.pseudotime(adata, {"stage": "HSC"})
    tf.tl.lineages(adata, terminals={"stage": ["Neutrophil mature", "Erythroid mature"]})
    return adata


@cache
def reference():
    return tf.Reference.from_adata(healthy())


@cache
def projected():
    """Six well patients and six with a block, projected."""
    adata = cohort({f"P{i}": patient(i + 1, blocked=i >= 6) for i in range(12)})
    adata.obs["group"] = np.where(adata.obs["sample"].cat.codes >= 6, "blocked", "well")
    return tf.tl.project(adata, reference(), copy=True)


def write_raw(path, adata, spill=0.1):
    """Save simulated cells as a flow cytometer would: linear, and with spillover."""
    dyes = [f"B{500 + 20 * n}-A" for n in range(adata.n_vars)]
    matrix = np.eye(len(dyes)) + spill * np.eye(len(dyes), k=1)
    events = np.column_stack([50_000 + 9_000 * adata.X[:, 0], 150 * np.sinh(6 * adata.X) @ matrix])
    panel = {"FSC-A": ""} | dict(zip(dyes, adata.var_names, strict=True))
    write_fcs(path, events, panel, {"$SPILLOVER": spillover_keyword(dyes, matrix)})
    return path


def study(level=0.0, *, n_cells=300, seed=0, **columns):
    """A sample for each row of the `columns`, with two markers. The first is raised by each one's `level`."""
    rng, sheet = np.random.default_rng(seed), pd.DataFrame(columns)
    sheet["sample"] = [f"S{number}" for number in sheet.index]
    rows = np.repeat(sheet.index, n_cells)
    obs = sheet.iloc[rows].reset_index(drop=True).rename(index=str).assign(time=rng.random(len(rows)))
    values = obs[["time"]].to_numpy() + rng.normal(0, 0.05, (len(rows), 2))
    values[:, 0] += np.broadcast_to(level, len(sheet))[rows]
    return anndata.AnnData(values.astype(np.float32), obs, pd.DataFrame(index=["CD69", "CD4"]))
