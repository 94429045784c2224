"""The commands for a snapshot: ``run``, ``reference``, ``demo`` and ``inspect``."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING, cast

import timeflow as tf
from timeflow import keys, recipe, report
from timeflow.cli._journal import Journal
from timeflow.cli._options import given, recipe_of
from timeflow.cli._output import REPORT, OutputFolder, Results, finished_page, side_files

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

_MOST_ROWS = 300
_OF_ORDERING = {
    "markers",
    "ignore",
    "use_rep",
    "gates",
    "keep",
    "batch_key",
    "terminals",
    "milestones",
    "layer",
}


def analysis_of(options: Namespace) -> recipe.Analysis:
    """Find the files and the choices of a command."""
    return recipe.Analysis(
        options.inputs, recipe_of(options), options.sample_sheet, exclude=side_files(options)
    )


def read(analysis: recipe.Analysis, journal: Journal) -> AnnData:
    """Read files as a step of a run."""
    with journal.step("Reading"):
        analysis.read()
    adata = analysis.adata
    journal.say(f"  {adata.n_obs:,} cells and {adata.n_vars:,} markers in {len(analysis.files):,} file(s)")
    return adata


def follow(analysis: recipe.Analysis, journal: Journal) -> AnnData:
    """Read, prepare and order the cells."""
    adata = read(analysis, journal)
    n_events, had_steps = adata.n_obs, keys.SCANPY_STEPS in adata.uns
    with journal.step("Preprocessing"):
        analysis.prepare()
    if keys.SCANPY_STEPS in adata.uns and not had_steps:
        journal.say("  " + "\n  ".join(adata.uns[keys.SCANPY_STEPS]))
    if adata.n_obs < n_events:
        journal.say(f"  {adata.n_obs:,} cells remain")
    n_earlier = len(journal.warnings)
    analysis.order(journal.step)
    # The report takes these from the results, in which lineages have their final names.
    journal.warnings[n_earlier:] = [own for own in journal.warnings[n_earlier:] if own not in journal.doubts]
    return adata


def _snapshot(options: Namespace) -> recipe.Analysis:
    analysis = analysis_of(options)
    if analysis.recipe.capture_key:
        raise ValueError("This is the recipe of a time course. Repeat it with timeflow delorean.")
    return analysis


def run(options: Namespace, journal: Journal) -> None:
    """Order the cells of a snapshot from a root, with TimeFlow.

    To zoom into one lineage of a run, give that run's folder as the input, with --keep "lineage = NAME".
    """
    analysis = _snapshot(options)
    analysis.require_start()
    results = Results(options, analysis, journal)
    follow(analysis, journal)
    write_snapshot(results, analysis, options, journal)


def demo(options: Namespace, journal: Journal) -> None:
    """Order a simulated bone marrow, to see what a run gives."""
    with journal.step("Simulating"):
        adata = tf.datasets.simulated_marrow(options.cells)
        tf.pp.scale(adata)
    analysis = recipe.Analysis(adata, tf.Recipe(root="CD34 high, CD38 low", stage_key="stage"))
    results = Results(options, analysis, journal)
    analysis.read()
    analysis.order(journal.step)
    write_snapshot(results, analysis, options, journal, "TimeFlow report on a simulated bone marrow")


def reference(options: Namespace, journal: Journal) -> None:
    """Make a reference of healthy samples, on which timeflow project places others.

    Without --root, the input is the folder of a run, or an h5ad file that is ordered already.
    """
    analysis = _snapshot(options)
    anew, inputs = bool(recipe_of(options).root), [*analysis.files.values(), *analysis.side_files]
    folder = OutputFolder(options, [keys.REFERENCE_FILE, REPORT, *[keys.RECIPE_FILE] * anew], inputs)
    if anew:
        adata = follow(analysis, journal)
    elif recipe_of(options).choices.keys() & _OF_ORDERING or analysis.recipe.asks_for_transform:
        raise ValueError("Without --root the input is used as it was ordered. Give --root to order it anew.")
    else:
        adata = read(analysis, journal)
        if keys.TIMEFLOW not in adata.uns:
            raise ValueError("These cells are not ordered yet. Name the earliest ones with --root.")
        if keys.Keys().trends not in adata.uns:
            tf.tl.trends(adata)
    with journal.step("Making the reference"):
        settings = analysis.recipe.given("sample_key") | given(options, "max_cells")
        made = cast("tf.Reference", tf.Reference.from_adata(adata, **settings))
    choices = analysis.completed
    sections = [*_draw(adata, choices, journal), report.reference_section(made), *_input_sections(adata)]
    with folder.draft() as draft:
        made.save(draft / keys.REFERENCE_FILE)
        if anew:
            folder.add_recipe(choices, draft)
        folder.add_page(finished_page("Reference", f"{made}.", sections, options, journal, choices), draft)
    journal.say(f"Done. The reference is {folder.path / keys.REFERENCE_FILE}. Open {folder.path / REPORT}")


def inspect(options: Namespace, journal: Journal) -> None:
    """List the channels of files, and what a run would do to them."""
    analysis = analysis_of(options)
    # Whatever would stop a run is reported after all that can be shown.
    try:
        analysis.read()
    except (ValueError, KeyError):
        reading = analysis.recipe.given("scale", "decimal", "data_set", "layer")
        for path in analysis.files.values() if len(analysis.files) > 1 else []:
            try:
                print(f"{path.name}: {', '.join(tf.read(path, **reading).var_names[:_MOST_ROWS])}")
            except ValueError as error:
                print(error)
        raise
    adata = analysis.adata
    if options.write_panel:
        tf.io.write_table(tf.io.panel_table(adata).set_index("channel"), options.write_panel)
    try:
        analysis.prepare()
    finally:
        print(f"{adata.n_obs:,} cells and {adata.n_vars:,} markers\n")
        if keys.FILES in adata.uns:
            _print_table(tf.get.files(adata))
        _print_table(tf.get.channels(adata, analysis.recipe.markers))
        print(f"Labels: {', '.join(adata.obs.select_dtypes(exclude='number'))}\n")
    for step, words in report.preprocessing_steps(adata).items():
        print(f"{step}: {words}")


def _print_table(table: pd.DataFrame) -> None:
    rows = [list(table), *table.head(_MOST_ROWS).astype("string").fillna("").to_numpy()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"and {len(table) - _MOST_ROWS:,} more\n" if len(table) > _MOST_ROWS else "")


def _draw(adata: AnnData, choices: tf.Recipe, journal: Journal) -> list[report.Section]:
    conditions = tf.io.read_conditions(choices.root or "", adata)
    with journal.step("Drawing the report"):
        return report.ordering_sections(
            adata,
            choices.stage_key,
            choices.stages,
            markers=choices.plot_markers,
            root_markers=[name for kind, name, _ in conditions if kind == "level"],
        )


def _input_sections(adata: AnnData) -> list[report.Section]:
    used = adata.var_names.intersection(adata.uns[keys.TIMEFLOW]["features"])
    return [*report.input_sections(adata, used), report.methods_section(adata)]


def write_snapshot(
    results: Results,
    analysis: recipe.Analysis,
    options: Namespace,
    journal: Journal,
    title: str = "TimeFlow report",
) -> None:
    """Draw the report of an ordered snapshot, and write all its files."""
    adata, choices = analysis.adata, analysis.completed
    stored, density = adata.uns[keys.TIMEFLOW], adata.uns[keys.Keys().density]
    page = finished_page(
        title,
        f"{adata.n_obs:,} cells, ordered from the root “{choices.root}”.",
        _draw(adata, choices, journal) + _input_sections(adata),
        options,
        journal,
        choices,
        density={name: density[name] for name in ("model", "steps")},
        pseudotime={name: stored[name] for name in ("method", "weights", "features", "params")}
        | {"roots": list(stored["roots"])},
    )
    results.write(adata, page, keys.TIMEFLOW, choices)
