"""Show a reference and a projected cohort."""

import pandas as pd

from timeflow import Reference
from timeflow.batches.staining import NOTABLE_SHIFT
from timeflow.report._comparison import readable_checks
from timeflow.report._page import Section
from timeflow.stats.cohorts.least_squares import MIN_SAMPLES


def reference_section(reference: Reference) -> Section:
    """List what a reference holds."""
    section = Section("Reference").facts(
        {
            "Cells": f"{reference.n_cells:,}, of which {len(reference.atlas.points):,} are kept",
            "Samples": reference.samples,
            "Markers that place new cells": reference.markers,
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
        done = files[~failed].drop(columns="error")
        if (done["file"] == done["sample"]).all():
            done = done.drop(columns="sample")
        section = Section("Samples").text(
            "Novel cells are unlike any in the reference, and a healthy sample has about 1% of them. Those "
            "that form a population far from the reference are foreign, and have no pseudotime. Their "
            "markers are those in which they differ from the nearest healthy cells. The shift is that of the "
            f"marker that moved most, as a share of its range. Above {NOTABLE_SHIFT:g} it is named: its "
            "staining or its biology has changed."
        )
        sections.append(section.table(readable_checks(done)))
    return sections
