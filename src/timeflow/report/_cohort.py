"""Show a reference, a projected cohort and a comparison."""

import numpy as np
import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.cohort import Reference
from timeflow.core.cohort.inference import MIN_SAMPLES
from timeflow.core.cohort.staining import NOTABLE_SHIFT
from timeflow.report._page import Section

_MOST_DRAWN, _MOST_IN_FULL = 12, 2


def reference_section(reference: Reference) -> Section:
    """List what a reference holds."""
    section = Section("Reference").facts(
        {
            "Cells": f"{reference.n_cells:,}, of which {len(reference.atlas.points):,} are kept",
            "Samples": reference.samples,
            "Markers that new files need": reference.markers,
            "Lineages": reference.lineages or "none",
            "Identity": reference.identity,
        }
    )
    if len(reference.samples) < MIN_SAMPLES:
        section.text(f"A healthy range to score patients against needs {MIN_SAMPLES} samples.")
    return section


def projection_sections(files: pd.DataFrame) -> list[Section]:
    """Show the table that :func:`timeflow.tl.project_files` returns."""
    failed = files["status"] == "failed"
    sections = []
    if failed.any():
        sections.append(Section("Files that failed").table(files.loc[failed, ["file", "error"]]))
    if not failed.all():
        done = (
            files[~failed].drop(columns="error").assign(novel_share=lambda table: 100 * table["novel_share"])
        )
        if (done["file"] == done["sample"]).all():
            done = done.drop(columns="sample")
        section = Section("Samples").text(
            "Novel cells are unlike any in the reference, and have no pseudotime. A sample that is like the "
            "reference has about 1% of them. The shift is that of the marker that moved most, as a share of "
            f"its range. Above {NOTABLE_SHIFT:g} it is named: its staining or its biology has changed."
        )
        names = {"novel_share": "novel cells, %", "shifted_markers": "shifted markers"}
        sections.append(section.table(done.rename(columns=names)))
    return sections


def comparison_sections(adata: AnnData) -> list[Section]:
    """Show the design, and the findings of the contrasts that have the most."""
    contrasts, findings = tf.get.compare(adata, "contrasts"), tf.get.compare(adata, "findings")
    alpha = adata.uns[keys.Keys().compare]["params"]["alpha"]
    counts = findings["contrast"].astype(str).value_counts().reindex(contrasts["contrast"], fill_value=0)
    design = Section("Design").text(
        f"Each sample counts once, however many cells it has. A finding is a stretch of pseudotime with an "
        f"adjusted p-value of at most {alpha:g}. Effects are log₂ "
        "ratios for abundance and shares, and differences of the preprocessed values for markers."
    )
    design.table(contrasts.assign(findings=counts.to_numpy()), "Comparisons")
    design.table(tf.get.compare(adata, "samples"), "Samples", folded=True)
    if len(contrasts) > _MOST_DRAWN:
        design.text(f"The {_MOST_DRAWN} with the most findings are drawn below. The CSV files hold them all.")
    drawn = contrasts.iloc[np.argsort(-counts.to_numpy(), kind="stable")[:_MOST_DRAWN]]
    return [design, *(_contrast(adata, row.contrast, row.test != "none") for row in drawn.itertuples())]


def _contrast(adata: AnnData, name: str, tested: bool) -> Section:
    stored = adata.uns[keys.Keys().compare]
    tables = tf.get.compare(adata, "findings"), tf.get.compare(adata, "tests")
    findings, tests = (table[table["contrast"] == name].drop(columns="contrast") for table in tables)
    section = Section(f"{name} against {stored['params']['control']}")
    if len(findings):
        section.table(findings, f"Findings: {len(findings):,}", folded=len(findings) > 15)
    else:
        section.text("Nothing differs clearly." if tested else "There are too few samples for a test.")
    caption = "Where the cells are, and the markers that differ most clearly. Findings are shaded."
    brief = len(stored["contrasts"]) > _MOST_IN_FULL
    clearest = tests.loc[tests["measure"] != "share", "lineage"].unique()[:2]
    section.plot(caption, tf.pl.compare, adata, contrast=name, lineages=clearest if brief else None)
    if tested and not brief:
        caption = "Every marker at every time. Dots are findings, and grey times have too few cells."
        section.plot(caption, tf.pl.compare, adata, contrast=name, kind="map")
    if (tests["measure"] == "share").any():
        caption = "The size of each lineage, and of the cells without a pseudotime, with 95% intervals."
        section.plot(caption, tf.pl.compare, adata, contrast=name, kind="shares")
    return section.table(tests, "Every curve at its clearest time", folded=True)
