"""Gather the parts of a reference from fitted cells."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys, tl
from timeflow.access.columns import read_pseudotime
from timeflow.access.inputs import Source, read_cells
from timeflow.access.lineages import projected_weights
from timeflow.access.measured import as_measured
from timeflow.access.records import find_record, follows, read_record, require_fresh, stale
from timeflow.access.steps import same_record
from timeflow.access.summaries import read_samples
from timeflow.cohort._landmarks import Landmarks
from timeflow.cohort._samples import Placer
from timeflow.core.arrays import Floats
from timeflow.core.cohort.atlas import Atlas, choose_points
from timeflow.core.cohort.summary import ALL_CELLS, summarise
from timeflow.core.rows import fingerprint
from timeflow.core.splines.bins import bin_cells
from timeflow.core.splines.curves import GRID_POINTS, fit_curves
from timeflow.core.splines.strays import stray_cells
from timeflow.pp.query import Panel
from timeflow.progress import logger

MOST_SAMPLES = 200
_TIME_STRATA = 20
_FEWEST_FOR_A_CURVE = 10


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
    panel = Panel.of(adata, record)
    measured = adata if source.layer or source.use_rep else as_measured(adata)
    values = panel.prepare(measured, source.layer, source.use_rep).values[:, : len(panel.markers)]

    lineage = adata.obs[slots.lineage].cat.codes.to_numpy(np.intp) + 1 if slots.lineage in adata.obs else 0
    strata = lineage * (_TIME_STRATA + 1) + (time * _TIME_STRATA).astype(np.intp)
    rows = choose_points(features.values, strata, max_cells)
    atlas, landmarks = Atlas.of(features.values[rows], features.values), Landmarks.of(adata, slots, rows)

    # The healthy samples are projected too, so that they are measured just as patients will be.
    samples = read_samples(adata, sample_key)
    if len(samples.categories) > MOST_SAMPLES:
        logger.warning("The healthy range is that of the %d samples with the most cells.", MOST_SAMPLES)
        samples = samples.set_categories(samples.value_counts().nlargest(MOST_SAMPLES).index)
    found = Placer(atlas, panel.features).place(features.values, panel.features, samples, panel.is_stained, 1)
    placed, lineages = landmarks.inherit(found.neighbors, found.foreign, slots, adata.obs_names)
    weights = projected_weights(lineages[0].slots["obsm"], slots) if lineages else {}
    donors = samples.codes, weights, values, panel.markers, [0.0, 1.0], len(samples.categories)
    healthy = summarise(placed[slots.pseudotime], *donors)

    cells = fingerprint(np.column_stack([values[rows], atlas.points, landmarks.time, landmarks.fates]))
    named = [cells, panel.markers, landmarks.lineages, list(samples.categories), healthy.cells.tolist()]
    return {
        "identity": hashlib.sha256(json.dumps(named).encode()).hexdigest()[:16],
        "n_cells": adata.n_obs,
        "samples": list(samples.categories),
        "panel": panel,
        "atlas": atlas,
        "landmarks": landmarks,
        "healthy": healthy,
        "curves": _curves(time, values, projected_weights(adata.obsm, slots)),
        "flow": stored_flow(adata, slots, panel),
    }


def stored_flow(adata: AnnData, slots: keys.Keys, panel: Panel) -> dict[str, Any] | None:
    """Find the weights of the density that was fitted on the panel's features, if it is a flow."""
    density = find_record(adata, slots.density) or find_record(adata, keys.Keys().density)
    usable = density and list(density["features"]) == panel.features and follows(adata, density)
    return density.flow if density and usable else None


def ordered_together(parts: Sequence[AnnData], sample_key: str | None, slots: keys.Keys) -> AnnData:
    """Order samples that were fitted apart again, from all their roots, since each had a scale of its own."""
    if not parts:
        raise ValueError("There are no samples to make a reference of. Give at least one.")
    records = [read_record(part, slots.prefix, "pseudotime") for part in parts]
    first, source = records[0], records[0].source
    for part, record in zip(parts, records, strict=True):
        if set(record["features"]) != set(first["features"]) or source.use_rep is not None:
            raise ValueError("The samples were not ordered by the same markers. Order them in one AnnData.")
        if not same_record(*(a.uns.get(keys.PREPROCESSING) for a in (parts[0], part))):
            raise ValueError(
                "The samples were preprocessed apart, so their values cannot be compared. "
                "Read their files together, or use tf.pp.replay."
            )
    bare = [AnnData(part.layers[source.layer] if source.layer else part.X, var=part.var) for part in parts]
    joint = anndata.concat(bare, merge="same", index_unique=":")
    if keys.PREPROCESSING in parts[0].uns and source.layer is None:
        joint.uns[keys.PREPROCESSING] = parts[0].uns[keys.PREPROCESSING]
    names = [read_samples(part, sample_key, f"sample {i + 1}") for i, part in enumerate(parts)]
    joint.obs[sample_key or keys.SAMPLE] = pd.api.types.union_categoricals(names)
    roots = np.concatenate([p.obs_names.isin(r["roots"]) for p, r in zip(parts, records, strict=True)])
    settings = {"method": first["method"], "weights": first["weights"], "markers": list(first["features"])}
    tl.pseudotime(joint, roots, key_added=slots.prefix, **settings)
    if any(slots.fate_probabilities in part.obsm for part in parts):
        tl.lineages(joint, key_added=slots.prefix)
    return joint


def _curves(time: Floats, values: Floats, weights: dict[str, Floats]) -> list[dict[str, Any]]:
    curves = []
    for name, weight in (weights or {ALL_CELLS: np.ones(len(time))}).items():
        rows = np.flatnonzero(weight > 0)
        if values.shape[1] and len(rows) >= _FEWEST_FOR_A_CURVE and np.ptp(time[rows]):
            rows = rows[~stray_cells(time[rows])]
            grid = np.linspace(time[rows].min(), time[rows].max(), GRID_POINTS)
            mean = fit_curves(bin_cells(time[rows], values, weight[rows], rows), grid).mean
            curves.append({"lineage": name, "time": grid, "mean": mean.astype(np.float32)})
    return curves
