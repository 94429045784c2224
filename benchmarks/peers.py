"""DPT and Palantir, with their default settings."""

import contextlib
import io
import warnings

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData


def dpt(values, root):
    adata = AnnData(values, uns={"iroot": root})
    with warnings.catch_warnings(action="ignore"):
        sc.pp.neighbors(adata, use_rep="X")
        sc.tl.diffmap(adata)
        sc.tl.dpt(adata)
    return adata.obs["dpt_pseudotime"].to_numpy()


def palantir(values, root):
    """Run Palantir, and return its result: `pseudotime` and `branch_probs`."""
    from palantir import core, utils

    table = pd.DataFrame(values, index=np.arange(len(values)).astype(str))
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        space = utils.determine_multiscale_space(utils.run_diffusion_maps(table))
        return core.run_palantir(space, str(root), num_waypoints=min(1_200, len(values)))
