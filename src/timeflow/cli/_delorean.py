"""Order the cells of a time course around their capture times, with DeLorean."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import timeflow as tf
from timeflow import keys, report
from timeflow.cli import _inputs, _preprocessing, _run
from timeflow.cli._journal import Journal
from timeflow.cli._output import add_output
from timeflow.cli._results import RESULT, Results, finished_page

if TYPE_CHECKING:
    from anndata import AnnData

_OF_MODEL = ("genes", "n_genes", "sigma_tau", "length_scale", "period", "noise", "inference", "n_lineages")
_OF_STUDY = ("batch_key", "condition_key", "control", "sample_key")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    parser.add_argument(
        "--capture-key", metavar="KEY", help='the column of capture times, such as 24 or "24h"'
    )
    parser.add_argument(
        "--reference",
        type=Path,
        metavar="PATH",
        help="place the cells on these earlier results, or on a .tfref file",
    )
    add_output(parser)
    group = parser.add_argument_group("conditions")
    group.add_argument(
        "--condition-key", metavar="KEY", help="give each condition in this column a speed and a lag"
    )
    group.add_argument("--control", metavar="NAME", help="the condition whose time is the pseudotime")
    group.add_argument("--sample-key", metavar="KEY", help='the column of replicates (default: "sample")')
    _run.add_lineages(parser)
    group = parser.add_argument_group("model (times are in the units of the capture times)")
    _inputs.add_names(group, "--genes", "the genes or markers to fit")
    group.add_argument(
        "--n-genes", type=int, metavar="N", help="else fit those that differ most (default: half)"
    )
    group.add_argument("--cell-sizes", action="store_true", help="adjust the values for cell size first")
    group.add_argument(
        "--sigma-tau", type=float, metavar="TIME", help="how far cells stray from their capture"
    )
    group.add_argument(
        "--length-scale", type=float, metavar="TIME", help="the time over which profiles change"
    )
    group.add_argument("--period", type=float, metavar="TIME", help="make the profiles repeat")
    group.add_argument("--noise", choices=["auto", "shared", "independent"], help="whether genes share noise")
    group.add_argument("--inference", choices=["auto", "mcmc", "variational"], help="default: auto")
    _inputs.add_seed(group)
    _inputs.add_reading(parser)
    _preprocessing.add_preprocessing(
        parser, batches="the column of batches; with --anchors, their staining is aligned too"
    )


def execute(options: argparse.Namespace, journal: Journal) -> None:
    """Read, fit or place, and write."""
    if not (options.capture_key or options.reference):
        raise ValueError("Name the column of capture times with --capture-key, or a course with --reference.")
    files = _inputs.input_files(options)
    if options.reference and options.reference.is_dir():
        options.reference /= RESULT
    results = Results.plan(options, files)
    labels = [
        options.capture_key,
        options.condition_key,
        options.sample_key,
        *_preprocessing.label_columns(options),
    ]
    adata = _inputs.load(files, options, journal, labels=labels)
    slots = keys.DeLoreanKeys()
    if options.reference:
        page, record = _place(adata, options, journal), keys.Keys(slots.prefix).projection
    else:
        page, record = _fit(adata, options, journal, from_fcs=bool(results.fcs_inputs)), slots.prefix
    page = finished_page(page, options, {"delorean": adata.uns[record]["params"]}, journal)
    # Times before the first capture can be negative, which FCS integers cannot.
    time = adata.obs[[slots.pseudotime]]
    results.write(adata, page, (time - time.min()) / (time.max() - time.min()), journal)


def _fit(adata: AnnData, options: argparse.Namespace, journal: Journal, *, from_fcs: bool) -> report.Page:
    # A table may hold RNA as well as cytometry, so it is transformed only on request.
    prepared = not (from_fcs or _preprocessing.asks_for_preprocessing(options))
    # Without anchors, an alignment would also remove the time that lies between batches.
    aligned = options.anchors or options.protect or options.target_batch
    with journal.step("Preprocessing"):
        steps = argparse.Namespace(**vars(options) | ({} if aligned else {"batch_key": None}))
        _preprocessing.preprocess(adata, steps, prepared=prepared, scale=False)
    with journal.step("Fitting"):
        if options.cell_sizes:
            tf.pp.cell_sizes(adata, options.capture_key)
        given = {
            name: value for name in _OF_MODEL + _OF_STUDY if (value := getattr(options, name)) is not None
        }
        terminals = options.terminals and _run.lineage_cells(adata, options.terminals)
        tf.tl.delorean(adata, options.capture_key, terminals=terminals, rng=options.seed, **given)
    with journal.step("Drawing the report"):
        sections = report.time_course_sections(adata) + report.study_sections(adata)
    summary = f"{adata.n_obs:,} cells, ordered around their capture times in “{options.capture_key}”."
    fitted = set(adata.var_names[adata.var[keys.DeLoreanKeys().fitted]])
    return report.Page("DeLorean report", summary, sections + report.input_sections(adata, fitted))


def _place(adata: AnnData, options: argparse.Namespace, journal: Journal) -> report.Page:
    of_fit = (*_OF_MODEL, *_OF_STUDY, "terminals", "cell_sizes", "spillover", "transform", "cofactor")
    if given := [f"--{name.replace('_', '-')}" for name in of_fit if getattr(options, name)]:
        raise ValueError(
            f"The reference sets the model and the preprocessing, so leave out {', '.join(given)}."
        )
    if options.gates or options.gate_template:
        tf.pp.gate(adata, options.gates, template=options.gate_template)
    if options.keep:
        tf.pp.gate(adata, keep=options.keep)
    with journal.step("Placing"):
        if options.reference.name == RESULT:
            reference = tf.Reference.from_adata(tf.read(options.reference), key=keys.DELOREAN)
        elif isinstance(reference := tf.Reference.load(options.reference), tf.Reference):
            raise ValueError("This is the reference of a snapshot. Place cells on it with timeflow project.")
        tf.tl.project(adata, reference, capture_key=options.capture_key)
    with journal.step("Drawing the report"):
        sections = report.placed_sections(adata) + report.input_sections(adata, set(reference.markers))
    return report.Page("DeLorean report", f"{adata.n_obs:,} cells, placed on a fitted course.", sections)
