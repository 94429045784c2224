"""The command for a time course."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

import timeflow as tf
from timeflow import keys, report
from timeflow.cli import _inputs
from timeflow.cli._journal import Journal
from timeflow.cli._options import flag_of, given
from timeflow.cli._output import RESULT, Results, finished_page

if TYPE_CHECKING:
    from anndata import AnnData

_OF_MODEL = ("genes", "n_genes", "sigma_tau", "length_scale", "period", "noise", "inference", "n_lineages")
_OF_STUDY = ("batch_key", "condition_key", "control", "sample_key")


def delorean(options: Namespace, journal: Journal) -> None:
    """Order the cells of a time course around their capture times, with DeLorean.

    With --condition-key, each condition gets a speed and a lag, and the control's time is the pseudotime.
    """
    if not (options.capture_key or options.reference):
        raise ValueError("Name the column of capture times with --capture-key, or a course with --reference.")
    files = _inputs.input_files(options)
    if options.reference and options.reference.is_dir():
        options.reference /= RESULT
    results = Results(options, files, journal)
    adata = _inputs.load(files, options, journal)
    if options.reference:
        _place(adata, options, journal)
        record, draw = adata.uns[keys.Keys(keys.DELOREAN).projection], report.placed_sections
        used = record["inputs"]["var"]
        summary = f"{adata.n_obs:,} cells, placed on a fitted course."
    else:
        _fit(adata, options, journal, from_fcs=any(map(tf.io.is_fcs, files.values())))
        record, draw = adata.uns[keys.DELOREAN], report.time_course_sections
        used = adata.var_names[adata.var[keys.DeLoreanKeys().fitted]]
        summary = f"{adata.n_obs:,} cells, ordered around their capture times in “{options.capture_key}”."
    with journal.step("Drawing the report"):
        sections = draw(adata) + report.study_sections(adata) + report.input_sections(adata, used)
    page = finished_page("DeLorean report", summary, sections, options, journal, delorean=record["params"])
    results.write(adata, page, keys.DELOREAN)


def _fit(adata: AnnData, options: Namespace, journal: Journal, *, from_fcs: bool) -> None:
    # A table may hold RNA as well as cytometry, so it is transformed only on request.
    prepared = not (from_fcs or _inputs.asks_for_preprocessing(options))
    with journal.step("Preprocessing"):
        # Without anchors, an alignment would also remove the time that lies between batches.
        _inputs.preprocess(
            adata, options, prepared=prepared, align=_inputs.asks_for_alignment(options), scale=False
        )
    with journal.step("Fitting"):
        if options.cell_sizes:
            tf.pp.cell_sizes(adata, options.capture_key)
        terminals, settings = (
            _inputs.lineage_cells(adata, options.terminals),
            given(options, *_OF_MODEL, *_OF_STUDY),
        )
        tf.tl.delorean(adata, options.capture_key, terminals=terminals, rng=options.seed, **settings)


def _place(adata: AnnData, options: Namespace, journal: Journal) -> None:
    of_fit = (*_OF_MODEL, *_OF_STUDY, "terminals", "cell_sizes", "spillover", "transform", "cofactor")
    if flags := [flag_of(name) for name in of_fit if vars(options)[name]]:
        raise ValueError(
            f"The reference sets the model and the preprocessing, so leave out {', '.join(flags)}."
        )
    _inputs.preprocess(adata, options, prepared=True)
    with journal.step("Placing"):
        if options.reference.name == RESULT:
            reference = tf.Reference.from_adata(tf.read(options.reference), key=keys.DELOREAN)
        elif isinstance(reference := tf.Reference.load(options.reference), tf.Reference):
            raise ValueError("This is the reference of a snapshot. Place cells on it with timeflow project.")
        tf.tl.project(adata, reference, capture_key=options.capture_key)
