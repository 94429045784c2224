"""Say what was read, which events became the cells, and what was done to their values."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.report._page import Section, listed, spaced

_MOST_UNFOLDED = 12  # Files or batches.
_MOST_CHANNELS = 100  # More are genes, and are not listed.
_MARKERS_NAMED, _VISIBLE_SHIFT = 3, 0.01


def input_sections(adata: AnnData, markers: Collection[str] | None = None) -> list[Section]:
    """Describe the files, the channels and the preprocessing. `markers` are those used, if not all."""
    section = Section("Input and preprocessing").facts(preprocessing_steps(adata))
    if keys.FILES in adata.uns:
        files = tf.get.files(adata)
        section.table(files, "Files", folded=len(files) > _MOST_UNFOLDED)
    if adata.n_vars <= _MOST_CHANNELS:
        section.table(tf.get.channels(adata, markers), "Channels", folded=True)
    return [section]


def study_sections(adata: AnnData) -> list[Section]:
    """Describe the cleaning, the gates and the batches, as far as there are any."""
    steps, gates = adata.uns.get(keys.PREPROCESSING, {}), Section("Gates")
    sections = [_cleaning(adata)] if "clean" in steps else []
    if keys.KEPT in adata.uns:
        gates.table(spaced(adata.uns[keys.KEPT]["steps"]), "The cells that were kept")
        if adata.uns[keys.KEPT].get("cuts"):
            gates.plot("Where the conditions cut. Grey events were not kept.", tf.pl.kept, adata)
    if keys.GATING in adata.uns:
        counts = adata.uns[keys.GATING]["counts"].rename(columns={"flowjo_events": "in FlowJo"})
        gates.table(counts, "Each file's events in each gate, before cleaning", folded=True)
    if gates.blocks:
        sections.append(gates)
    if not (shifts := tf.get.batches(adata)).empty:
        sections.append(_batches(adata, steps["align"], shifts))
    return sections


def preprocessing_steps(adata: AnnData) -> dict[str, str]:
    """Put each recorded step into words."""
    if keys.SCANPY_STEPS in adata.uns:
        return dict(step.split(": ", 1) for step in adata.uns[keys.SCANPY_STEPS])
    steps, words = adata.uns.get(keys.PREPROCESSING, {}), {}
    if "clean" in steps:
        words["Cleaning"] = _junk(adata)
    if alignment := steps.get("align") or steps.get("align_genes"):
        words["Batches"] = f"aligned by {alignment['batch_key']}"
    words["Compensation"] = _compensation(adata, steps.get("compensate", {}))
    method = steps.get("transform", {}).get("method")
    words["Transform"] = "none (transformed already)" if method == "none" else method or "none"
    words["Scaling"] = "each marker to [0, 1]" if "scale" in steps else "none"
    if background := list(steps.get("scale", {}).get("background", [])):
        words["Scaling"] += f", except the background: {listed(background)}"
    if steps.get("cell_sizes", {}).get("adjust"):
        words["Cell sizes"] = "adjusted for"
    return words


def _compensation(adata: AnnData, step: Mapping[str, Any]) -> str:
    if n_files := len(step.get("files", [])):
        whose = (
            "the given"
            if "matrix" in step
            else "the workspace's"
            if "workspace" in step
            else "each file's own"
        )
        return f"{whose} spillover matrix, in {n_files} file{'s' * (n_files > 1)}"
    if keys.FILES in adata.uns and adata.uns[keys.FILES]["files"]["compensated"].all():
        return "none (compensated already)"
    return "none (no spillover to remove)" if step else "none"


def _cleaning(adata: AnnData) -> Section:
    section, counts = Section("Cleaning"), tf.get.cleaning(adata)
    reasons = counts.columns.drop(["events", "pass", "unchecked"])
    if (counts["unchecked"] == ", ".join(reasons)).all():
        return section.text("These data have no channel that shows junk, so all events were kept.")
    section.text(_junk(adata))
    if counts[reasons].any(axis=None):
        section.plot(
            "The share of junk in each file, and some events of the file that had most. Grey events passed, "
            "and dashed lines are the cuts. Check that no coloured cloud is a population of your cells.",
            tf.pl.qc,
            adata,
            batches=False,
        )
    if len(cuts := tf.get.cuts(adata)):
        shared = cuts.groupby(["reason", "channel", "cut", "source"], sort=False, dropna=False)["file"]
        files = shared.agg(lambda own: "all" if own.nunique() == len(counts) else listed(list(own.unique())))
        table = files.rename("files").reset_index()
        section.table(table, "The cuts, in the instrument's units", folded=len(table) > _MOST_UNFOLDED)
    table = counts.reset_index().rename(columns={"pass": "passed", "unchecked": "not checked for"})
    return section.table(table, "Events by file and reason", folded=len(table) > _MOST_UNFOLDED)


def _junk(adata: AnnData) -> str:
    junk = tf.get.cleaning(adata).drop(columns=["pass", "unchecked"]).sum()
    n_events = junk.pop("events")
    if not junk.any():
        return f"All {n_events:,} events passed."
    fate = "removed" if adata.uns[keys.PREPROCESSING]["clean"]["remove"] else "flagged and kept"
    reasons = ", ".join(f"{reason} {count:,}" for reason, count in junk.sort_values()[::-1].items() if count)
    return f"Of {n_events:,} events, {junk.sum():,} ({junk.sum() / n_events:.1%}) were {fate}: {reasons}."


def _batches(adata: AnnData, step: Mapping[str, Any], shifts: pd.DataFrame) -> Section:
    if "moves" in step:
        method = "their anchor samples, population by population."
        if n_anchors := step.get("set_aside"):
            method += f" The anchors' {n_anchors:,} cells were then set aside."
    elif len(step["protected"]):
        method = f"matching like cells of the same {' and '.join(step['protected'])}."
    else:
        method = (
            "matching like cells. Any real difference between batches that most populations share was "
            "removed with the staining."
        )
    key = step["batch_key"]
    section = Section("Batches").text(
        f"The {len(step['batches'])} batches in “{key}” were aligned by {method}"
    )
    section.plot(
        "The markers that moved most, before and after. The batches' peaks should now be in the same places. "
        "Their heights follow each batch's mix of populations, and may differ.",
        tf.pl.batches,
        adata,
    )
    sizes = adata.obs[key].astype(str).value_counts()
    table = pd.DataFrame(
        [(batch, sizes[batch], _largest(own)) for batch, own in shifts.iterrows()],
        columns=["batch", "cells", "brighter (+) or dimmer (−), as a share of the marker's range"],
    )
    return section.table(table, "The largest corrections", folded=len(table) > _MOST_UNFOLDED)


def _largest(shifts: pd.Series) -> str:
    sizes = shifts.abs().nlargest(_MARKERS_NAMED)
    named = [f"{marker} {shifts[marker]:+.0%}" for marker in sizes.index[sizes >= _VISIBLE_SHIFT]]
    return ", ".join(named) or f"none by {_VISIBLE_SHIFT:.0%}"
