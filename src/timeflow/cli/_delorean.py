"""Order the cells of a time course around their capture times, with DeLorean."""

import argparse

import timeflow as tf
from timeflow import keys, report
from timeflow.cli import _inputs, _preprocessing
from timeflow.cli._journal import Journal
from timeflow.cli._output import add_output
from timeflow.cli._results import Results, finished_page

_PASSED_ON = ("genes", "n_genes", "sigma_tau", "length_scale", "period", "inference")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    parser.add_argument(
        "--capture-key", required=True, metavar="KEY", help='the column of capture times, such as 24 or "24h"'
    )
    add_output(parser)
    group = parser.add_argument_group("model (times are in the units of the capture times)")
    _inputs.add_names(group, "--genes", "the genes or markers to fit")
    group.add_argument(
        "--n-genes", type=int, metavar="N", help="else fit those that differ most (default: 100)"
    )
    group.add_argument("--cell-sizes", action="store_true", help="adjust the values for cell size first")
    group.add_argument(
        "--sigma-tau", type=float, metavar="TIME", help="how far cells stray from their capture"
    )
    group.add_argument(
        "--length-scale", type=float, metavar="TIME", help="the time over which profiles change"
    )
    group.add_argument("--period", type=float, metavar="TIME", help="make the profiles repeat")
    group.add_argument("--inference", choices=["auto", "mcmc", "variational"], help="default: auto")
    _inputs.add_seed(group)
    _inputs.add_reading(parser)
    _preprocessing.add_preprocessing(parser)


def execute(options: argparse.Namespace, journal: Journal) -> None:
    """Read, fit and write."""
    files = _inputs.input_files(options)
    results = Results.plan(options, files)
    adata = _inputs.load(
        files, options, journal, labels=[options.capture_key, *_preprocessing.label_columns(options)]
    )
    # A table may hold RNA as well as cytometry, so it is transformed only on request.
    prepared = not (results.fcs_inputs or _preprocessing.asks_for_preprocessing(options))
    with journal.step("Preprocessing"):
        _preprocessing.preprocess(adata, options, prepared=prepared, scale=False)
    with journal.step("Fitting"):
        if options.cell_sizes:
            tf.pp.cell_sizes(adata, options.capture_key)
        settings = {name: value for name in _PASSED_ON if (value := getattr(options, name)) is not None}
        tf.tl.delorean(adata, options.capture_key, rng=options.seed, **settings)
    with journal.step("Drawing the report"):
        sections = report.time_course_sections(adata) + report.study_sections(adata)

    slots = keys.DeLoreanKeys()
    summary = f"{adata.n_obs:,} cells, ordered around their capture times in “{options.capture_key}”."
    fitted = set(adata.var_names[adata.var[slots.fitted]])
    page = report.Page("DeLorean report", summary, sections + report.input_sections(adata, fitted))
    page = finished_page(page, options, {"delorean": adata.uns[slots.prefix]["params"]}, journal)
    # Times before the first capture can be negative, which FCS integers cannot.
    time = adata.obs[[slots.pseudotime]]
    results.write(adata, page, (time - time.min()) / (time.max() - time.min()), journal)
