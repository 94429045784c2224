"""Show a DeLorean fit."""

from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.report._ordering import spread_table
from timeflow.report._page import Section


def time_course_sections(adata: AnnData) -> list[Section]:
    """Show the pseudotimes against the capture times, the genes' profiles, and checks of the fit."""
    slots = keys.DeLoreanKeys()
    times = Section("Pseudotime").text("Pseudotime is in the units of the capture times.")
    times.plot("Each cell's pseudotime, by the time of its capture.", tf.pl.capture_times, adata)
    spread = spread_table(adata, slots.capture, slots.pseudotime).rename(columns={slots.capture: "capture"})
    times.table(spread, "Pseudotime by capture")

    table = tf.get.genes(adata)
    names = {"psi": "temporal variance", "omega": "noise", "peak": "peak time"}
    genes = Section("Genes").plot(
        "Profiles of genes along pseudotime, over their cells.", tf.pl.profiles, adata
    )
    genes.table(
        table.rename(columns=names), "Genes by their ratio of temporal variance to noise", folded=True
    )

    checks = Section("Checks").plot("Whether the inference settled.", tf.pl.convergence, adata)
    # Genes that were fitted would be smooth whatever the truth.
    if table.loc[~table["fitted"], "psi"].gt(0).any():
        caption = (
            "Genes that were not fitted should be smoother along pseudotime than along shuffled captures."
        )
        checks.plot(caption, tf.pl.roughness, adata)
    else:
        checks.text("All genes were fitted, so none can test the ordering. Hold some out with --n-genes.")
    return [times, *_conditions(adata), *_lineages(adata), genes, checks]


def placed_sections(adata: AnnData) -> list[Section]:
    """Show where new cells lie on a fitted course."""
    slots = keys.Keys(keys.DELOREAN)
    times = Section("Pseudotime").text("Pseudotime is in the units of the course's capture times.")
    times.plot(
        "The number of cells along pseudotime.", tf.pl.distribution, adata, pseudotime_key=slots.pseudotime
    )
    if key := adata.uns[slots.projection]["params"].get(
        "capture_key", keys.SAMPLE * (keys.SAMPLE in adata.obs)
    ):
        times.table(spread_table(adata, key, slots.pseudotime), f"Pseudotime by {key}")
    times.text(
        f"{adata.obs[slots.novel].mean():.1%} of the cells are novel, as about 1% of the course's own are. "
        "The pseudotime of a novel cell is only the nearest that the course has."
    )
    return [times, *_lineages(adata)]


def _conditions(adata: AnnData) -> list[Section]:
    if "conditions" not in adata.uns[keys.DELOREAN]:
        return []
    section = Section("Conditions").text(
        "A speed of 0.5 means that a condition takes twice as long as the control. The lag is how far it is "
        "behind at its first capture. The intervals are 95% ones."
    )
    section.plot("How far each sample has come, in the control's time.", tf.pl.conditions, adata)
    table = tf.get.conditions(adata).rename(columns=lambda name: name.replace("_", " "))
    return [section.table(table, "Speed and lag against the control")]


def _lineages(adata: AnnData) -> list[Section]:
    if keys.Keys(keys.DELOREAN).lineages not in adata.uns:
        return []
    section = Section("Lineages").text("Unless you named them, lineages go by the genes of their last cells.")
    section.plot(
        "The tree along pseudotime. Widths show cell numbers.", tf.pl.lineages, adata, key=keys.DELOREAN
    )
    names = {"lineage": "lineage", "n_cells": "cells", "pseudotime": "ends at", "support": "support"}
    return [
        section.table(
            tf.get.lineages(adata, key=keys.DELOREAN)[list(names)].rename(columns=names), "Lineages"
        )
    ]
