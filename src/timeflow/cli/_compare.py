"""Compare samples between conditions, or each with the healthy range."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import timeflow as tf
from timeflow import keys, report
from timeflow.cli import _inputs
from timeflow.cli._journal import Journal
from timeflow.cli._output import OutputFolder, add_output
from timeflow.cli._results import REPORT, RESULT, finished_page

if TYPE_CHECKING:
    from anndata import AnnData

_TABLES = {
    "effects": "contrast",
    "contrasts": "contrast",
    "findings": "contrast",
    "tests": "contrast",
    "curves": "contrast",
    "samples": "sample",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    parser.add_argument(
        "inputs", type=Path, metavar="FOLDER", help="the results of timeflow project or timeflow run"
    )
    add_output(parser)
    group = parser.add_argument_group("design")
    group.add_argument("--sample-sheet", metavar="CSV", help="a row for each file, with its condition")
    group.add_argument(
        "--condition-key",
        metavar="KEY",
        help="the column of conditions (default: score each sample against the reference)",
    )
    group.add_argument(
        "--control",
        metavar="NAME",
        help='the control condition, or "reference" for its samples '
        "(default: one with a name such as healthy, or else the first)",
    )
    _inputs.add_names(group, "--covariates", "columns to allow for, such as batch, sex or age")
    group.add_argument("--pair-key", metavar="KEY", help="the column of donors, in a paired design")
    group.add_argument(
        "--sample-key",
        metavar="KEY",
        default=keys.SAMPLE,
        help="the column of specimens, if some have several files",
    )
    group.add_argument(
        "--each-sample", action="store_true", help="score each sample against the controls' range"
    )
    group = parser.add_argument_group("tests")
    _inputs.add_names(group, "--markers", "the markers to test (default: all)")
    _inputs.add_names(group, "--lineages", "the lineages to test (default: all)")
    group.add_argument(
        "--alpha", type=float, default=0.05, help="the adjusted p-value of a finding (default: 0.05)"
    )
    _inputs.add_seed(group)


def execute(options: argparse.Namespace, journal: Journal) -> None:
    """Read the summaries or the cells, compare and write."""
    from timeflow.data.outputs import write_h5ad  # Here, to keep --help quick.

    of_run = not (options.inputs / "summaries").is_dir() and (options.inputs / RESULT).is_file()
    inputs = (
        [options.inputs / RESULT]
        if of_run
        else [options.inputs / keys.REFERENCE_FILE, *options.inputs.glob("summaries/*")]
    )
    folder = OutputFolder(options, [*(f"{name}.csv" for name in _TABLES), RESULT, REPORT], inputs)
    with journal.step("Reading the results"):
        if of_run:
            samples = _cells_of_run(options, journal)
        else:
            samples = tf.io.read_summaries(options.inputs, sample_sheet=options.sample_sheet)
    conditions = samples.obs.get(options.condition_key)
    if options.condition_key and conditions is None and not options.sample_sheet:
        raise ValueError(f"The samples have no {options.condition_key!r}. Give it in a --sample-sheet.")
    named = conditions is not None and (conditions.astype(str) == keys.REFERENCE).any()
    healthy = (
        options.control in (None, keys.REFERENCE)
        if options.condition_key is None
        else options.control == keys.REFERENCE and not named
    )
    if healthy and of_run:
        raise ValueError(
            "A run has no reference to compare with. Name --condition-key, and a --control among its values."
        )
    shared = [
        "sample_key",
        "condition_key",
        "covariates",
        "pair_key",
        "each_sample",
        "markers",
        "lineages",
        "alpha",
    ]
    with journal.step("Comparing"):
        tf.tl.compare(
            samples,
            control=None if healthy else options.control,
            reference=options.inputs / keys.REFERENCE_FILE if healthy else None,
            rng=options.seed,
            **{name: vars(options)[name] for name in shared},
        )
    stored = samples.uns[keys.Keys().compare]
    with journal.step("Drawing the report"):
        summary = f"{len(stored['samples']):,} samples, with {stored['samples']['cells'].sum():,} cells."
        opening, *sections = report.comparison_sections(samples)
        page = finished_page(report.Page("Comparison", summary, sections), options, {}, journal)
        page.sections.insert(0, opening)
    with folder.draft() as draft:
        for name, index in _TABLES.items():
            tf.io.write_table(stored[name].set_index(index), draft / f"{name}.csv")
        write_h5ad(samples, draft / RESULT)
        (draft / REPORT).write_text(page.html(), encoding="utf-8")
    journal.say(f"Done. Open {folder.path / REPORT}")


def _cells_of_run(options: argparse.Namespace, journal: Journal) -> AnnData:
    """Read the cells that ``timeflow run`` ordered together, and repeat its warnings."""
    # Imported here, so that --help does not wait for them.
    from anndata import read_h5ad

    from timeflow.data.provenance import read_files
    from timeflow.reference.summaries import with_sample_sheet

    cells = read_h5ad(options.inputs / RESULT)
    for warning in cells.uns.get(keys.WARNINGS, []):
        journal.warn(str(warning))
    if options.sample_sheet:
        files = {file.name: file.path for file in read_files(cells)}
        cells.obs = with_sample_sheet(cells.obs, options.sample_sheet, files)
    return cells
