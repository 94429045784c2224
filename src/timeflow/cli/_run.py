"""Order the cells of a snapshot from a root, with TimeFlow."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import timeflow as tf
from timeflow import keys, report
from timeflow.cli import _inputs, _root
from timeflow.cli._journal import Journal
from timeflow.cli._output import add_output
from timeflow.cli._results import Results, finished_page

if TYPE_CHECKING:
    from anndata import AnnData

_MOST_STAGES = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    add_ordering(parser)
    add_output(parser)
    _inputs.add_reading(parser)
    _inputs.add_preprocessing(parser)


def add_ordering(parser: argparse.ArgumentParser, *, root_required: bool = True) -> None:
    """Add the options of the ordering itself."""
    parser.add_argument("--root", required=root_required, help=f"the earliest cells: {_root.FORMS}")
    _inputs.add_names(
        parser, "--markers", "the channels to order the cells by (default: the markers of cell type)"
    )
    parser.add_argument(
        "--stage-key", metavar="KEY", help='a label to show in the report; "sample" is the file'
    )
    _inputs.add_names(parser, "--stages", "those labels from earliest to latest, to score the ordering")
    group = parser.add_argument_group("ordering")
    group.add_argument("--use-rep", metavar="KEY", help="an obsm entry of an h5ad file to use, such as X_pca")
    group.add_argument(
        "--method", choices=["consensus", "paper"], default="consensus", help="default: consensus"
    )
    _inputs.add_seed(group)


def execute(options: argparse.Namespace, journal: Journal) -> None:
    """Read, order and write."""
    files = _inputs.input_files(options)
    results = Results.plan(options, files)
    adata = prepare(files, options, journal)
    order(adata, options, journal)
    publish(adata, "TimeFlow report", options, results, journal)


def prepare(files: dict[str, Path], options: argparse.Namespace, journal: Journal) -> AnnData:
    """Read what the ordering needs, and preprocess it."""
    root = _root.RootText(options.root)
    markers = options.markers and [*options.markers, *root.signature(options.markers)]
    adata = _inputs.load(files, options, journal, markers, [options.stage_key, root.label_key])
    if not (options.use_rep or _inputs.is_prepared(adata, options)):
        with journal.step("Preprocessing"):
            _inputs.preprocess(adata, options)
    return adata


def order(adata: AnnData, options: argparse.Namespace, journal: Journal) -> None:
    """Compute the density, the pseudotime, the lineages and the marker trends."""
    root = _root.RootText(options.root).resolve(adata)
    _check_stages(adata, options)
    with journal.step("Ordering the cells"):
        source = {"markers": _by_name(adata, options.markers), "use_rep": options.use_rep}
        # Otherwise pseudotime fits the density, after it has checked the root.
        if keys.Keys().density in adata.uns:
            tf.tl.density(adata, rng=options.seed, **source)
        tf.tl.pseudotime(adata, root, method=options.method, rng=options.seed, **source)
    with journal.step("Finding lineages"):
        tf.tl.lineages(adata)
    with journal.step("Fitting marker trends"):
        tf.tl.trends(adata)


def publish(
    adata: AnnData, title: str, options: argparse.Namespace, results: Results, journal: Journal
) -> None:
    """Draw the report, and write the results."""
    with journal.step("Drawing the report"):
        sections = report.ordering_sections(adata, options.stage_key, options.stages)
    summary = f"{adata.n_obs:,} cells, ordered from the root “{options.root}”."
    stored = adata.uns[keys.TIMEFLOW]
    page = report.Page(title, summary, sections + report.input_sections(adata, stored["features"]))
    density = adata.uns[keys.Keys().density]
    settings = {
        "density": {name: density.get(name) for name in ("model", "steps")},
        "pseudotime": {name: stored[name] for name in ("method", "weights", "features", "params")}
        | {"roots": list(stored["roots"])},
    }
    page = finished_page(page, options, settings, journal)
    results.write(adata, page, adata.obs[[keys.PSEUDOTIME]], journal)


def _by_name(adata: AnnData, markers: list[str] | None) -> list[str] | None:
    """Replace detectors, which the reader accepts too, with their markers' names."""
    names = dict(zip(adata.var.get(keys.CHANNEL, adata.var_names), adata.var_names, strict=True))
    return markers and list(dict.fromkeys(m if m in adata.var_names else names.get(m, m) for m in markers))


def _check_stages(adata: AnnData, options: argparse.Namespace) -> None:
    """Fail now, and not after the ordering."""
    if options.stage_key is None:
        if options.stages:
            raise ValueError("--stages needs --stage-key, the column that holds them.")
        return
    if options.stage_key not in adata.obs:
        raise KeyError(f"There is no column {options.stage_key!r}. Choose from {list(adata.obs)}.")
    labels = sorted(map(str, adata.obs[options.stage_key].dropna().unique()))
    if len(labels) > _MOST_STAGES:
        raise ValueError(f"{options.stage_key!r} has {len(labels):,} values. Name a column of stages.")
    if unknown := [stage for stage in options.stages or [] if stage not in labels]:
        raise KeyError(f"{options.stage_key!r} has no stages {unknown}. Choose from {labels[:60]}.")
