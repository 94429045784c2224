"""Show a TimeFlow ordering."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.data.values import Values
from timeflow.numerics.arrays import inspected_rows
from timeflow.panel.matching import MAX_PANEL, matching_markers
from timeflow.report._doubts import doubts, finding
from timeflow.report._genes import gene_sections
from timeflow.report._page import DOUBTS, Section
from timeflow.report._study import study_sections

_MOST_LABELS = 40


def ordering_sections(
    adata: AnnData,
    stage_key: str | None = None,
    stages: Sequence[str] | None = None,
    *,
    markers: Sequence[str] | None = None,
    root_markers: Sequence[str] = (),
) -> list[Section]:
    """Show the result and what to doubt, then its evidence, and then how the cells were prepared.

    `markers` are those to draw along pseudotime, and `root_markers` those on which to show the root.
    """
    has_lineages = keys.Keys().lineages in adata.uns
    sections = [_result(adata, stage_key, has_lineages), _doubts(adata), _root(adata, root_markers)]
    if has_lineages:
        sections.append(_lineages(adata))
    sections += [_markers(adata, stage_key, markers), *gene_sections(adata)]
    if stage_key is not None:
        sections.append(_stages(adata, stage_key, stages))
    if stage_key != keys.SAMPLE and keys.SAMPLE in adata.obs and adata.obs[keys.SAMPLE].nunique() > 1:
        sections.append(_samples(adata))
    return [*sections, *study_sections(adata), _method(adata, stage_key)]


def spread_table(adata: AnnData, key: str, pseudotime_key: str = keys.PSEUDOTIME) -> pd.DataFrame:
    """Give each label's number of cells, and the quartiles of their pseudotime."""
    groups = adata.obs.groupby(key, observed=True)[pseudotime_key]
    quartiles = {"lower quartile": 0.25, "median pseudotime": 0.5, "upper quartile": 0.75}
    table = pd.DataFrame(
        {"cells": groups.size()} | {name: groups.quantile(q) for name, q in quartiles.items()}
    )
    return table.rename(index=str).reset_index(allow_duplicates=True)


def _result(adata: AnnData, stage_key: str | None, has_lineages: bool) -> Section:
    section = Section("Result").text(finding(adata))
    section.text("Pseudotime runs from 0 at the root to 1. It orders the cells, and is no measure of hours.")
    if not has_lineages:
        return section
    section.plot(
        "The tree along pseudotime. Widths show cell numbers.", tf.pl.lineages, adata, color=stage_key
    )
    names = {
        "n_cells": "cells",
        "pseudotime": "ends at",
        "support": "support",
        "weakly_attached": "weakly attached",
    }
    return section.table(tf.get.lineages(adata).filter(["lineage", *names]).rename(columns=names), "Lineages")


def _doubts(adata: AnnData) -> Section:
    section = Section(DOUBTS).text(
        "All else hangs on the root and on the markers. Check below that the root lies among your earliest "
        "cells, and that each lineage has the markers of one cell type."
    )
    for doubt in doubts(adata):
        section.warning(doubt)
    return section


def _root(adata: AnnData, markers: Sequence[str]) -> Section:
    section, stored = Section("Root"), adata.uns[keys.TIMEFLOW]
    if chosen := stored.get("auto_root"):
        section.table(chosen["candidates"], f"The root and its runners-up, by {chosen['evidence']}")
    if len(pair := _root_markers(adata, markers)) == 2:
        caption = "The root (star) on two of its markers, and the end of each lineage (rings)."
        section.plot(caption, tf.pl.cells, adata, *pair, color=keys.PSEUDOTIME)
    caption = "Pseudotime on a map of the cells. Like cells lie together."
    return section.plot(caption, tf.pl.cells, adata, color=keys.PSEUDOTIME)


def _root_markers(adata: AnnData, named: Sequence[str]) -> list[str]:
    """Fill up the `named` markers with those in which the root stands out most."""
    stored, names = adata.uns[keys.TIMEFLOW], list(adata.var_names)
    own = [names[found[0]] for marker in named if len(found := matching_markers(marker, names)) == 1]
    used, roots = (
        [name for name in stored["features"] if name in adata.var_names],
        adata.obs_names.isin(stored["roots"]),
    )
    if len(own) < 2 and used and roots.any():
        values = Values.stored(adata).features(used).values
        usual = values[inspected_rows(len(values))]
        scores = (values[roots].mean(axis=0) - np.median(usual, axis=0)) / np.maximum(usual.std(axis=0), 1e-9)
        own += [used[position] for position in np.argsort(-scores)]
    return list(dict.fromkeys(own))[:2]


def _lineages(adata: AnnData) -> Section:
    section = Section("Lineages").text(
        "Unless you named them, lineages go by the markers of their last cells."
    )
    section.plot("Each cell's lineage on the map.", tf.pl.cells, adata, color=keys.Keys().lineage)
    if len(tf.get.lineages(adata)) > 1:
        caption = "Each cell's probability of each fate. A high entropy means that its fate is still open."
        section.plot(caption, tf.pl.fates, adata)
    caption = "The markers of each lineage, and of the shared cells before the last branch point."
    return section.plot(caption, tf.pl.populations, adata)


def _markers(adata: AnnData, stage_key: str | None, markers: Sequence[str] | None) -> Section:
    section = Section("Markers")
    caption = "The markers that you chose" if markers else "The markers that change most"
    section.plot(f"{caption}, with 95% bands.", tf.pl.trends, adata, markers)
    section.plot(
        "Each marker's curve, in the order of the peaks.", tf.pl.heatmap, adata, color=stage_key, ncols=3
    )
    ranking = tf.get.ranking(adata).drop(columns=["smoothness", "p_value"])
    if adata.n_vars > MAX_PANEL:
        ranking = ranking.groupby(ranking.get("lineage", lambda _: 0), observed=True).head(MAX_PANEL)
    return section.table(ranking, "Markers by how much they change", folded=True)


def _method(adata: AnnData, stage_key: str | None) -> Section:
    section = Section("Paths and density")
    section.plot("Shortest paths from the root (star) to some of the cells.", tf.pl.paths, adata)
    section.plot("The number of cells along pseudotime.", tf.pl.distribution, adata, color=stage_key)
    if keys.Keys().density in adata.uns:
        section.plot("The density model: its training, and each cell's log density.", tf.pl.density, adata)
    return section


def _stages(adata: AnnData, key: str, stages: Sequence[str] | None) -> Section:
    section = Section("Stages").text(
        "The labels were not used to order the cells, unless they named the root."
    )
    if stages and len(stages) > 1:
        scores = tf.metrics.ordering(adata, key, stages=stages)
        section.facts({name.replace("_", " ").capitalize(): score for name, score in scores.items()})
    else:
        section.text("To score the ordering, name the stages from earliest to latest with --stages.")
    caption = (
        "Sorted cells, cut into bins as large as the stages. A perfect ordering gives each bar one colour."
    )
    section.plot(caption, tf.pl.stages, adata, key, stages=stages, lineages=False if stages else None)
    return section.table(spread_table(adata, key).sort_values("median pseudotime"), "Pseudotime by stage")


def _samples(adata: AnnData) -> Section:
    section = Section("Samples").text(
        "All samples were ordered together, so they share one pseudotime scale."
    )
    if adata.obs[keys.SAMPLE].nunique() <= _MOST_LABELS:
        section.plot("Each sample's cells along pseudotime.", tf.pl.distribution, adata, color=keys.SAMPLE)
    return section.table(spread_table(adata, keys.SAMPLE), "Pseudotime by sample")
