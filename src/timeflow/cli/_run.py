"""Order the cells of a snapshot from a root, with TimeFlow."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

import timeflow as tf
from timeflow import keys, report
from timeflow.cli import _counts, _inputs, _preprocessing, _root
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
    _preprocessing.add_preprocessing(parser)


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
    group.add_argument(
        "--no-checks", action="store_true", help="go on although samples or markers are unlike"
    )
    _inputs.add_seed(group)
    group, pairs = add_lineages(parser)
    group.add_argument("--via", metavar="NAME:CELLS", help="cells that a named lineage must pass", **pairs)
    group.add_argument("--avoid", metavar="NAME:CELLS", help="cells that it must not pass", **pairs)
    group.add_argument("--groups", metavar="KEY", help="a column of clusters for the tree to join")
    group.add_argument("--rename", metavar="OLD:NEW", help='as in "CD19+ CD20+: B cells"', **pairs)
    _inputs.add_names(group, "--plot-markers", "the markers to draw (default: those that change most)")


def add_lineages(parser: argparse.ArgumentParser) -> tuple[argparse._ArgumentGroup, dict[str, Any]]:
    """Add the options that say where lineages end. Give their group, and the settings of such an option."""
    group = parser.add_argument_group("lineages")
    pairs: dict[str, Any] = {"nargs": "+", "action": "extend", "type": _named}
    group.add_argument("--terminals", metavar="NAME:CELLS", help='their ends, as in "B: CD20 high"', **pairs)
    group.add_argument("--n-lineages", type=int, metavar="N", help="default: as many as the data support")
    return group, pairs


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
    labels = [options.stage_key, root.label_key, options.groups, *_preprocessing.label_columns(options)]
    adata = _inputs.load(files, options, journal, markers, labels)
    n_events, prepared = adata.n_obs, bool(options.use_rep) or _preprocessing.is_prepared(adata, options)
    with journal.step("Preprocessing"):
        if _counts.holds_counts(adata):
            _counts.preprocess(adata, options, journal)
        else:
            _preprocessing.preprocess(adata, options, prepared=prepared)
    if adata.n_obs < n_events:
        journal.say(f"  {adata.n_obs:,} cells remain")
    return adata


def order(adata: AnnData, options: argparse.Namespace, journal: Journal) -> None:
    """Compute the density, the pseudotime, the lineages and the marker trends."""
    root = _root.RootText(options.root).resolve(adata)
    _check_stages(adata, options)
    _check_markers(adata, options.plot_markers or [])
    with journal.step("Ordering the cells"):
        source = {"markers": _by_name(adata, options.markers), "use_rep": options.use_rep}
        # Otherwise pseudotime fits the density, after it has checked the root.
        if keys.Keys().density in adata.uns:
            tf.tl.density(adata, rng=options.seed, **source)
        settings = {"method": options.method, "check_input": not options.no_checks, "rng": options.seed}
        tf.tl.pseudotime(adata, root, **settings, **source)
    with journal.step("Finding lineages"):
        tf.tl.lineages(
            adata,
            options.terminals and lineage_cells(adata, options.terminals),
            n_lineages=options.n_lineages,
            groups=options.groups,
            via=options.via and lineage_cells(adata, options.via),
            avoid=options.avoid and lineage_cells(adata, options.avoid),
        )
        if options.rename:
            tf.tl.rename_lineages(adata, dict(options.rename))
        tf.tl.embed(adata)
    with journal.step("Fitting marker trends"):
        batch = options.batch_key if keys.SCANPY_STEPS in adata.uns else None
        tf.tl.trends(adata, covariates=batch)
    _counts.explain_lineages(adata, batch, journal)


def draw(adata: AnnData, options: argparse.Namespace, journal: Journal) -> list[report.Section]:
    """Draw an ordering's part of a report."""
    signature = _root.RootText(options.root or "").signature(list(adata.var_names))
    with journal.step("Drawing the report"):
        return report.ordering_sections(
            adata,
            options.stage_key,
            options.stages,
            markers=options.plot_markers,
            root_markers=list(signature),
        )


def publish(
    adata: AnnData, title: str, options: argparse.Namespace, results: Results, journal: Journal
) -> None:
    """Draw the report, and write the results."""
    sections = draw(adata, options, journal)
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


def _named(text: str) -> tuple[str, str]:
    """Split ``"B: CD20 high"``. A gate or a signature without a name goes by its own text."""
    name, _, meaning = (part.strip() for part in text.partition(":"))
    if not name:
        raise argparse.ArgumentTypeError(f'{text!r} has no name before its colon, as "B: CD20 high" has')
    return name, meaning or name


def lineage_cells(adata: AnnData, pairs: list[tuple[str, str]]) -> dict[str, Any]:
    """Find the cells that the options name for each lineage."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"A name occurs twice in {[name for name, _ in pairs]}. Give each lineage its own.")
    return {name: _root.RootText(text).resolve(adata, f"The lineage {name!r}:") for name, text in pairs}


def _check_markers(adata: AnnData, markers: list[str]) -> None:
    """Fail now, and not after the ordering."""
    from timeflow.panel.matching import find_markers  # Here, to keep --help quick.

    find_markers([name for name in markers if name not in adata.obs], adata.var_names)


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
