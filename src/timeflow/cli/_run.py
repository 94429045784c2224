"""The commands for a snapshot: ``run``, ``reference``, ``demo`` and ``inspect``."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import timeflow as tf
from timeflow import keys, report
from timeflow.cli import _inputs
from timeflow.cli._journal import Journal
from timeflow.cli._options import add_options, given
from timeflow.cli._output import REPORT, OutputFolder, Results, finished_page

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

_MOST_STAGES, _MOST_ROWS = 200, 300


def run(options: Namespace, journal: Journal) -> None:
    """Order the cells of a snapshot from a root, with TimeFlow."""
    files = _inputs.input_files(options)
    results = Results(options, files, journal)
    adata = _prepare(files, options, journal)
    order(adata, options, journal)
    results.write(adata, _page("TimeFlow report", adata, options, journal), keys.TIMEFLOW)


def demo(options: Namespace, journal: Journal) -> None:
    """Order a simulated bone marrow, to see what a run gives."""
    add_options(ordering := ArgumentParser(), ["ordering", "lineages", "--seed"], {})
    ordering.parse_args(["--root", "CD34 high, CD38 low", "--stage-key", "stage"], options)
    results = Results(options, {}, journal)
    with journal.step("Simulating"):
        adata = tf.datasets.simulated_marrow(options.cells)
        tf.pp.scale(adata)
    order(adata, options, journal)
    page = _page("TimeFlow report on a simulated bone marrow", adata, options, journal)
    results.write(adata, page, keys.TIMEFLOW)


def reference(options: Namespace, journal: Journal) -> None:
    """Make a reference of healthy samples, on which timeflow project places others.

    Without --root, the input is an h5ad file that is ordered already, as timeflow run writes.
    """
    files = _inputs.input_files(options)
    folder = OutputFolder(options, [keys.REFERENCE_FILE, REPORT], files.values())
    anew = given(
        options, "markers", "use_rep", "gates", "keep", "batch_key", "terminals", "milestones", "layer"
    )
    if options.root is not None:
        adata = _prepare(files, options, journal)
        order(adata, options, journal)
    elif anew or _inputs.asks_for_preprocessing(options):
        raise ValueError("Without --root the input is used as it was ordered. Give --root to order it anew.")
    else:
        adata = _inputs.load(files, options, journal)
        if keys.TIMEFLOW not in adata.uns:
            raise ValueError("These cells are not ordered yet. Name the earliest ones with --root.")
        if keys.Keys().trends not in adata.uns:
            tf.tl.trends(adata)
    with journal.step("Making the reference"):
        made = cast(
            "tf.Reference", tf.Reference.from_adata(adata, **given(options, "sample_key", "max_cells"))
        )
    sections = [*_draw(adata, options, journal), report.reference_section(made), *_input_sections(adata)]
    with folder.draft() as draft:
        made.save(draft / keys.REFERENCE_FILE)
        finished_page("Reference", f"{made}.", sections, options, journal).save(draft / REPORT)
    journal.say(f"Done. The reference is {folder.path / keys.REFERENCE_FILE}. Open {folder.path / REPORT}")


def inspect(options: Namespace, journal: Journal) -> None:
    """List the channels of files, and what a run would do to them."""
    files = list(_inputs.input_files(options).values())
    # Whatever would stop a run is reported after all that can be shown.
    try:
        adata = _inputs.read(files, options, options.markers)
    except (ValueError, KeyError):
        for path in files if len(files) > 1 else []:
            try:
                print(f"{path.name}: {', '.join(_inputs.read([path], options).var_names[:_MOST_ROWS])}")
            except ValueError as error:
                print(error)
        raise
    if options.write_panel:
        tf.io.write_table(tf.io.panel_table(adata).set_index("channel"), options.write_panel)
    try:
        _inputs.preprocess(adata, options, prepared=_inputs.is_prepared(adata, options))
    finally:
        print(f"{adata.n_obs:,} cells and {adata.n_vars:,} markers\n")
        if keys.FILES in adata.uns:
            _print_table(tf.get.files(adata))
        _print_table(tf.get.channels(adata, options.markers))
        print(f"Labels: {', '.join(adata.obs.select_dtypes(exclude='number'))}\n")
    for step, words in report.preprocessing_steps(adata).items():
        print(f"{step}: {words}")


def _print_table(table: pd.DataFrame) -> None:
    rows = [list(table), *table.head(_MOST_ROWS).astype("string").fillna("").to_numpy()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"and {len(table) - _MOST_ROWS:,} more\n" if len(table) > _MOST_ROWS else "")


def _in_root(options: Namespace, kind: str, within: AnnData | Sequence[str] = ()) -> list[str]:
    """Name the markers or the columns on which the root has conditions of one `kind`."""
    return [name for own, name, _ in tf.io.read_conditions(options.root or "", within) if own == kind]


def _prepare(files: dict[str, Path], options: Namespace, journal: Journal) -> AnnData:
    markers = options.markers and options.markers + _in_root(options, "level", options.markers)
    adata = _inputs.load(files, options, journal, markers, _in_root(options, "label"))
    n_events = adata.n_obs
    with journal.step("Preprocessing"):
        if _inputs.form(adata) in ("counts", "unlogged"):
            adata.uns[keys.SCANPY_STEPS] = _inputs.preprocess_genes(adata, options)
            journal.say("  " + "\n  ".join(adata.uns[keys.SCANPY_STEPS]))
        else:
            _inputs.preprocess(
                adata, options, prepared=options.use_rep or _inputs.is_prepared(adata, options)
            )
    if adata.n_obs < n_events:
        journal.say(f"  {adata.n_obs:,} cells remain")
    return adata


def order(adata: AnnData, options: Namespace, journal: Journal) -> None:
    """Compute the density, the pseudotime, the lineages and the trends, and for genes what drives them."""
    # Mistakes show now, and not after the training.
    root = _inputs.named_cells(adata, options.root)
    guides: dict[str, Any] = {
        name: _inputs.lineage_cells(adata, vars(options)[name]) for name in ("terminals", "via", "avoid")
    }
    sequences = [(name * (name != text), text) for name, text in options.milestones or []]  # Or by markers.
    milestones = _inputs.lineage_cells(adata, sequences, _inputs.named_stages)
    _check_stages(adata, options)
    tf.get.names(adata, [name for name in options.plot_markers or [] if name not in adata.obs])
    with journal.step("Ordering the cells"):
        markers = options.markers and tf.get.names(adata, options.markers)
        shared = {"markers": markers, "use_rep": options.use_rep, "rng": options.seed}
        tf.tl.density(adata, **shared)
        tf.tl.pseudotime(
            adata,
            root,
            milestones=milestones,
            loop=bool(options.loop),
            method=options.method,
            check_input=not options.no_checks,
            **shared,
        )
    with journal.step("Finding lineages"):
        tf.tl.lineages(adata, **given(options, "n_lineages", "groups") | guides)
        if options.rename:
            # The report shows these doubts under the new names.
            stored = set(tf.get.doubts(adata, key=keys.TIMEFLOW)["message"])
            journal.warnings = [warning for warning in journal.warnings if warning not in stored]
            tf.tl.rename_lineages(adata, dict(options.rename))
        tf.tl.embed(adata)
    batch = options.batch_key if keys.SCANPY_STEPS in adata.uns else None
    with journal.step("Fitting marker trends"):
        tf.tl.trends(adata, covariates=batch)
    if _inputs.form(adata) not in (None, "panel"):
        with journal.step("Finding drivers and modules"):
            tools = [partial(tf.tl.drivers, covariates=batch)] if len(tf.get.lineages(adata)) > 1 else []
            for tool in [*tools, partial(tf.tl.modules)]:
                try:
                    tool(adata)
                except ValueError as error:  # There is nothing to find.
                    journal.warn(str(error))


def _check_stages(adata: AnnData, options: Namespace) -> None:
    key, stages = options.stage_key, options.stages or []
    if key is None:
        if stages:
            raise ValueError("--stages needs --stage-key, the column that holds them.")
        return
    if key not in adata.obs:
        raise KeyError(f"There is no column {key!r}. Choose from {list(adata.obs)}.")
    labels = sorted(map(str, adata.obs[key].dropna().unique()))
    if len(labels) > _MOST_STAGES:
        raise ValueError(f"{key!r} has {len(labels):,} values. Name a column of stages.")
    if unknown := [stage for stage in stages if stage not in labels]:
        raise KeyError(f"{key!r} has no stages {unknown}. Choose from {labels[:60]}.")


def _draw(adata: AnnData, options: Namespace, journal: Journal) -> list[report.Section]:
    with journal.step("Drawing the report"):
        return report.ordering_sections(
            adata,
            options.stage_key,
            options.stages,
            markers=options.plot_markers,
            root_markers=_in_root(options, "level", adata),
        )


def _input_sections(adata: AnnData) -> list[report.Section]:
    return report.input_sections(adata, adata.var_names.intersection(adata.uns[keys.TIMEFLOW]["features"]))


def _page(title: str, adata: AnnData, options: Namespace, journal: Journal) -> report.Page:
    stored, density = adata.uns[keys.TIMEFLOW], adata.uns[keys.Keys().density]
    return finished_page(
        title,
        f"{adata.n_obs:,} cells, ordered from the root “{options.root}”.",
        _draw(adata, options, journal) + _input_sections(adata),
        options,
        journal,
        density={name: density[name] for name in ("model", "steps")},
        pseudotime={name: stored[name] for name in ("method", "weights", "features", "params")}
        | {"roots": list(stored["roots"])},
    )
