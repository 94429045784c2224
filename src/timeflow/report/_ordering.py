"""Show a TimeFlow ordering."""

from collections.abc import Sequence

import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.report._page import Section

_MOST_LABELS = 40


def ordering_sections(
    adata: AnnData, stage_key: str | None = None, stages: Sequence[str] | None = None
) -> list[Section]:
    """Show the pseudotime, the lineages, the marker trends, and how the stages and samples lie along it."""
    sections = [_pseudotime(adata, stage_key)]
    if keys.Keys().lineages in adata.uns:
        sections.append(_lineages(adata, stage_key))
    sections.append(_markers(adata, stage_key))
    if stage_key is not None:
        sections.append(_stages(adata, stage_key, stages))
    if stage_key != keys.SAMPLE and keys.SAMPLE in adata.obs and adata.obs[keys.SAMPLE].nunique() > 1:
        sections.append(_samples(adata))
    return sections


def spread_table(adata: AnnData, key: str, pseudotime_key: str = keys.PSEUDOTIME) -> pd.DataFrame:
    """Give each label's number of cells, and the quartiles of their pseudotime."""
    groups = adata.obs.groupby(key, observed=True)[pseudotime_key]
    quartiles = {"lower quartile": 0.25, "median pseudotime": 0.5, "upper quartile": 0.75}
    table = pd.DataFrame(
        {"cells": groups.size()} | {name: groups.quantile(q) for name, q in quartiles.items()}
    )
    return table.rename(index=str).reset_index(allow_duplicates=True)


def _pseudotime(adata: AnnData, stage_key: str | None) -> Section:
    section = Section("Pseudotime")
    section.text("Pseudotime runs from 0 at the root to 1. It orders the cells, and is no measure of hours.")
    if chosen := adata.uns[keys.TIMEFLOW].get("auto_root"):
        section.table(chosen["candidates"], f"The root and its runners-up, by {chosen['evidence']}")
    section.plot("Shortest paths from the root (star) to some of the cells.", tf.pl.paths, adata)
    section.plot("The number of cells along pseudotime.", tf.pl.distribution, adata, color=stage_key)
    return section.plot("The density model: its training, and each cell's log density.", tf.pl.density, adata)


def _lineages(adata: AnnData, stage_key: str | None) -> Section:
    terminals = tf.get.lineages(adata)
    section = Section("Lineages").text("Each lineage is named after the markers of its terminal state.")
    if terminals["weakly_attached"].any():
        section.text(
            "Weakly attached cells hardly touch the others, so their pseudotime is no sign of maturity."
        )
    section.plot(
        "The tree along pseudotime. Widths show cell numbers.", tf.pl.lineages, adata, color=stage_key
    )
    table = terminals[["lineage", "n_cells", "pseudotime", "weakly_attached"]]
    return section.table(
        table.set_axis(["lineage", "cells", "ends at", "weakly attached"], axis=1), "Lineages"
    )


def _markers(adata: AnnData, stage_key: str | None) -> Section:
    ranking = tf.get.ranking(adata).drop(columns="smoothness")
    section = Section("Markers")
    section.plot(
        "Each marker's curve, in the order of the peaks.", tf.pl.heatmap, adata, color=stage_key, ncols=3
    )
    section.plot("The markers that change most, with 95% bands.", tf.pl.trends, adata)
    return section.table(ranking, "Markers by how much they change", folded=True)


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
