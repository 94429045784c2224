"""Word what was done as a paragraph of methods for a paper. It says only what the records hold."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.report._page import Section, listed

_MOST_NAMED = 50  # Markers. More are only counted.
_FLOWS = {"realnvp": "Real NVP", "paper": "Real NVP, as in that paper", "maf": "MAF", "nsf": "NSF"}
Record = Mapping[str, Any]


def methods_section(adata: AnnData, *, key: str = keys.TIMEFLOW) -> Section:
    """Describe the steps and the tools that the cells have had. `key` is that of their ordering."""
    if keys.SUMMARY in adata.uns:
        sentences = ["Each file's cells were placed on the trajectory of a reference."]
    else:
        sentences = [*_input(adata), *_steps(adata), *_tools(adata, key)]
    if compared := adata.uns.get(keys.Keys(key).compare):
        sentences += _comparison(compared)
    sentences.append(f"The analysis used the Python package sc-timeflow {tf.__version__}.")
    return Section("Methods").text(" ".join(sentences))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _input(adata: AnnData) -> Iterator[str]:
    if keys.FILES in adata.uns and "events" in (files := tf.get.files(adata)):
        yield f"We read {_count(files['events'].sum(), 'event')} from {_count(len(files), 'file')}."


def _steps(adata: AnnData) -> Iterator[str]:
    steps = adata.uns.get(keys.PREPROCESSING, {})
    for name in steps.get("order", []):
        if words := _STEPS.get(name.rstrip("_0123456789")):
            yield from words(adata, steps[name])
    if keys.SCANPY_STEPS in adata.uns:
        done = (step.split(": ", 1) for step in adata.uns[keys.SCANPY_STEPS])
        yield f"Counts went through {listed([f'{call} ({effect})' for call, effect in done])}."


def _gate(_: AnnData, step: Record) -> Iterator[str]:
    yield f"The gates of {step['gates']} were applied."


def _keep(_: AnnData, step: Record) -> Iterator[str]:
    yield f"We kept the cells that met “{step['conditions']}”."


def _compensate(_: AnnData, step: Record) -> Iterator[str]:
    if len(step.get("files", [])):
        whose = "a supplied spillover matrix" if "matrix" in step else "the spillover matrix of each file"
        yield f"Fluorescence was compensated with {whose}."


def _clean(adata: AnnData, step: Record) -> Iterator[str]:
    junk = tf.get.cleaning(adata).drop(columns=["pass", "unchecked"]).sum()
    n_events = junk.pop("events")
    if step["remove"] and junk.any():
        shares = [f"{reason} {count / n_events:.1%}" for reason, count in junk.items() if count]
        yield f"Automatic cleaning removed {junk.sum() / n_events:.1%} of the events ({', '.join(shares)})."
        cuts = tf.get.cuts(adata)
        levels = cuts[np.isfinite(cuts["cut"].astype(float))].groupby(["reason", "channel"])["cut"]
        for (reason, channel), own in levels:
            low, high = _level(own.min()), _level(own.max())
            where = f"at {low}" if low == high else f"between {low} and {high}, depending on the file"
            yield f"The cut for “{reason}” in {channel} lay {where}."


def _level(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _transform(_: AnnData, step: Record) -> Iterator[str]:
    if step["method"] == "logicle":
        yield "Intensities were transformed by the logicle function (Parks et al. 2006)."
    elif step["method"] == "arcsinh":
        low, high = min(step["cofactor"]), max(step["cofactor"])
        cofactors = f"a cofactor of {low:g}" if low == high else f"cofactors from {low:g} to {high:g}"
        yield f"Intensities were transformed by arcsinh, with {cofactors}."


def _align(_: AnnData, step: Record) -> Iterator[str]:
    within = f" of the same {listed(list(step['protected']))}" if len(step["protected"]) else ""
    how = "their anchor samples" if "moves" in step else f"matching like cells{within}"
    yield f"The staining of {len(step['batches'])} batches (“{step['batch_key']}”) was aligned by {how}."


def _align_genes(_: AnnData, step: Record) -> Iterator[str]:
    yield f"Differences between batches (“{step['batch_key']}”) were removed for the ordering."


def _scale(_: AnnData, step: Record) -> Iterator[str]:
    background = list(step.get("background", []))
    apart = f", except {listed(background)}, which held only background" if background else ""
    yield f"Each marker was scaled to run from 0 to 1{apart}."


def _cell_sizes(_: AnnData, step: Record) -> Iterator[str]:
    if step.get("adjust"):
        yield "Expression was adjusted for cell size."


_STEPS: dict[str, Callable[[AnnData, Record], Iterator[str]]] = {
    words.__name__.lstrip("_"): words
    for words in (_gate, _keep, _compensate, _clean, _transform, _align, _align_genes, _scale, _cell_sizes)
}


def _tools(adata: AnnData, key: str) -> Iterator[str]:
    slots, ordering = keys.Keys(key), adata.uns.get(key, {})
    if slots.projection in adata.uns:
        yield f"{_count(adata.n_obs, 'cell')} were placed on the trajectory of a reference."
    elif ordering.get("tool") == "delorean":
        yield from _delorean(adata, ordering)
    elif ordering:
        yield from _pseudotime(adata, ordering)
    if slots.lineages in adata.uns:
        yield _lineages(tf.get.lineages(adata, key=key))
    if trends := adata.uns.get(slots.trends):
        n_splines, covariates = trends["params"]["n_splines"], list(trends["params"].get("covariates", []))
        allowing = f", allowing for {listed(covariates)}" if covariates else ""
        yield f"Trends along pseudotime are generalised additive models with {n_splines} splines{allowing}."


def _pseudotime(adata: AnnData, record: Record) -> Iterator[str]:
    features, flow = list(record["features"]), _FLOWS.get(record.get("density", ""))
    if rep := record["params"].get("use_rep"):
        space = f"{_count(len(features), 'dimension')} of {rep}"
    else:
        space = listed(features) if len(features) <= _MOST_NAMED else _count(len(features), "feature")
    variant = "the published method" if record["method"] == "paper" else "the package's consensus variant"
    yield (
        f"{_count(adata.n_obs, 'cell')} were ordered by {space} with {variant} of TimeFlow (Liarou et al. "
        f"2025), along shortest paths through a graph of {record['params']['n_neighbors']} nearest neighbours"
        f"{f' that follow the density of a normalising flow ({flow})' * bool(flow)}."
    )
    if len(ignored := list(record.get("ignored", []))):
        named = listed(ignored) if len(ignored) <= _MOST_NAMED else _count(len(ignored), "gene")
        yield f"The genes that follow a programme ({named}) were kept from steering."
    cycle = ", and went once round a cycle" if record.get("loop") else ""
    chosen = "automatically" if "auto_root" in record else "root" in record and f"as “{record['root']}”"
    how = f", chosen {chosen}" if chosen else ""
    yield f"Pseudotime started at {_count(len(record['roots']), 'root cell')}{how}{cycle}."
    if len(guides := record.get("guides", [])):
        yield f"It was guided by {_count(len(guides), 'milestone')} that we named."
    if record.get("renewed"):
        yield "It was adjusted to the lineages whose ends we named."


def _delorean(adata: AnnData, record: Record) -> Iterator[str]:
    params = record["params"]
    solver = "Markov chain Monte Carlo" if params["inference"] == "mcmc" else "variational inference"
    yield (
        f"{_count(adata.n_obs, 'cell')} were ordered around their capture times (“{params['capture_key']}”) "
        "with the model of DeLorean (Reid and Wernisch 2016), in which the profile of each of "
        f"{_count(len(record['features']), 'gene')} is a Gaussian process with a length scale of "
        f"{params['length_scale']:.3g}. It was fitted by {solver}."
    )
    if condition := params.get("condition_key"):
        yield f"Each condition (“{condition}”) was placed on the control's course, for a speed and a lag."


def _lineages(table: pd.DataFrame) -> str:
    if len(table) == 1:
        return "The cells formed one lineage."
    if "support" not in table or table["support"].isna().any():
        return f"The cells formed {len(table)} lineages: {listed(list(table['lineage']))}."
    named = [f"{row.lineage} ({row.support:.0%})" for row in table.itertuples()]
    return f"There were {len(table)} lineages (with their support in resampled trees): {listed(named)}."


def _comparison(record: Record) -> Iterator[str]:
    params = record["params"]
    columns = [f"“{name}”" for name in np.atleast_1d(params.get("condition_key", []))]
    if len(columns) > 1:
        question = f"an interaction of {listed(columns)}"
    elif params.get("trend"):
        question = f"a steady change with {columns[0]}"
    else:
        question = f"differences {f'by {columns[0]} ' if columns else ''}from {params['control']}"
    is_tested = (record["contrasts"]["test"] != "none").any()
    yield (
        f"In {_count(len(record['samples']), 'sample')}, the shares of the lineages, the spread of their "
        f"cells along pseudotime and the markers' curves were {'tested' if is_tested else 'examined'} for "
        f"{question}."
    )
    unit = params.get("subject_key") or params.get("pair_key") or params["sample_key"]
    covariates = list(params.get("covariates", []))
    allowing = f", and we allowed for {listed(covariates)}" if covariates else ""
    yield f"The unit of replication was “{unit}”{allowing}."
    if left_out := list(params.get("exclude", [])):
        yield f"We left out {listed(left_out)}."
    if not is_tested:
        yield "The samples were too few to test, so the effects have no p-values."
        return
    rate = "false discovery rate" if params.get("correction") == "fdr" else "family-wise error rate"
    yield f"The {rate} over all times, markers and lineages was held at {params['alpha']:g}."
