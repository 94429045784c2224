"""Gather the parts of a reference from fitted cells."""

import hashlib
import json
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.batches.staining import MIN_CELLS, StainedPopulations
from timeflow.batches.step import as_measured
from timeflow.data.design import Design, are_anchors
from timeflow.data.formats.schemas import FLOW, conformed
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.records import find_record, follows, read_record, require_fresh, stale
from timeflow.data.values import Features, Source, read_cells
from timeflow.keys import ALL_CELLS
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.rows import fingerprint
from timeflow.ordering.density.estimate import fit_density
from timeflow.progress import logger
from timeflow.reference.landmarks import Landmarks, Placer
from timeflow.reference.panel import Panel
from timeflow.trajectory.curves import tree_curves, without_strays
from timeflow.trajectory.lineages import Tree, projected_weights, read_lineages
from timeflow.trajectory.placement import Atlas, choose_points
from timeflow.trajectory.summary import summarise

MOST_SAMPLES = 200
_TIME_STRATA = 20


def gather(adata: AnnData, sample_key: str | None, slots: keys.Keys, max_cells: int) -> dict[str, Any]:
    """Give the fields of a :class:`Reference`."""
    record = read_record(adata, slots.prefix, "pseudotime")
    require_fresh(adata, ("uns", slots.lineages))
    source, time = record.source, read_pseudotime(adata, slots.pseudotime)
    features = read_cells(adata, source)
    if features.names != list(record["features"]) and set(features.names) >= set(record["features"]):
        features = read_cells(adata, Source.of(source.layer, None, record["features"]))
    if features.names != list(record["features"]) or not follows(adata, record):
        raise stale(record)
    if not ((time >= 0) & (time <= 1)).all():
        raise ValueError(f"obs[{slots.pseudotime!r}] has left [0, 1]. Run tf.tl.pseudotime again.")
    # Background did not steer, but new cells that are positive for it are novel.
    panel, ordered = Panel.of(adata, record, source.background), features
    if source.background:
        features = read_cells(adata, Source.of(source.layer, None, panel.features))
    measured = adata if source.layer or source.use_rep else as_measured(adata)
    values = panel.prepare(measured, source.layer, source.use_rep).values[:, : len(panel.markers)]

    lineage = adata.obs[slots.lineage].cat.codes.to_numpy(np.intp) + 1 if slots.lineage in adata.obs else 0
    strata = lineage * (_TIME_STRATA + 1) + (time * _TIME_STRATA).astype(np.intp)
    rows = choose_points(features.values, strata, max_cells)
    atlas, landmarks = Atlas.of(features.values[rows], features.values), Landmarks.of(adata, slots, rows)

    # The healthy samples are projected too, so that they are measured just as patients will be.
    samples = Design(adata).samples(sample_key)
    samples = samples.set_categories(samples[~are_anchors(adata)].remove_unused_categories().categories)
    if len(samples.categories) > MOST_SAMPLES:
        logger.warning("The healthy range is that of the %d samples with the most cells.", MOST_SAMPLES)
        samples = samples.set_categories(samples.value_counts().nlargest(MOST_SAMPLES).index)
    own = aligned_as_new(features.values, samples.codes, rows) if panel.is_stained else features.values
    found = Placer(atlas, panel.features).place(own, panel.features, samples, False, 1)
    placed, lineages = landmarks.inherit(found.neighbors, found.foreign, slots, adata.obs_names)
    weights = projected_weights(lineages[0].slots["obsm"], slots) if lineages else {}
    donors = samples.codes, weights, values, panel.markers, [0.0, 1.0], len(samples.categories)
    healthy = summarise(placed[slots.pseudotime], *donors)

    cells = fingerprint(np.column_stack([values[rows], atlas.points, landmarks.time, landmarks.fates]))
    named = [cells, panel.markers, landmarks.lineages, list(samples.categories), healthy.cells.tolist()]
    flow = _flow(adata, slots, ordered)
    return {
        "identity": hashlib.sha256(json.dumps(named).encode()).hexdigest()[:16],
        "n_cells": adata.n_obs,
        "samples": list(samples.categories),
        "panel": panel,
        "atlas": atlas,
        "landmarks": landmarks,
        "healthy": healthy,
        "curves": _curves(
            time, values, Tree.of(read_lineages(adata, slots.pseudotime, None if lineages else False))
        ),
        "flow": flow | {"varying": np.pad(flow["varying"], (0, len(source.background)))},
    }


def aligned_as_new(values: Floats, donors: Ints, rows: Ints) -> Floats:
    """Match each donor's staining to the other donors' among the reference's `rows`.

    Matched to its own cells, a donor would escape the chance errors of alignment, and the healthy range would
    be too narrow for new samples. It moves by the others' share of the way, which ends at the mean of all.
    """
    aligned = values.copy()
    for donor in np.unique(donors[donors >= 0]):
        if len(others := rows[donors[rows] != donor]) >= MIN_CELLS:
            cells = values[donors == donor]
            move = StainedPopulations.of(values[others]).match(cells).apply(cells) - cells
            aligned[donors == donor] += move * (len(others) / len(rows))
    return aligned


def _flow(adata: AnnData, slots: keys.Keys, features: Features) -> dict[str, Any]:
    """Take the stored flow of these features, or else train the default one."""
    for own in (slots, keys.Keys()):
        density = find_record(adata, own.density)
        flow = density.flow if density else None
        if density and flow and list(density["features"]) == features.names and follows(adata, density):
            return flow
    return conformed(fit_density(features.values)[0], FLOW, "flow")


def _curves(time: Floats, values: Floats, tree: Tree) -> list[dict[str, Any]]:
    weights, grids = without_strays(time, [own.probability * own.cells for own in tree.lineages])
    fitted = (
        tree_curves(time, values, weights, np.arange(len(time)), tree.topology, grids) if values.size else {}
    )
    return [
        {
            "lineage": tree.lineages[place].name or ALL_CELLS,
            "time": grids[place],
            "mean": own.mean.astype(np.float32),
        }
        for place, own in sorted(fitted.items())
    ]
