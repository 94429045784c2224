"""Scores and times on the tasks with known stages, beside DPT's and Palantir's.

The peers' scores come from the results stored with the data. Their times are measured now, warm.
"""

import argparse

import pandas as pd
import peers
from tasks import TUNING, ordering_tasks, timed

import timeflow as tf

METHODS = {
    "TimeFlow": "timeflow",
    "with a flow": "flow",
    "paper": "paper",
    "DPT": "dpt",
    "Palantir": "palantir",
}


def with_a_flow(adata, root, key_added):
    tf.tl.density(adata, key_added=key_added)
    tf.tl.pseudotime(adata, root, key_added=key_added)


def run(adata, time_peers):
    root = adata.obs_names.get_loc(adata.uns["root"])
    seconds = {
        "paper": timed(tf.tl.pseudotime, adata, root, method="paper", key_added="paper")[0],
        "TimeFlow": timed(tf.tl.pseudotime, adata, root)[0],
        "with a flow": timed(with_a_flow, adata, root, key_added="flow")[0],
    }
    if time_peers:
        seconds |= {
            "DPT": timed(peers.dpt, adata.X, root)[0],
            "Palantir": timed(peers.palantir, adata.X, root)[0],
        }
    row = {}
    for method, prefix in METHODS.items():
        key = f"{prefix}_pseudotime"
        scores = tf.metrics.ordering(adata, "stage", stages=adata.uns["lineages"], pseudotime_key=key)
        scores["entropy"] = tf.metrics.entropy(adata, pseudotime_key=key)
        row |= {(score, method): scores[score] for score in ("concordance", "spearman", "entropy")}
    return pd.Series(row | {("seconds", method): value for method, value in seconds.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="by default, all")
    parser.add_argument("--quick", action="store_true", help="do not time the peers")
    options = parser.parse_args()
    for _, warm_up in ordering_tasks(["mouse_marrow"]):
        run(warm_up, not options.quick)
    table = pd.DataFrame(
        {name: run(adata, not options.quick) for name, adata in ordering_tasks(options.tasks)}
    ).T
    concordance = table["concordance"]
    close = concordance["TimeFlow"] >= concordance[["DPT", "Palantir"]].max(axis=1) - 0.02
    tuning = table.index.isin(TUNING)
    means = {
        "tuning half": table[tuning].mean(),
        "held-out half": table[~tuning].mean(),
        "mean": table.mean(),
    }
    table = pd.concat([table, pd.DataFrame(means).T])
    for score in table.columns.unique(0):
        print(f"\n{score}\n{table[score].round(4 if score == 'concordance' else 3).to_string()}")
    print(f"\nWithin 0.02 of the better peer's concordance, or above: {close.sum()} of {len(close)} tasks")
