"""The command for a time course."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

import timeflow as tf
from timeflow import keys, report
from timeflow.cli._journal import Journal
from timeflow.cli._options import flag_of, recipe_of
from timeflow.cli._output import RESULT, Results, finished_page
from timeflow.cli._run import analysis_of, follow, read

if TYPE_CHECKING:
    from timeflow.recipe import Analysis

# The rest, from the compensation to the model, is the reference's.
_FOR_PLACING = {
    *("panel", "scale", "decimal", "data_set", "labels", "layer", "capture_key", "seed"),
    *("cleaning", "compensation", "gates", "gate_template", "keep"),
}


def delorean(options: Namespace, journal: Journal) -> None:
    """Order the cells of a time course around their capture times, with DeLorean.

    With --condition-key, each condition gets a speed and a lag, and the control's time is the pseudotime.
    """
    if options.reference and options.reference.is_dir():
        options.reference /= RESULT
    analysis = analysis_of(options)
    if not (analysis.recipe.capture_key or options.reference):
        raise ValueError("Name the column of capture times with --capture-key, or a course with --reference.")
    results = Results(options, analysis, journal)
    if options.reference:
        _place(analysis, options, journal)
    else:
        follow(analysis, journal)
    write_course(results, analysis, options, journal)


def write_course(results: Results, analysis: Analysis, options: Namespace, journal: Journal) -> None:
    """Draw the report of a time course, or of cells that were placed on one, and write all its files."""
    adata, capture_key = analysis.adata, analysis.recipe.capture_key
    if vars(options).get("reference"):
        record, draw = adata.uns[keys.Keys(keys.DELOREAN).projection], report.placed_sections
        used = record["inputs"]["var"]
        summary = f"{adata.n_obs:,} cells, placed on a fitted course."
    else:
        record, draw = adata.uns[keys.DELOREAN], report.time_course_sections
        used = adata.var_names[adata.var[keys.DeLoreanKeys().fitted]]
        summary = f"{adata.n_obs:,} cells, ordered around their capture times in “{capture_key}”."
    with journal.step("Drawing the report"):
        sections = draw(adata) + report.study_sections(adata) + report.input_sections(adata, used)
    sections.append(report.methods_section(adata, key=keys.DELOREAN))
    choices = analysis.completed
    page = finished_page(
        "DeLorean report", summary, sections, options, journal, choices, delorean=record["params"]
    )
    results.write(adata, page, keys.DELOREAN, choices)


def _place(analysis: Analysis, options: Namespace, journal: Journal) -> None:
    if flags := [flag_of(name) for name in recipe_of(options).choices if name not in _FOR_PLACING]:
        raise ValueError(
            f"The reference sets the model and the preprocessing, so leave out {', '.join(flags)}."
        )
    adata = read(analysis, journal)
    analysis.prepare(only_choose=True)
    with journal.step("Placing"):
        if options.reference.name == RESULT:
            reference = tf.Reference.from_adata(tf.read(options.reference), key=keys.DELOREAN)
        elif isinstance(reference := tf.Reference.load(options.reference), tf.Reference):
            raise ValueError("This is the reference of a snapshot. Place cells on it with timeflow project.")
        tf.tl.project(adata, reference, capture_key=analysis.recipe.capture_key)
