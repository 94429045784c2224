"""What each part of the consensus adds, and how scores change with the flow and with k."""

from dataclasses import replace

import numpy as np
import pandas as pd
from tasks import ordering_tasks

import timeflow as tf
from timeflow.graph.graph import Graph
from timeflow.graph.neighbors import bridge, nearest_neighbors
from timeflow.numerics.rows import distinct_rows
from timeflow.ordering.paths.consensus import RECIPE, consensus_ordering

RECIPES = {
    "default": RECIPE,
    "no slowdown": replace(RECIPE, routes=tuple(replace(route, slowdown=0) for route in RECIPE.routes)),
    "no ridge": replace(RECIPE, routes=tuple(replace(route, ridge=0) for route in RECIPE.routes)),
    "no contour": replace(RECIPE, routes=tuple(replace(route, contour=0) for route in RECIPE.routes)),
    "no density in denoising": replace(RECIPE, spread=0),
    "no denoising": replace(RECIPE, scales=(0,)),
    "one tree": replace(RECIPE, scales=(12,), routes=RECIPE.routes[:1]),
    "no curves": replace(RECIPE, curves=False),
    "power 1": replace(RECIPE, routes=tuple(replace(route, power=1) for route in RECIPE.routes)),
}


def variants(adata):
    """Yield the name and the times of each variant."""
    root = adata.uns["root"]
    tf.tl.density(adata)
    cells = nearest_neighbors(adata.X, distinct_rows(adata.X), 15)
    point_of = cells.distinct.points
    roots = point_of[[adata.obs_names.get_loc(root)]]
    graph, _ = bridge(Graph.undirected(cells.distances), cells.points, roots)
    density, spacing = adata.obs["timeflow_log_density"].to_numpy()[cells.distinct.cells], cells.spacing()
    shuffled = np.random.default_rng(0).permutation(len(density))

    def consensus(spacing, density, recipe=RECIPE):
        return consensus_ordering(graph, cells.points, spacing, density, roots, recipe).time[point_of]

    def tool(adata, **options):
        return tf.tl.pseudotime(adata, root, copy=True, **options).obs["timeflow_pseudotime"]

    for name, recipe in RECIPES.items():
        yield name, consensus(spacing, density, recipe)
    yield "no flow", consensus(spacing, -np.log(spacing))
    yield "flow's density shuffled", consensus(spacing, density[shuffled])
    yield "both densities shuffled", consensus(spacing[shuffled], density[shuffled])
    yield "Euclidean weights", consensus(spacing, None)
    yield "paper", tool(adata, method="paper")
    yield "paper, Euclidean weights", tool(adata, method="paper", weights="euclidean")
    for k in (3, 5, 10, 20):
        yield f"k = {k}", tool(adata, n_neighbors=k)
    for model in ("maf", "nsf"):
        yield model, tool(tf.tl.density(adata, model=model, copy=True))


if __name__ == "__main__":
    scores = {}
    for task, adata in ordering_tasks():
        for name, time in variants(adata):
            adata.obs["time"] = time
            row = tf.metrics.ordering(adata, "stage", stages=adata.uns["lineages"], pseudotime_key="time")
            row["entropy"] = tf.metrics.entropy(adata, pseudotime_key="time")
            scores[name, task] = row[["concordance", "spearman", "entropy"]]
    print(pd.DataFrame(scores).T.groupby(level=0, sort=False).mean().round(3).to_string())
