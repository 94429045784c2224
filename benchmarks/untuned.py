"""Times and trees on the nine tasks that set no constant, beside DPT's and Palantir's from the same root."""

import pandas as pd
import peers
from lineages import MASKS, path_f1
from tasks import ordering_tasks

import timeflow as tf


def scores(adata):
    root = adata.obs_names.get_loc(adata.uns["root"])
    tf.tl.density(adata)
    tf.tl.pseudotime(adata, root)
    tf.tl.lineages(adata)
    times = {
        "TimeFlow": adata.obs["timeflow_pseudotime"].to_numpy(),
        "DPT": peers.dpt(adata.X, root),
        "Palantir": peers.palantir(adata.X, root).pseudotime.to_numpy(),
    }
    row = {}
    for method, time in times.items():
        adata.obs["time"] = time.clip(max=2)  # DPT gives no time to cells that it cannot reach.
        found = tf.metrics.ordering(adata, "stage", stages=adata.uns["lineages"], pseudotime_key="time")
        row["concordance", method] = found["concordance"]
    for method, masks in {
        "TimeFlow": adata.obsm[MASKS],
        "Palantir": peers.palantir_masks(adata.X, root),
    }.items():
        row["path F1", method] = path_f1(adata, masks)
    return row


if __name__ == "__main__":
    table = pd.DataFrame({name: scores(adata) for name, adata in ordering_tasks(folder="trees")}).T
    table.loc["mean"] = table.mean()
    print(table.round(3).to_string())
