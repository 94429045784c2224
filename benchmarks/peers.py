"""DPT, Palantir, Slingshot and scFates, with their default settings or those of their tutorials."""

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


def palantir_masks(values, root):
    from palantir import presults

    result = palantir(values, root)
    fates = result.branch_probs
    if not fates.shape[1]:
        return np.ones((len(values), 1), bool)
    adata = AnnData(obs=result.pseudotime.to_frame("palantir_pseudotime"))
    adata.obsm["palantir_fate_probabilities"] = fates
    return np.asarray(presults.select_branch_cells(adata))


def slingshot_masks(values, root):
    """Run the port pyslingshot-bio on k-means clusters, and give each lineage the cells that it times."""
    from pyslingshot import slingshot
    from sklearn.cluster import KMeans

    labels = KMeans(int(np.clip(len(values) ** 0.5 / 3, 6, 30)), random_state=0).fit_predict(values)
    with warnings.catch_warnings(action="ignore"):
        result = slingshot(values.astype(float), labels.astype(str), start_cluster=str(labels[root]))
    return np.isfinite(np.asarray(result.pseudotime))


def scfates_masks(values, root):
    """Fit its principal tree in Palantir's diffusion space, and give each tip the cells on its path."""
    import networkx as nx
    import scFates
    from palantir import utils

    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        space = utils.determine_multiscale_space(utils.run_diffusion_maps(pd.DataFrame(values)))
        adata = AnnData(values, obsm={"X_space": space.to_numpy()})
        nodes = min(200, len(values) // 3)
        scFates.tl.tree(adata, nodes, "X_space", method="ppt", ppt_lambda=100, ppt_sigma=0.025, seed=1)
    node, tree = adata.obsm["X_R"].argmax(axis=1), nx.from_numpy_array(adata.uns["graph"]["B"])
    tips = [tip for tip in adata.uns["graph"]["tips"] if tip != node[root]]
    return np.column_stack([np.isin(node, nx.shortest_path(tree, node[root], tip)) for tip in tips])


BRANCH_MASKS = {"Palantir": palantir_masks, "Slingshot": slingshot_masks, "scFates": scfates_masks}
