"""Summarise the samples of an AnnData, and keep summaries in an AnnData with a row for each sample."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.checksums import Inputs
from timeflow.access.columns import read_pseudotime, read_stages
from timeflow.access.inputs import MAX_FEATURES, Source, read_features
from timeflow.access.lineages import LineageChoice, lineage_tables, projected_weights, read_lineages
from timeflow.access.markers import find_markers, suggest
from timeflow.access.records import require_fresh
from timeflow.access.signals import read_projection
from timeflow.core.arrays import Floats, Ints
from timeflow.core.cohort.summary import ALL_CELLS, N_BINS, SUMS, Summary, summarise

MAX_SAMPLES = 10_000
_MOST_SUMS = 200_000_000


def read_samples(adata: AnnData, key: str | None, only_name: str = "sample") -> pd.Categorical:
    """Read which sample each cell is from. Without `key`, that is ``obs["sample"]``, or all are one."""
    if key is None and keys.SAMPLE not in adata.obs:
        return pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), [only_name])
    samples = read_stages(adata, key or keys.SAMPLE)
    if n_missing := int(samples.isna().sum()):
        raise ValueError(
            f"{n_missing:,} cells have no sample in obs[{key or keys.SAMPLE!r}]. Label or drop them."
        )
    if len(samples.categories) > MAX_SAMPLES:
        raise ValueError(
            f"obs[{key or keys.SAMPLE!r}] has {len(samples.categories):,} values, and the limit is "
            f"{MAX_SAMPLES:,}. Name a column of samples."
        )
    return samples


def summarise_cells(
    adata: AnnData,
    samples: Ints,
    pseudotime_key: str,
    markers: str | Iterable[str] | None = None,
    lineages: LineageChoice = None,
    fate_key: str | None = None,
    layer: str | None = None,
) -> tuple[Summary, str | None, Inputs]:
    """Summarise each sample. Also give the identity of the reference, if any, and what was read."""
    slots = keys.Keys.of_pseudotime(pseudotime_key)
    projection = read_projection(adata, pseudotime_key, layer)
    if projection and fate_key is None:
        require_fresh(adata, ("obs", pseudotime_key))
        # A patient may lack a lineage, or have no cell that fits the reference at all.
        time, weights = adata.obs[pseudotime_key].to_numpy(np.float64), projected_weights(adata.obsm, slots)
        weights = {name: weights[name] for name in _chosen(lineages, list(weights))}
    else:
        time = read_pseudotime(adata, pseudotime_key)
        branches = read_lineages(adata, pseudotime_key, lineages, fate_key)
        weights = {branch.name: branch.probability * branch.cells for branch in branches if branch.name}
    span = [0.0, 1.0] if projection else _shared_span(time, samples, pseudotime_key)

    their_names = dict(
        zip(projection.get("markers", []), projection.get("reference_markers", []), strict=True)
    )
    if markers is None:
        wide = adata.n_vars > MAX_FEATURES or adata.X is None
        markers = list(their_names) if their_names else [] if wide else adata.var_names
    source = Source.of(layer or projection.get("layer"), None, markers)
    assert source.markers is not None
    if (int(samples.max()) + 1) * (1 + len(weights)) * N_BINS * len(source.markers) > _MOST_SUMS:
        raise ValueError("There are too many samples, lineages and markers. Choose some with markers=.")
    values, names, inputs = np.empty((adata.n_obs, 0)), [], Inputs()
    if source.markers:
        features = read_features(adata, source)
        inputs = Inputs.of(source, features)
        values, names = features.values, [str(their_names.get(name, name)) for name in features.names]
    inputs = replace(
        inputs, obs=[pseudotime_key], obsm=lineage_tables(adata, pseudotime_key, lineages, fate_key)
    )
    return summarise(time, samples, weights, values, names, span), projection.get("reference"), inputs


def summaries_to_adata(summary: Summary, obs: pd.DataFrame, reference: str) -> AnnData:
    """Store each sample's sums in its row, so that samples can be dropped or labelled as cells are."""
    sums = {f"{keys.SUMMARY}_{name}": getattr(summary, name).reshape(len(obs), -1) for name in SUMS}
    layout = {"lineages": summary.lineages, "markers": summary.markers, "reference": reference}
    return AnnData(obs=obs, obsm=sums, uns={keys.SUMMARY: layout})


def stored_summaries(
    adata: AnnData, samples: Ints, markers: str | Iterable[str] | None, lineages: LineageChoice
) -> tuple[Summary, str, Inputs]:
    """Read what :func:`summaries_to_adata` wrote, and pool the rows of each sample."""
    layout = adata.uns[keys.SUMMARY]
    branches, panel = list(map(str, layout["lineages"])), list(map(str, layout["markers"]))
    n, m = len(branches), len(panel)
    shapes = {"cells": (), "counts": (n, N_BINS), "totals": (n, N_BINS, m), "scatter": (n, m)}
    sums = {
        k: np.asarray(adata.obsm[f"{keys.SUMMARY}_{k}"]).reshape(adata.n_obs, *s) for k, s in shapes.items()
    }
    summary = Summary(branches, panel, [0.0, 1.0], **sums).pooled(samples)
    complete = [name for i, name in enumerate(panel) if np.isfinite(summary.scatter[..., i]).all()]
    chosen = complete if markers is None else [complete[i] for i in find_markers(markers, complete)]
    summary = summary.narrowed([ALL_CELLS, *_chosen(lineages, branches[1:])], chosen)
    return summary, str(layout["reference"]), Inputs(obsm=[f"{keys.SUMMARY}_counts"])


def _chosen(lineages: LineageChoice, available: list[str]) -> list[str]:
    if lineages is None or isinstance(lineages, bool):
        return [] if lineages is False else available
    names = [keys.storable(str(name)) for name in ([lineages] if isinstance(lineages, str) else lineages)]
    for name in names:
        if name not in available:
            raise KeyError(f"There is no lineage {name!r}. {suggest(name, available)}")
    return list(dict.fromkeys(names))


def _shared_span(time: Floats, samples: Ints, key: str) -> list[float]:
    """Give the range of the times, after checking that they are on one scale."""
    timed = np.isfinite(time)
    first, last = float(time[timed].min()), float(time[timed].max())
    if first == last:
        raise ValueError(f"obs[{key!r}] is the same for all cells. Compute the pseudotime again.")
    # In a joint fit, the one last cell is in one sample.
    n_samples, ending = int(samples.max()) + 1, np.bincount(samples[time == last])
    if last == 1 and ending.max() <= 2 and np.count_nonzero(ending) > max(1, n_samples / 2):
        raise ValueError(
            f"obs[{key!r}] ends at exactly 1 in sample after sample: they were ordered apart, and each has a "
            "scale of its own, which hides their differences. Order them together, or use tf.tl.project."
        )
    return [first, last]
