"""Make a reference of healthy samples, on which timeflow project places others."""

import argparse

import timeflow as tf
from timeflow import keys, report
from timeflow.cli import _inputs, _preprocessing, _run
from timeflow.cli._journal import Journal
from timeflow.cli._output import OutputFolder, add_output
from timeflow.cli._results import REPORT, finished_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    parser.epilog = (
        "Without --root, the input is an h5ad file that is ordered already, as timeflow run writes."
    )
    _run.add_ordering(parser, root_required=False)
    add_output(parser)
    parser.add_argument(
        "--sample-key", metavar="KEY", help="the column of donors (default: a file is a donor)"
    )
    parser.add_argument("--max-cells", type=int, default=50_000, metavar="N", help="to keep (default: 50000)")
    _inputs.add_reading(parser)
    _preprocessing.add_preprocessing(parser)


def execute(options: argparse.Namespace, journal: Journal) -> None:
    """Order the cells unless they are, and write the reference and its report."""
    files = _inputs.input_files(options)
    folder = OutputFolder(options, [keys.REFERENCE_FILE, REPORT], files.values())
    if options.root is not None:
        adata = _run.prepare(files, options, journal)
        _run.order(adata, options, journal)
    else:
        anew = (
            options.markers,
            options.use_rep,
            options.gates,
            options.keep,
            options.batch_key,
            options.terminals,
        )
        if any(anew) or _preprocessing.asks_for_preprocessing(options):
            raise ValueError(
                "Without --root the input is used as it was ordered. Give --root to order it anew."
            )
        adata = _inputs.load(files, options, journal)
        if keys.TIMEFLOW not in adata.uns:
            raise ValueError("These cells are not ordered yet. Name the earliest ones with --root.")
        if keys.Keys().trends not in adata.uns:
            tf.tl.trends(adata)
    with journal.step("Making the reference"):
        from timeflow.tl.reference import as_reference

        reference = as_reference(
            tf.Reference.from_adata(adata, sample_key=options.sample_key, max_cells=options.max_cells)
        )
    sections = [*_run.draw(adata, options, journal), report.reference_section(reference)]
    sections += report.input_sections(adata, reference.markers)
    page = finished_page(report.Page("Reference", f"{reference}.", sections), options, {}, journal)
    with folder.draft() as draft:
        reference.save(draft / keys.REFERENCE_FILE)
        (draft / REPORT).write_text(page.html(), encoding="utf-8")
    journal.say(f"Done. The reference is {folder.path / keys.REFERENCE_FILE}. Open {folder.path / REPORT}")
