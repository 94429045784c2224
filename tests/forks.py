"""Cells on a fork whose curves are known, for the tests of trends and plots."""

import numpy as np
import pandas as pd
from anndata import AnnData

SPLIT = 0.3


def fork(n_cells=3_000, fates=True):
    """Simulate a trunk and two branches. CD34 falls in both, CD14 rises in one, and pERK1/2 peaks at 0.5."""
    rng = np.random.default_rng(0)
    time = np.linspace(0, 1, n_cells)
    trunk, mono = time < SPLIT, rng.random(n_cells) < 0.7
    truth = np.c_[
        1 - time, 2 * np.maximum(time - SPLIT, 0) * mono, 0.5 * np.exp(-((time - 0.5) ** 2) / 0.02), 0 * time
    ]
    obs = pd.DataFrame(
        {
            "timeflow_pseudotime": time,
            "stage": pd.Categorical(np.select([trunk, mono], ["HSC/MPP", "Mono"], "Ery")),
            "sample": pd.Categorical(rng.choice(["P1", "P2"], n_cells)),
        },
        index=[f"c{i}" for i in range(n_cells)],
    )
    values = (truth + rng.normal(0, 0.05, truth.shape)).astype(np.float32)
    adata = AnnData(values, obs=obs, var=pd.DataFrame(index=["148-CD34", "CD14", "pERK1/2", "CD3"]))
    if fates:
        probability = np.where(trunk, 0.7, mono)
        table = pd.DataFrame({"Mono": probability, "Ery": 1 - probability}, index=obs.index)
        adata.obsm["timeflow_fate_probabilities"] = table
        adata.obsm["timeflow_branch_masks"] = table > 0
    return adata
